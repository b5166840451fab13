"""DiLoCo (Douillard et al., 2023): many local steps, then one outer step on their mean."""

from collections.abc import Collection, Sequence

import torch

from covey.compression import CompressionBase
from covey.compression.registry import check_is_codec
from covey.optim.strategies.base import Exchange, Replica, Result, Strategy
from covey.utils.checks import check_amount, check_count, check_fraction


class DiLoCo(Strategy):
    """Peers take `inner_steps` local steps each, and then one outer step on the mean of their progress.

    The outer optimizer is Nesterov's SGD, with `outer_lr` and `outer_momentum`. `compression` is the codec of a round.
    """

    takes_local_steps = True

    def __init__(
        self,
        inner_steps: int = 100,
        *,
        outer_lr: float = 0.7,
        outer_momentum: float = 0.9,
        compression: CompressionBase | None = None,
    ) -> None:
        self.inner_steps = check_count("inner_steps", inner_steps)
        self.outer_lr = check_amount("outer_lr", outer_lr, allow_zero=False)
        self.outer_momentum = check_fraction("outer_momentum", outer_momentum)
        self.compression = None if compression is None else check_is_codec("compression", compression)

    def start(self, replica: Replica) -> Sequence[Exchange]:
        self._replica = replica
        self._outer_gradients, self._momenta = replica.zeros(), replica.zeros()
        return [Exchange(self._outer_gradients, self.compression)]

    def contribute(self, turn: int) -> None:
        self._read_displacements(self._outer_gradients)

    def update(self, turn: int, result: Result) -> None:
        for name in self._outer_gradients:
            self._take_outer_step(name)
            self._replica.restart(name)

    def shared_state(self) -> dict[str, torch.Tensor]:
        return {f"{name}/momentum": momentum for name, momentum in self._momenta.items()}

    def _read_displacements(self, names: Collection[str]) -> None:
        for name, displacement in zip(names, self._replica.displacements(names), strict=True):
            self._outer_gradients[name].copy_(displacement)

    def _take_outer_step(self, name: str) -> None:
        gradient = self._outer_gradients[name]
        momentum = self._momenta[name].mul_(self.outer_momentum).add_(gradient)
        self._replica.shared_weights[name].sub_(gradient.add_(momentum, alpha=self.outer_momentum), alpha=self.outer_lr)
