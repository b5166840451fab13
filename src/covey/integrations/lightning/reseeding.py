"""Random numbers of a peer's own for its training, while its data is still split by the program's seed."""

import contextlib
import secrets
from collections.abc import Iterator

import torch

from covey.tensors.generators import GeneratorStates


class Reseeding:
    """Two streams of random numbers, of which one is in the default generators. At first that is the program's."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._is_own = device, False
        self._other = GeneratorStates.seeded(device, secrets.randbits(63))

    def switch(self, *, own: bool) -> None:
        if own != self._is_own:
            current = GeneratorStates.current(self._device)
            self._other.install()
            self._other, self._is_own = current, own

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        was_own = self._is_own
        self.switch(own=False)
        try:
            yield
        finally:
            self.switch(own=was_own)
