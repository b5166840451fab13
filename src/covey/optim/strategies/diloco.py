"""DiLoCo (Douillard et al., 2023): many local steps, then one outer step on their mean."""

import math
from collections.abc import Collection, Sequence

import torch

from covey.compression import CompressionBase
from covey.compression.registry import check_is_codec
from covey.optim.strategies.base import Exchange, Replica, Result, Strategy
from covey.utils.checks import check_amount, check_count, check_fraction

OUTER_STEPS = "outer steps"  # Within the shared state.

_PUBLISHED_RATE, _PUBLISHED_MOMENTUM = 0.7, 0.9
_LONE_RATE, _LONE_MOMENTUM, _MOST_MOMENTUM = 0.7, 0.5, 0.9
_WARM_UP_STEPS = 10
_SHORT_PERIOD, _LONG_PERIOD = 2, 20


class DiLoCo(Strategy):
    """Peers take `inner_steps` local steps each, and then one outer step on the mean of their progress.

    The outer optimizer is Nesterov's SGD. By default it begins as a plain average, and over ten outer steps moves to a
    rate and a momentum that follow the number of peers in each round. If you give `outer_lr` or `outer_momentum`, both
    are constant, and the other one is the paper's: a rate of 0.7, or a momentum of 0.9.

    `compression` is the codec of a round.
    """

    takes_local_steps = True

    def __init__(
        self,
        inner_steps: int = 100,
        *,
        outer_lr: float | None = None,
        outer_momentum: float | None = None,
        compression: CompressionBase | None = None,
    ) -> None:
        self.inner_steps = check_count("inner_steps", inner_steps)
        self.outer_lr: float | None = None
        self.outer_momentum: float | None = None
        if outer_lr is not None or outer_momentum is not None:
            rate = _PUBLISHED_RATE if outer_lr is None else outer_lr
            momentum = _PUBLISHED_MOMENTUM if outer_momentum is None else outer_momentum
            self.outer_lr = check_amount("outer_lr", rate, allow_zero=False)
            self.outer_momentum = check_fraction("outer_momentum", momentum)
        self.compression = None if compression is None else check_is_codec("compression", compression)

    def start(self, replica: Replica) -> Sequence[Exchange]:
        self._replica = replica
        self._outer_gradients, self._momenta = replica.zeros(), replica.zeros()
        # Each weight counts its own, since fragments take turns, and weights may be unfrozen later.
        self._outer_steps = torch.zeros(len(self._momenta), dtype=torch.float32, device="cpu")
        self._places = {name: place for place, name in enumerate(self._momenta)}
        return [Exchange(self._outer_gradients, self.compression)]

    def contribute(self, turn: int) -> None:
        self._read_displacements(self._outer_gradients)

    def update(self, turn: int, result: Result) -> None:
        self._shares = result.shares
        for name in self._outer_gradients:
            self._take_outer_step(name)
            self._replica.restart(name)

    def shared_state(self) -> dict[str, torch.Tensor]:
        state = {f"{name}/momentum": momentum for name, momentum in self._momenta.items()}
        return state | {OUTER_STEPS: self._outer_steps} if self.outer_lr is None else state

    @property
    def _period(self) -> int:
        """The inner steps between two outer steps of one weight."""
        return self.inner_steps or 1

    def _read_displacements(self, names: Collection[str]) -> None:
        for name, displacement in zip(names, self._replica.displacements(names), strict=True):
            self._outer_gradients[name].copy_(displacement)

    def _take_outer_step(self, name: str) -> None:
        rate, decay = self.outer_lr, self.outer_momentum
        if rate is None or decay is None:
            steps = self._outer_steps[self._places[name]]
            rate, decay = _default_outer_step(self._shares, steps.item(), self._period)
            steps.add_(1)
        gradient = self._outer_gradients[name]
        momentum = self._momenta[name].mul_(decay).add_(gradient)
        self._replica.shared_weights[name].sub_(gradient.add_(momentum, alpha=decay), alpha=rate)


def _default_outer_step(shares: Sequence[float], earlier_steps: float, period: int) -> tuple[float, float]:
    """The rate and the momentum. The less noise the mean has, the further it can be followed.

    A run's first updates are by far its largest, and momentum would repeat them long after they have done their work.
    Over a short `period`, it would only add to the inner optimizer's own momentum, and overshoot.
    """
    noise = math.sqrt(math.fsum(share * share for share in shares))  # For equal shares, 1 / sqrt(peers).
    warmth = min(max(earlier_steps - 1, 0) / _WARM_UP_STEPS, 1)
    warmth *= min(max(period - _SHORT_PERIOD, 0) / (_LONG_PERIOD - _SHORT_PERIOD), 1)
    momentum = min(1 - (1 - _LONE_MOMENTUM) * noise, _MOST_MOMENTUM)
    return 1 - warmth * (1 - _LONE_RATE) * noise, warmth * momentum
