"""Wrote the files in this folder. Run it here, with the Python of `.venv-bench`, which has the real Hivemind."""

import functools
import shutil
from pathlib import Path

import hivemind
import torch
from hivemind.moe.server.checkpoints import store_experts
from hivemind.moe.server.layers import name_to_block, name_to_input, schedule_name_to_scheduler
from hivemind.p2p import P2P, PeerID
from hivemind.utils.tensor_descr import BatchTensorDescriptor

torch.manual_seed(0)
Path("identity.key").unlink(missing_ok=True)
P2P.generate_identity("identity.key")
expected = {"peer_id": str(PeerID.from_identity(Path("identity.key").read_bytes()))}

shutil.rmtree("experts", ignore_errors=True)
for kind, width in [("ffn", 2), ("det_dropout", 2), ("nop", 2), ("transformer", 16)]:
    module, sample = name_to_block[kind](width), name_to_input[kind](1, width)
    inputs = [torch.rand(t.shape).add(0.3).to(t.dtype) for t in (sample if isinstance(sample, tuple) else [sample])]
    inputs = [t.logical_not() if t.dtype == torch.bool else t for t in inputs]
    optimizer = torch.optim.SGD(module.parameters(), 0.1) if width > 2 else torch.optim.Adam(module.parameters(), 0.1)
    backend = hivemind.ModuleBackend(
        f"{kind}.0",
        module.train(kind != "transformer"),  # Its dropout is random.
        optimizer=optimizer,
        scheduler=schedule_name_to_scheduler["linear"](optimizer, 2, 9),
        args_schema=tuple(map(BatchTensorDescriptor.from_tensor, inputs)),
        max_batch_size=1,
    )
    gradient = torch.rand_like(inputs[0])
    for _ in range(3):
        backend.backward(*inputs, gradient)
    (folder := Path("experts", kind)).mkdir(parents=True)
    store_experts({f"{kind}.0": backend}, folder)
    next(folder.glob("*/checkpoint_2*.pt")).unlink()  # The same again.
    backend.backward(*inputs, gradient)
    expected[kind] = {"inputs": inputs, "gradient": gradient, "output_after_next_step": module(*inputs).detach()}

model = torch.nn.Linear(3, 1)
dht = hivemind.DHT(start=True, nat_port_map=False)
optimizer = hivemind.Optimizer(
    dht=dht,
    run_id="old",
    params=model.parameters(),
    optimizer=functools.partial(torch.optim.Adam, lr=0.1),
    scheduler=lambda inner: torch.optim.lr_scheduler.ExponentialLR(inner, 0.5),
    target_batch_size=1,
    batch_size_per_step=1,
    matchmaking_time=0.1,
)
while optimizer.local_epoch < 3:
    optimizer.zero_grad()
    model(torch.ones(3)).square().backward()
    optimizer.step()
torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "optimizer.pt")
torch.save(expected, "expected.pt")
optimizer.shutdown()
dht.shutdown()
