"""Count what a peer asks of its device: waits, copied bytes and memory. These are counts, and no GPU's speed.

A peer on the tests' stand-in accelerator trains with AdamW beside one on the CPU. Plain PyTorch is the baseline.
"""

import argparse
import contextlib
import dataclasses
import functools
import gc
import math

import torch
from torch import nn

import covey
from covey.compression import BlockwiseQuantization, Float16Compression
from covey.optim import DiLoCo, PowerSGD, SparseLoCo, StreamingDiLoCo
from tests.accelerator import standin
from tests.support import together

DEVICE = f"{standin.NAME}:1"
STEPS = 3  # In an epoch, for the peer on the device.
ADAMW = functools.partial(torch.optim.AdamW, lr=1e-3)


@dataclasses.dataclass(frozen=True)
class Mode:
    options: dict = dataclasses.field(default_factory=dict)
    dtype: torch.dtype = torch.float32
    scales: bool = False
    clips: bool = False


MODES = {
    "default": Mode(),
    "clipping": Mode({"max_grad_norm": 1.0}, clips=True),
    "GradScaler": Mode(scales=True, clips=True),
    "fp16 codec": Mode({"grad_compression": Float16Compression()}),
    "8-bit codec": Mode({"grad_compression": BlockwiseQuantization()}),
    "offloaded": Mode({"offload_optimizer": True}),
    "offloaded bf16": Mode({"offload_optimizer": True}, torch.bfloat16),
    "PowerSGD": Mode({"strategy": PowerSGD()}),
    "DiLoCo": Mode({"strategy": DiLoCo(STEPS)}),
    "DiLoCo bf16": Mode({"strategy": DiLoCo(STEPS), "offload_optimizer": False}, torch.bfloat16),
    "streaming": Mode({"strategy": StreamingDiLoCo(STEPS, fragments=2)}),
    "sparse": Mode({"strategy": SparseLoCo(STEPS)}),
}


@dataclasses.dataclass
class Costs:
    """Waits and memory are beyond those of plain PyTorch. Bytes are in copies of the model."""

    ordinary_waits: int = 0  # In a step that closes no epoch.
    closing_waits: int = 0
    to_host: float = 0.0  # In an epoch.
    to_device: float = 0.0
    sent: float = 0.0
    memory: float = 0.0  # After a backward pass.
    peak_memory: float = 0.0


class Matrices(nn.Module):
    """It has next to no activations, which would hide what covey adds to the peak."""

    def __init__(self, tensors, values):
        super().__init__()
        side, generator = math.isqrt(values // tensors), torch.Generator().manual_seed(0)
        self.weights = nn.ParameterList(torch.randn(side, side, generator=generator) for _ in range(tensors))

    def forward(self, shift):
        return torch.stack([(weight.mean() - shift).square() for weight in self.weights]).sum().float()


class Loop:
    def __init__(self, mode, model, optimizer):
        self.mode, self.model, self.optimizer = mode, model, optimizer
        kind = covey.GradScaler if isinstance(optimizer, covey.Optimizer) else torch.amp.GradScaler
        self.scaler = kind(next(model.parameters()).device.type, enabled=mode.scales)
        self.held = self.peak = 0

    def step(self):
        self.optimizer.zero_grad()
        self.scaler.scale(self.model(1.0)).backward()
        self.held = standin.state(DEVICE).bytes
        if self.mode.clips:
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.scaler.step(self.optimizer)
        self.scaler.update()


def measure(mode, tensors, values):
    """In the third epoch."""

    def model_on(device):
        return Matrices(tensors, values).to(device, mode.dtype)

    gc.collect()
    empty, model = standin.state(DEVICE).bytes, model_on(DEVICE)
    size, plain = sum(weight.nbytes for weight in model.parameters()), Loop(mode, model, ADAMW(model.parameters()))
    for _ in range(2):
        with standin.counting(DEVICE) as baseline:
            plain.step()
    plain_held, plain_peak = plain.held - empty, standin.state(DEVICE).peak_bytes - empty
    torch.accelerator.synchronize(DEVICE)
    del plain, model
    gc.collect()

    costs, empty = Costs(), standin.state(DEVICE).bytes
    with contextlib.ExitStack() as stack:
        loop, partner = _pair(stack, mode, model_on(DEVICE), model_on("cpu"))
        for _ in range(3):
            with standin.counting(DEVICE) as epoch:
                waits = _run_epoch(loop, partner)
        *ordinary, closing = (count - baseline.synchronizations for count in waits)
        costs.ordinary_waits, costs.closing_waits = max(ordinary), closing
        costs.to_host, costs.to_device = epoch.bytes_to_host / size, epoch.bytes_to_device / size
        costs.sent = loop.optimizer.last_report.bytes_sent / size
        costs.memory = (loop.held - empty - plain_held) / size
        costs.peak_memory = (loop.peak - empty - plain_peak) / size
    return costs


def _pair(stack, mode, *models):
    loops, addresses = [], None
    for model in models:
        dht = covey.DHT(addresses, start=True)
        stack.callback(dht.shutdown)
        addresses, options = dht.get_visible_maddrs(), dict(mode.options)
        if not getattr(options.get("strategy"), "inner_steps", None):
            options["target_batch_size"] = 2 * STEPS
        optimizer = covey.Optimizer(
            dht=dht,
            run_id="costs",
            model=model,
            optimizer=ADAMW,
            batch_size_per_step=1,
            matchmaking_time=600,
            **options,
        )
        loops.append(Loop(mode, model, optimizer))
    together(lambda loop: loop.optimizer.load_state_from_peers(), loops)
    return loops


def _run_epoch(loop, partner):
    """Return the waits of each of the device's steps. The last has all that the epoch leaves to the background."""
    epoch, waits, loop.peak = loop.optimizer.local_epoch, [], 0

    def step(peer):
        with standin.counting(DEVICE) if peer is loop else contextlib.nullcontext() as counts:
            peer.step()
            if peer.optimizer.local_progress.has_offered:
                peer.optimizer.wait_for_delayed_updates()
            assert peer.optimizer.fingerprint
        if peer is loop:
            waits.append(counts.synchronizations)
            loop.peak = max(loop.peak, standin.state(DEVICE).peak_bytes)

    def close(peer):
        while peer.optimizer.local_epoch == epoch:
            step(peer)

    for peer in (loop, partner) * (STEPS - 1):
        step(peer)
    together(close, [loop, partner])
    assert len(loop.optimizer.last_round) == 2, "they did not train together"
    return waits


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--millions", type=float, default=20, help="of parameters")
    parser.add_argument("--tensors", nargs="+", type=int, default=[20, 2000])
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    arguments = parser.parse_args()
    standin.install()
    torch.set_num_threads(1)
    print(f"{arguments.millions:g} million parameters. {Costs.__doc__}")
    print(f"{'':24}", *(field.name for field in dataclasses.fields(Costs)))
    for name in arguments.modes:
        for tensors in arguments.tensors:
            costs = dataclasses.asdict(measure(MODES[name], tensors, int(arguments.millions * 1e6)))
            print(f"{name:18}{tensors:6}", *(f"{round(v, 3):{len(key)}g}" for key, v in costs.items()), flush=True)


if __name__ == "__main__":
    main()
