"""Whether torch can compute on a device, and whether a round on it gives the right mean."""

import contextlib
import secrets

import torch

from covey.averaging import DecentralizedAverager
from covey.compression import BlockwiseQuantization, CompressionBase, NoCompression
from covey.dht import DHT
from covey.tensors.devices import default_device

_SIZES = 100_000, 1000, 1000, 7  # Long, short, and of equal length, since a round packs each kind in its own way.
_WEIGHTS = 1.0, 3.0
_TOLERANCES: list[tuple[CompressionBase, float]] = [(NoCompression(), 1e-5), (BlockwiseQuantization(), 0.1)]
_ROUND_SECONDS = 60.0


def open_device(name: str | None) -> torch.device:
    """By default the accelerator, or else the CPU. Raise torch's own error if it cannot be used."""
    total = torch.ones(1, device=default_device() if name is None else name).add(1)
    if total.item() != 2:
        raise ArithmeticError(f"{total.device} says that 1 + 1 is {total.item()}")
    return total.device


def describe_device(device: torch.device) -> str:
    """Such as `cuda:0 (NVIDIA L4), with torch 2.13.0`. Not every kind of device has a name for its model."""
    ask = getattr(torch.get_device_module(device), "get_device_name", None)
    return f"{device}{f' ({ask(device)})' if ask else ''}, with torch {torch.__version__}"


def why_no_accelerator() -> str | None:
    if torch.accelerator.is_available():
        return None
    built_for = torch.accelerator.current_accelerator()
    if built_for is None or built_for.type == "cpu":
        return f"torch {torch.__version__} is a build for CPUs only. To use a GPU, install a build for it"
    return (
        f"torch {torch.__version__} is built for {built_for.type}, but finds no such device. Is its driver installed?"
    )


def check_rounds(device: torch.device) -> None:
    """Two private peers on loopback average tensors on the device, exactly and then with a codec."""
    options = {"start": True, "host_maddrs": "127.0.0.1:0", "secret": secrets.token_urlsafe(32)}
    with DHT(**options) as first, DHT(first.get_visible_maddrs(), **options) as second:  # type: ignore[arg-type]
        for codec, tolerance in _TOLERANCES:
            if not (error := _error_of_round([first, second], device, codec)) <= tolerance:
                raise ArithmeticError(f"with {codec!r}, the mean is off by {error:.2g}")


def _error_of_round(dhts: list[DHT], device: torch.device, codec: CompressionBase) -> float:
    values = torch.randn(len(dhts), sum(_SIZES), generator=torch.Generator().manual_seed(0))
    mean = sum(weight * own for weight, own in zip(_WEIGHTS, values, strict=True)) / sum(_WEIGHTS)
    tensors = [[part.to(device, copy=True) for part in torch.split(own, list(_SIZES))] for own in values]
    with contextlib.ExitStack() as stack:
        rounds = []
        for dht, own, weight in zip(dhts, tensors, _WEIGHTS, strict=True):
            averager = DecentralizedAverager(
                own, dht, start=True, prefix=type(codec).__name__, compression=codec, target_group_size=len(dhts)
            )
            stack.enter_context(averager)
            rounds.append(averager.step(weight=weight, timeout=_ROUND_SECONDS, wait=False))
        for round_ in rounds:
            round_.result()
    return (torch.stack([torch.cat(own).cpu() for own in tensors]) - mean).abs().max().item()
