"""The default: every peer takes the same step on the swarm's mean gradient."""

from collections.abc import Sequence

from covey.optim.strategies.base import Exchange, Replica, Result, Strategy


class AverageGradients(Strategy):
    """Every epoch is one step of the optimizer on the mean gradient, as on one machine."""

    def start(self, replica: Replica) -> Sequence[Exchange]:
        self._replica = replica
        return [Exchange(replica.gradients)]

    def contribute(self, turn: int) -> None:
        """The gradients are the exchange."""

    def update(self, turn: int, result: Result) -> None:
        self._replica.step()
