"""Streaming DiLoCo (Douillard et al., 2025): fragments of the model take turns, while training goes on."""

from collections.abc import Sequence

import torch

from covey.compression import CompressionBase
from covey.optim.strategies.base import Exchange, Replica, Result
from covey.optim.strategies.diloco import DiLoCo
from covey.utils.checks import check_count, check_fraction

# Part of a peer's later progress only undoes its own earlier noise, which the mean has removed already.
_KEPT_PROGRESS = 0.5


class StreamingDiLoCo(DiLoCo):
    """Each epoch is the outer step of one fragment, which so has one every `fragments * inner_steps` steps.

    A result is used at the first step after it arrives. The local weights then become the new outer weights, plus half
    of the progress that they have made meanwhile. With `mixing`, they follow the paper instead, and keep that share of
    their whole distance from the new outer weights. The other arguments are DiLoCo's.
    """

    overlaps = True

    def __init__(
        self,
        inner_steps: int = 25,
        *,
        fragments: int = 4,
        mixing: float | None = None,
        outer_lr: float | None = None,
        outer_momentum: float | None = None,
        compression: CompressionBase | None = None,
    ) -> None:
        super().__init__(inner_steps, outer_lr=outer_lr, outer_momentum=outer_momentum, compression=compression)
        self.fragments = check_count("fragments", fragments)
        self.mixing = None if mixing is None else check_fraction("mixing", mixing)

    @property
    def _period(self) -> int:
        return self.fragments * super()._period

    def start(self, replica: Replica) -> Sequence[Exchange]:
        super().start(replica)
        gradients = self._outer_gradients
        self._sent: dict[str, torch.Tensor] = {}
        if self.fragments > len(gradients):
            raise ValueError(f"fragments={self.fragments} is more than the model's {len(gradients)} trained tensors")
        # The largest first, each to the lightest fragment, so that all take about as long to send.
        self._names: list[list[str]] = [[] for _ in range(self.fragments)]
        sizes = [0] * self.fragments
        for name in sorted(gradients, key=lambda name: -gradients[name].numel()):
            lightest = sizes.index(min(sizes))
            self._names[lightest].append(name)
            sizes[lightest] += gradients[name].numel()
        return [Exchange({name: gradients[name] for name in names}, self.compression) for names in self._names]

    def contribute(self, turn: int) -> None:
        self._read_displacements(self._names[turn])
        if self.mixing is None:
            self._sent = {name: self._outer_gradients[name].clone() for name in self._names[turn]}

    def update(self, turn: int, result: Result) -> None:
        replica, self._shares = self._replica, result.shares
        for name in self._names[turn]:
            shared = replica.shared_weights[name]
            if self.mixing is not None:
                self._take_outer_step(name)
                replica.move(name, shared - self.mixing * replica.rounded(name), keep=self.mixing)
            elif result.is_ours:
                sent_weight = replica.rounded(name) - self._sent[name]
                self._take_outer_step(name)
                replica.move(name, shared - _KEPT_PROGRESS * sent_weight, keep=_KEPT_PROGRESS)
            else:
                self._take_outer_step(name)
                replica.restart(name)
