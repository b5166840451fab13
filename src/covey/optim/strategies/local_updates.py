"""Local SGD (Stich, 2019): peers step on their own gradients, and average their weights now and then."""

from collections.abc import Sequence

from covey.optim.strategies.base import Exchange, Replica, Result, Strategy
from covey.tensors.transfer import copy_all
from covey.utils.checks import check_count


class LocalUpdates(Strategy):
    """Weights are averaged after each `every`-th epoch. If `delayed`, the mean is added later, as a difference.

    What travels is each peer's distance from the last mean, which suits a lossy codec better than weights do.
    """

    takes_local_steps = True

    def __init__(self, every: int = 1, *, delayed: bool = False) -> None:
        self.every = check_count("every", every)
        self.overlaps = bool(delayed)

    def start(self, replica: Replica) -> Sequence[Exchange]:
        self._replica = replica
        self._deltas = replica.zeros()
        self._sent = replica.zeros() if self.overlaps else {}
        return [*[Exchange({})] * (self.every - 1), Exchange(self._deltas)]

    def contribute(self, turn: int) -> None:
        if turn == self.every - 1:
            copy_all(self._deltas.values(), self._replica.displacements(self._deltas))
            for name, sent in self._sent.items():
                sent.copy_(self._deltas[name])

    def update(self, turn: int, result: Result) -> None:
        if turn < self.every - 1:
            return
        replica = self._replica
        for name, delta in self._deltas.items():
            shared = replica.shared_weights[name]
            if self.overlaps and result.is_ours:  # The steps since we sent are kept.
                replica.move(name, (shared - replica.rounded(name)).add_(self._sent[name] - delta))
                shared.sub_(delta)
            else:
                shared.sub_(delta)
                replica.restart(name)
