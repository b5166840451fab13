"""Giving a backward pass the random numbers that its forward pass drew, as for dropout."""

import secrets
import threading
from collections.abc import Callable
from typing import TypeVar

import torch

from covey.moe.wire import SEEDS, Draws
from covey.tensors.generators import GeneratorStates

T = TypeVar("T")

_lock = threading.RLock()  # All servers of a process share its generators.


def new_seed() -> int:
    return secrets.randbelow(SEEDS)


def run_seeded(run: Callable[[], T], device: torch.device, draws: Draws) -> tuple[T, Draws]:
    """Leave the generators as they were. Raise if `draws` has an end, and this run stops elsewhere."""
    with _lock:
        before = GeneratorStates.current(device)
        try:
            GeneratorStates.seeded(device, draws.seed).install()
            result, end = run(), GeneratorStates.current(device).digest()
        finally:
            before.install()
    if draws.end not in (None, end):
        raise RuntimeError(
            "the backward pass drew other random numbers than the forward pass, so its gradients would be wrong. "
            "Either another thread of the server's process drew some, or the forward pass ran on an unlike replica"
        )
    return result, Draws(draws.seed, end)


def is_random(run: Callable[[], list[torch.Tensor]], device: torch.device) -> bool:
    """Whether it draws from the default generators. Raise `UnrepeatableError` if their seed does not fix its result."""
    start = Draws(new_seed())
    (first, first_draws), (second, second_draws) = (run_seeded(run, device, start) for _ in range(2))
    if first_draws != second_draws:  # Another thread has drawn, so nothing is known.
        return False
    if not all(map(_is_close, first, second)):
        raise UnrepeatableError(
            "it gives two results for one input and one seed, so a backward pass could not repeat its forward pass. "
            "Draw from the default generator of torch, NumPy or Python, or take the random values as an input"
        )
    return first_draws.end != GeneratorStates.seeded(device, start.seed).digest()


class UnrepeatableError(ValueError):
    pass


def _is_close(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Some GPU kernels add in no fixed order."""
    if first.shape != second.shape or not first.is_floating_point():
        return torch.equal(first, second)
    tolerance = torch.finfo(first.dtype).eps ** 0.5
    return torch.allclose(first, second, tolerance, tolerance, equal_nan=True)
