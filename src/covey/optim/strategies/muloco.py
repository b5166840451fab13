"""MuLoCo (Thérien et al., 2025): DiLoCo around Muon, whose updates travel in two bits, with error feedback."""

from collections.abc import Sequence

import torch

from covey.compression.two_bit import TwoBitQuantization
from covey.optim.strategies.base import Exchange, Replica, Result
from covey.optim.strategies.diloco import DiLoCo
from covey.utils.checks import check_fraction


class MuLoCo(DiLoCo):
    """DiLoCo that rounds each update to 2.25 bits a value, and adds what that left out to the next one.

    That error fades by `error_decay` in each epoch. The inner optimizer is yours to give: Muon for the hidden matrices,
    and AdamW for the rest.
    """

    def __init__(
        self,
        inner_steps: int = 30,
        *,
        error_decay: float = 0.9,
        outer_lr: float | None = None,
        outer_momentum: float | None = None,
    ) -> None:
        self._codec = TwoBitQuantization()
        super().__init__(inner_steps, outer_lr=outer_lr, outer_momentum=outer_momentum, compression=self._codec)
        self.error_decay = check_fraction("error_decay", error_decay)

    def start(self, replica: Replica) -> Sequence[Exchange]:
        self._errors, self._next_errors = replica.zeros(), replica.zeros()
        return super().start(replica)

    def contribute(self, turn: int) -> None:
        super().contribute(turn)
        for name, update in self._outer_gradients.items():
            wanted = torch.add(update, self._errors[name], alpha=self.error_decay, out=self._next_errors[name])
            # Rounding here shows us the error. The round's own encoding then changes nothing.
            update.copy_(self._codec.decode(self._codec.encode(wanted), wanted.shape, wanted.dtype))
            wanted.sub_(update)

    def update(self, turn: int, result: Result) -> None:
        if result.is_ours:
            for name, error in self._errors.items():
                error.copy_(self._next_errors[name])
        super().update(turn, result)

    def private_state(self) -> dict[str, torch.Tensor]:
        return {f"{name}/error": error for name, error in self._errors.items()}
