"""PowerSGD for loops of your own. The Optimizer has it as a strategy."""

import asyncio
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from covey.averaging.round.workload import Outcome
from covey.averaging.state.snapshots import CopiedState, copy_to_cpu
from covey.averaging.step import AveragingStage, Step
from covey.averaging.tensors.layout import Rule, Segment, segment_of
from covey.averaging.tensors.reduction import is_finite
from covey.averaging.tensors.source import TensorSource
from covey.compression import CompressionInfo, TensorRole
from covey.errors import StateError
from covey.optim.grad_averager import GradientAverager
from covey.optim.strategies.power_sgd import Factors
from covey.utils.checks import check_count, check_fraction
from covey.utils.concurrency.runtime import in_worker
from covey.utils.concurrency.tasks import uninterrupted


class PowerSGDGradientAverager(GradientAverager):
    """A `GradientAverager` whose step is two rounds of thin factors. A newcomer calls `load_state_from_peers` first."""

    def __init__(
        self,
        parameters: Iterable[torch.Tensor],
        averager_rank: int,
        *,
        min_compression_ratio: float = 0.5,
        start: bool = True,
        **options: Any,
    ) -> None:
        self.rank = check_count("averager_rank", averager_rank)
        self.min_compression_ratio = check_fraction("min_compression_ratio", min_compression_ratio)
        options.setdefault("allow_state_sharing", None)  # Unlike plain gradients, Q is worth a download.
        super().__init__(parameters, start=False, **options)
        self._terms = [*self._terms, *self._p_source.terms]
        self._resources.callback(self._p_source.release)
        if start:
            self.run_in_background()

    def _segments(self, alpha: float) -> list[Segment]:
        self._factors = {
            index: Factors(_check_gradient(index, gradient), self.rank, index)
            for index, gradient in enumerate(self._tensors)
            if Factors.are_worthwhile(gradient, self.rank, self.min_compression_ratio)
        }
        ps = {index: factors.next_p for index, factors in self._factors.items()}
        qs = {index: factors.next_q for index, factors in self._factors.items()}
        self._p_source = TensorSource([self._segment("P factor", ps)])
        used = segment_of("used flags", {"all": self.used_flags}, rule=Rule.MAXIMUM)
        return [self._segment("gradient", dict(enumerate(self._tensors)) | qs), used]

    def _segment(self, name: str, tensors: dict[int, torch.Tensor]) -> Segment:
        infos = [
            CompressionInfo.from_tensor(t, self.tensor_infos[i].key, TensorRole.GRADIENT) for i, t in tensors.items()
        ]
        return Segment(name, list(tensors.values()), infos, self.compression)

    def load_accumulators_into_averager_(self) -> None:
        with self.get_tensors(), self._p_source.lock.held():
            super().load_accumulators_into_averager_()
            for factors in self._factors.values():
                factors.propose_p()

    async def _average(self, step: Step) -> Outcome:
        commit, step.commit = step.commit, lambda: None  # The first round changes nothing that the caller sees.
        first = await self._running_peer.average(step, self._p_source)
        step.stage = AveragingStage.RUNNING_ALLREDUCE
        await uninterrupted(in_worker(self._between_rounds))
        if (task := asyncio.current_task()) and task.cancelling():  # Only that job could not be left halfway.
            raise asyncio.CancelledError
        members = [seat.member.id for seat in first.seats]
        second = Step(weight=step.weight, gather=step.gather, tag=first.group.round_id, commit=commit)
        second.awaited, second.allow_retries = lambda: members, False
        try:
            outcome = await self._running_peer.average(second, self._source)
        finally:
            step.report = second.report or step.report
        await uninterrupted(in_worker(self._after_rounds, bool(step.weight)))
        return outcome

    def _between_rounds(self) -> None:
        with self.get_tensors():
            for factors in self._factors.values():
                factors.accept_p()
                factors.propose_q()

    def _after_rounds(self, is_ours: bool) -> None:
        with self.get_tensors():
            for index, factors in self._factors.items():
                if self.used_flags[index]:
                    factors.accept_q(is_ours)
        self.state_sharing_priority += 1  # So that one newcomer does not download from another.

    def get_current_state(self) -> Sequence[Any]:
        with self.get_tensors():
            return CopiedState(self.state_sharing_priority, [copy_to_cpu(f.q) for f in self._factors.values()], ())

    def load_state_from_peers(self, wait: bool = True, timeout: float | None = None) -> Any:
        """Take the swarm's Q factors, from which the next step's power iteration goes on."""
        return self._load_and_apply(self._take_factors, wait, timeout)

    def _take_factors(self, steps: Any, tensors: Sequence[torch.Tensor]) -> bool:
        if [tensor.shape for tensor in tensors] != [factors.q.shape for factors in self._factors.values()]:
            raise StateError("the donor's factors have other shapes; use the same parameters and averager_rank")
        if not isinstance(steps, float) or not steps >= 0 or not all(map(is_finite, tensors)):
            raise StateError("the donor's factors, or its count of steps, are not valid numbers")
        self.state_sharing_priority = steps
        with self.get_tensors():
            for factors, tensor in zip(self._factors.values(), tensors, strict=True):
                factors.q.copy_(tensor)
        return True


def _check_gradient(index: int, gradient: torch.Tensor) -> torch.Tensor:
    if gradient.itemsize < 4 or not gradient.is_contiguous():
        raise ValueError(f"averaged_grads[{index}] must be contiguous, and fp32 or fp64, for PowerSGD to factor it")
    return gradient
