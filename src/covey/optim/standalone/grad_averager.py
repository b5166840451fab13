"""Gradients, accumulated over local batches and then averaged over the swarm: whole, or as thin factors."""

import asyncio
import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from covey.averaging.averager import DecentralizedAverager
from covey.averaging.control import StepControl
from covey.averaging.round.workload import Outcome
from covey.averaging.state.snapshots import CopiedState
from covey.averaging.step import AveragingStage, Step
from covey.averaging.tensors.layout import Rule, Segment, segment_of
from covey.averaging.tensors.source import TensorSource
from covey.compression import CompressionInfo, TensorRole
from covey.dht import DHT
from covey.errors import StateError
from covey.optim.strategies import AverageGradients, Exchange, PowerSGD, Replica, Result, Strategy
from covey.optim.strategies.power_sgd import Factors
from covey.optim.training.gradients import Gradients
from covey.tensors.copies import copy_to_cpu
from covey.tensors.norms import is_finite
from covey.utils.checks import check_count, check_timeout
from covey.utils.clock import get_dht_time
from covey.utils.concurrency.futures import block_on
from covey.utils.concurrency.runtime import in_worker
from covey.utils.concurrency.tasks import uninterrupted


class GradientAverager(DecentralizedAverager):
    """Call `accumulate_grads_` after each backward pass, `step` to average, then step inside `use_averaged_gradients`.

    Every sample counts equally, whatever the batch sizes. Sums are kept in fp32, or in fp64 for fp64
    parameters, on `accumulate_grads_on` if given. With `reuse_grad_buffers` they stay in `.grad`, which the
    caller then must not zero, and every batch counts equally.

    The means go into `averaged_grads`, if you pass those. Other keyword arguments are those of
    `DecentralizedAverager`.
    """

    def __init__(
        self,
        parameters: Iterable[torch.Tensor],
        *,
        dht: DHT,
        prefix: str,
        start: bool = True,
        parameter_names: Sequence[str] | None = None,
        reuse_grad_buffers: bool = False,
        accumulate_grads_on: torch.device | str | None = None,
        averaged_grads: Sequence[torch.Tensor] = (),
        **options: Any,
    ) -> None:
        if reuse_grad_buffers and accumulate_grads_on is not None:
            raise ValueError(
                "reuse_grad_buffers=True conflicts with accumulate_grads_on: each says where gradients add up"
            )
        self.parameters, self.reuse_grad_buffers = tuple(parameters), reuse_grad_buffers
        for index, parameter in enumerate(self.parameters):
            if not parameter.is_floating_point():
                raise ValueError(f"parameter {index} is {parameter.dtype}, but gradients must be floating-point")
        self._gradients = Gradients(
            self.parameters, averaged_grads, reuse_buffers=reuse_grad_buffers, device=accumulate_grads_on
        )
        gradients = self._gradients.means
        if [gradient.shape for gradient in gradients] != [parameter.shape for parameter in self.parameters]:
            raise ValueError("averaged_grads must have one tensor of each parameter's shape, in order")
        self._last_step: StepControl | None = None
        keys: Sequence[int | str] = range(len(gradients)) if parameter_names is None else parameter_names
        infos = [
            CompressionInfo.from_tensor(g, key, TensorRole.GRADIENT) for g, key in zip(gradients, keys, strict=True)
        ]
        options = {"allow_state_sharing": False, "tensor_infos": infos, **options}
        super().__init__(gradients, dht, start=start, prefix=prefix, **options)

    @staticmethod
    def _as_strategy(options: dict[str, Any]) -> Strategy:
        """What this class means as the Optimizer's `grad_averager_factory`. It takes its own `options` out."""
        return AverageGradients()

    def _segments(self, alpha: float) -> list[Segment]:
        # Lossy results are taken as published, with no local residual, so that all peers step alike.
        gradients = dataclasses.replace(super()._segments(alpha)[0], name="gradient", keeps_residual=False)
        return [gradients, segment_of("used flags", {"all": self._gradients.used_flags}, rule=Rule.MAXIMUM)]

    @property
    def local_samples_accumulated(self) -> int:
        return self._gradients.samples

    @local_samples_accumulated.setter
    def local_samples_accumulated(self, samples: int) -> None:
        self._gradients.samples = samples

    @property
    def local_times_accumulated(self) -> int:
        return self._gradients.batches

    @local_times_accumulated.setter
    def local_times_accumulated(self, batches: int) -> None:
        self._gradients.batches = batches

    def accumulate_grads_(self, batch_size: int) -> None:
        """Add the parameters' current `.grad`, which must be the mean over `batch_size` samples."""
        self._gradients.accumulate(check_count("batch_size", batch_size))

    def reset_accumulated_grads_(self) -> None:
        self._gradients.clear()

    def load_accumulators_into_averager_(self) -> None:
        with self.get_tensors():
            self._gradients.set_aside()

    def schedule_step(self, scheduled_time: float | None = None, **options: Any) -> StepControl:
        """Look for a group now, for a `step(control=...)` that comes later."""
        return super().step(scheduled_time=scheduled_time, require_trigger=True, wait=False, **options)

    def step(  # type: ignore[override]
        self,
        weight: float | None = None,
        reset_accumulators: bool = True,
        control: StepControl | None = None,
        timeout: float | None = None,
        wait: bool = True,
        **options: Any,
    ) -> Any:
        """Average the accumulated gradients, weighted by their sample count unless `weight` is given.

        A blocking step that raises keeps the accumulators.
        """
        if control and (options or control.triggered):
            raise ValueError("control must come from schedule_step, which takes the other options, and be unused")
        if wait:
            self._check_may_block()
        if self._last_step and not self._last_step.done():
            raise RuntimeError("the previous step still needs the averager's gradients; wait for it, or cancel it")
        self.load_accumulators_into_averager_()
        weight = self.local_samples_accumulated if weight is None else weight
        if control and (limit := check_timeout("timeout", timeout)):
            control.deadline = min(control.deadline, get_dht_time() + limit)
        self._last_step = control = control or self.schedule_step(weight=weight, timeout=timeout, **options)
        control.weight = weight
        control.allow_allreduce()
        result = block_on(control) if wait else control
        if reset_accumulators:
            self.reset_accumulated_grads_()
        return result

    @contextlib.contextmanager
    def use_averaged_gradients(self) -> Iterator[Sequence[torch.Tensor]]:
        """Put the averaged gradients in `.grad` for this block. A parameter that nobody used gets None."""
        with self.get_tensors() as gradients, self._gradients.installed(self.parameters):
            yield gradients


class PowerSGDGradientAverager(GradientAverager):
    """A `GradientAverager` whose step is the two rounds of the `PowerSGD` strategy.

    A newcomer calls `load_state_from_peers` first. A peer that is lost between the rounds can cost the others a wait
    of `min_matchmaking_time`.
    """

    def __init__(
        self,
        parameters: Iterable[torch.Tensor],
        averager_rank: int,
        *,
        min_compression_ratio: float = 0.5,
        start: bool = True,
        **options: Any,
    ) -> None:
        self._strategy = PowerSGD(
            check_count("averager_rank", averager_rank), min_compression_ratio=min_compression_ratio
        )
        self.rank = self._strategy.rank
        options.setdefault("allow_state_sharing", None)  # Unlike plain gradients, Q is worth a download.
        super().__init__(parameters, start=False, **options)
        self._terms = [*self._terms, *self._p_source.terms]
        self._resources.callback(self._p_source.release)
        if start:
            self.run_in_background()

    @staticmethod
    def _as_strategy(options: dict[str, Any]) -> Strategy:
        rank = check_count("averager_rank", options.pop("averager_rank", None))
        return PowerSGD(rank, min_compression_ratio=options.pop("min_compression_ratio", 0.5))

    def _segments(self, alpha: float) -> list[Segment]:
        for index, gradient in enumerate(self._tensors):
            if Factors.are_worthwhile(gradient, self.rank, self._strategy.min_compression_ratio):
                _check_gradient(index, gradient)
        flags, gradients = self._gradients.used_flags, {str(i): gradient for i, gradient in enumerate(self._tensors)}
        replica = Replica({}, {}, gradients, is_used=lambda name: bool(flags[int(name)]), step=lambda: None)
        ps, qs = self._strategy.start(replica)
        self._p_source = TensorSource([self._segment("P factor", ps)])
        return [self._segment("gradient", qs), *super()._segments(alpha)[1:]]

    def _segment(self, name: str, exchange: Exchange) -> Segment:
        """Codecs see the user's keys, which may repeat, so the strategy gets positions."""
        keys, tensors = [info.key for info in self.tensor_infos], exchange.tensors
        infos = [CompressionInfo.from_tensor(t, keys[int(i)], TensorRole.GRADIENT) for i, t in tensors.items()]
        return Segment(name, list(tensors.values()), infos, self.compression)

    def load_accumulators_into_averager_(self) -> None:
        with self.get_tensors(), self._p_source.lock.held():
            super().load_accumulators_into_averager_()
            self._strategy.contribute(0)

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
            self._strategy.update(0, Result(is_ours=True, shares=()))
            self._strategy.contribute(1)

    def _after_rounds(self, is_ours: bool) -> None:
        with self.get_tensors():
            self._strategy.update(1, Result(is_ours, ()))
        self.state_sharing_priority += 1  # So that one newcomer does not download from another.

    def get_current_state(self) -> Sequence[Any]:
        with self.get_tensors():
            return CopiedState(self.state_sharing_priority, list(map(copy_to_cpu, self._factors())), ())

    def load_state_from_peers(self, wait: bool = True, timeout: float | None = None) -> Any:
        """Take the swarm's Q factors, from which the next step's power iteration goes on."""
        return self._load_and_apply(self._take_factors, wait, timeout)

    def _factors(self) -> list[torch.Tensor]:
        return [factor for name, factor in self._strategy.shared_state().items() if name.endswith("/q")]

    def _take_factors(self, steps: Any, tensors: Sequence[torch.Tensor]) -> bool:
        if [tensor.shape for tensor in tensors] != [factor.shape for factor in self._factors()]:
            raise StateError("the donor's factors have other shapes; use the same parameters and averager_rank")
        if not isinstance(steps, float) or not steps >= 0 or not all(map(is_finite, tensors)):
            raise StateError("the donor's factors, or its count of steps, are not valid numbers")
        self.state_sharing_priority = steps
        with self.get_tensors():
            for factor, tensor in zip(self._factors(), tensors, strict=True):
                factor.copy_(tensor)
        return True


def _check_gradient(index: int, gradient: torch.Tensor) -> None:
    if gradient.itemsize < 4 or not gradient.is_contiguous():
        raise ValueError(f"averaged_grads[{index}] must be contiguous, and fp32 or fp64, for PowerSGD to factor it")
