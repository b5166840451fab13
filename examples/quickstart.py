"""A plain training loop, turned into a peer.

Run `python examples/quickstart.py`, and then, in another terminal, the command that it prints. Ctrl-C stops a
peer, and the others go on. When the run ends, or on Ctrl-C, the peer exports the model to the current folder.
"""

import contextlib
import shlex
import sys

import torch

import covey

torch.set_num_threads(1)  # The peers share this machine.
model = torch.nn.Sequential(torch.nn.Linear(2, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1))

# For several machines, run `covey dht` on one, and give each peer the invitation that it prints.
dht = covey.DHT(initial_peers=sys.argv[1:], start=True)
opt = covey.Optimizer(
    dht=dht,
    run_id="quickstart",  # Peers with the same run_id train one model.
    model=model,
    optimizer=torch.optim.Adam(model.parameters(), lr=0.01),
    batch_size_per_step=32,
    target_batch_size=4096,  # Once the swarm has this many samples, all peers take the same step.
    max_epochs=2000,  # Or end it sooner with `covey stop`.
)
print("To add a peer, run:", shlex.join([sys.executable, sys.argv[0], str(dht.get_visible_maddrs()[0])]), flush=True)

with dht, opt:
    with contextlib.suppress(KeyboardInterrupt):
        steps = 0
        while not opt.finished:
            inputs = torch.randn(32, 2)
            loss = torch.nn.functional.mse_loss(model(inputs), inputs.sin().prod(dim=1, keepdim=True))
            opt.zero_grad()
            loss.backward()
            opt.step()
            if (steps := steps + 1) % 1000 == 0:
                print(f"epoch {opt.local_epoch}  loss {loss.item():.4f}  peers {len(opt.last_round)}", flush=True)
    # The name follows the weights, so peers in one folder share a file, and another run gets its own.
    print("Wrote", *opt.export(f"model-{opt.fingerprint[:8]}.safetensors"))
