"""An optimizer and its parameters, which peers can average and download."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from covey.averaging.averager import DecentralizedAverager
from covey.averaging.control import StepControl
from covey.averaging.round.workload import Outcome
from covey.averaging.step import Step
from covey.averaging.tensors.layout import Rule, Segment, segment_of
from covey.averaging.tensors.source import TensorSource
from covey.compression import CompressionInfo, TensorRole
from covey.dht import DHT
from covey.net import PeerID
from covey.optim.training.inner_optimizer import OptimizerSpec, Params
from covey.optim.training.payload import Statistics
from covey.optim.training.schedule import SchedulerSpec
from covey.optim.training.state import ModelSpec, TrainingState
from covey.tensors.copies import Copies
from covey.tensors.norms import is_finite
from covey.utils.checks import check_count
from covey.utils.concurrency.futures import block_on


class TrainingStateAverager(DecentralizedAverager):
    """Steps an optimizer, counts epochs, averages the parameters, and shares all of that with joiners.

    `optimizer` and `scheduler` are instances or factories, as for `Optimizer`. A round works in place, unless it is
    delayed or `reuse_tensors` is False; then it works on CPU copies. With `delta_rule_averaging`, what weights and
    extra tensors have moved during a round is added to its result. Other keyword arguments are those of
    `DecentralizedAverager`.
    """

    def __init__(
        self,
        *,
        dht: DHT,
        prefix: str,
        optimizer: OptimizerSpec,
        params: Params | None = None,
        scheduler: SchedulerSpec | None = None,
        model: torch.nn.Module | None = None,
        start: bool = True,
        offload_optimizer: bool = False,
        reuse_tensors: bool | None = None,
        delta_rule_averaging: bool = False,
        sync_epoch_when_averaging: bool = False,
        average_opt_statistics: Sequence[str] = (),
        extra_tensors: Iterable[torch.Tensor] = (),
        **options: Any,
    ) -> None:
        if reuse_tensors and delta_rule_averaging:
            raise ValueError("reuse_tensors=True conflicts with delta_rule_averaging=True: a difference needs a copy")
        if isinstance(extra_tensors, torch.Tensor):
            raise TypeError("extra_tensors must be a list of tensors, not one tensor")
        extras = list(extra_tensors)
        self._state = TrainingState(ModelSpec(optimizer, params, scheduler, model, extras), offload=offload_optimizer)
        self._state.check_not_sharded()
        self.offload_optimizer, self.delta_rule_averaging = offload_optimizer, delta_rule_averaging
        self.reuse_tensors = not delta_rule_averaging if reuse_tensors is None else reuse_tensors
        self.sync_epoch_when_averaging = sync_epoch_when_averaging
        self._statistics = Statistics(self._state, average_opt_statistics)
        self._statistic_segments = [self._statistics.segment()] if self._statistics.copies else []
        self._extra_segments = _extra_segments(extras, self._state.parameters.values())
        self._delayed_epoch = 0  # The one to which a delayed step leads.
        self._round: StepControl | None = None
        self._is_round_in_place = True
        trained = self._state.trained
        infos = [CompressionInfo.from_tensor(tensor, name, TensorRole.PARAMETER) for name, tensor in trained.items()]
        super().__init__(trained.values(), dht, start=start, prefix=prefix, **{"tensor_infos": infos, **options})

    def _segments(self, alpha: float) -> list[Segment]:
        return [*super()._segments(alpha), *self._extra_segments, *self._statistic_segments]

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        return self._state.optimizer

    @property
    def scheduler(self) -> LRScheduler | list[LRScheduler | None] | None:
        return self._state.scheduler

    @property
    def local_epoch(self) -> int:
        """A delayed step's epoch counts at once."""
        delayed = self._state.delayed_step
        return self._delayed_epoch if delayed and not delayed.done() else self._state.epoch

    @local_epoch.setter
    def local_epoch(self, epoch: int) -> None:
        self._finish_step(wait=True)
        with self.get_tensors():
            self._state.set_epoch(check_count("local_epoch", epoch, 0))
            self.state_sharing_priority = epoch

    def step(  # type: ignore[override]
        self,
        wait_for_delayed_updates: bool | None = None,
        *,
        increment_epoch: bool = False,
        optimizer_step: bool = False,
        zero_grad: bool = False,
        delay_optimizer_step: bool = False,
        averaging_round: bool = False,
        delay_averaging: bool | None = None,
        averaging_opts: dict[str, Any] | None = None,
    ) -> Any:
        """Apply finished delayed work. Then do what is chosen: optimizer step, zeroing, next epoch, averaging.

        Delayed work is awaited where the new work builds on it, or if `wait_for_delayed_updates` is True. If that is
        False, an optimizer step does not wait for a round whose result will overwrite it. Delayed work that has failed
        raises here, before anything new is done. Return the members' epochs, if this call has applied a round.
        """
        if delay_optimizer_step and not self.offload_optimizer:
            raise ValueError("delay_optimizer_step=True needs offload_optimizer=True, to step on a copy of the weights")
        if delay_optimizer_step:
            self._check_not_stopped()
        if delay_averaging is None:
            delay_averaging = delay_optimizer_step
        if averaging_round and not delay_averaging:
            self._check_may_block()
        if wait_for_delayed_updates is None:
            wait_for_delayed_updates = optimizer_step and not self.delta_rule_averaging
        needs_round = wait_for_delayed_updates or averaging_round
        self._finish_step(wait=needs_round or optimizer_step or increment_epoch)
        group = None if self._state.delayed_step else self._finish_round(wait=needs_round)

        epoch = self.local_epoch + increment_epoch
        if optimizer_step:
            self._state.take_model_gradients()
        is_delayed = optimizer_step and delay_optimizer_step
        if not is_delayed and (optimizer_step or increment_epoch):
            self._update(optimizer_step, increment_epoch)
            self._state.update_model()
        if zero_grad:
            self._zero_grad()
        if not is_delayed:
            if averaging_round:
                self._send(self._begin_round(epoch, delay_averaging, averaging_opts))
        else:
            control = self._begin_round(epoch, delay_averaging, averaging_opts) if averaging_round else None
            self._delayed_epoch = epoch
            self._state.start_delayed_step(lambda: self._update_and_send(increment_epoch, control))
        if averaging_round and not delay_averaging:
            self._finish_step(wait=True)
            return self._finish_round(wait=True)
        return group

    def _update(self, optimizer_step: bool, increment_epoch: bool) -> None:
        with self.get_tensors():
            if optimizer_step:
                self.optimizer.step()
            if increment_epoch:
                self._state.advance()
                self.state_sharing_priority = self._state.epoch

    def _update_and_send(self, increment_epoch: bool, control: StepControl | None) -> None:
        with self._dropping_round_on_failure():
            self._update(True, increment_epoch)
        if control:
            self._send(control)

    def _zero_grad(self) -> None:
        """Offloaded copies keep their gradients, which a delayed step may need, until the next ones come."""
        if not self.offload_optimizer:
            self.optimizer.zero_grad()
        for parameter in self._state.parameters.values():
            parameter.grad = None

    def _finish_step(self, *, wait: bool) -> None:
        if (delayed := self._state.delayed_step) is None or not (wait or delayed.done()):
            return
        if not delayed.done():
            self._check_may_block()
        self._state.finish_delayed_step()

    @functools.cached_property
    def _copies(self) -> tuple[list[Copies], TensorSource]:
        """Of the weights and then of the extra tensors, for rounds that run while training goes on."""
        originals, keeps_progress = [self._source.segments[0], *self._extra_segments], self.delta_rule_averaging
        copies = [Copies(functools.partial(iter, each.tensors), keeps_progress=keeps_progress) for each in originals]
        segments = [dataclasses.replace(each, tensors=own.tensors) for each, own in zip(originals, copies, strict=True)]
        source = TensorSource([*segments, *self._statistic_segments])
        self._resources.callback(source.release)
        return copies, source

    def _read_copies(self, which: slice) -> None:
        copies, source = self._copies
        with source.lock.held():
            for part in copies[which]:
                part.read()

    def _begin_round(self, epoch: int, is_delayed: bool, options: dict[str, Any] | None) -> StepControl:
        """Look for a group. The data waits for `_send`."""
        self._is_round_in_place = self.reuse_tensors and not is_delayed
        if not self._is_round_in_place:
            self._read_copies(slice(1, None))
        options = {**(options or {}), "require_trigger": True, "wait": False}
        control: StepControl = super().step(gather=epoch, **options)
        self._round = control
        return control

    def _send(self, control: StepControl) -> None:
        with self._dropping_round_on_failure(), self.get_tensors():
            self._statistics.read()
            if not self._is_round_in_place:
                self._read_copies(slice(1))  # The weights may be ready only after a delayed step.
        control.allow_allreduce()

    async def _average(self, step: Step) -> Outcome:
        return await self._running_peer.average(step, self._source if self._is_round_in_place else self._copies[1])

    def _finish_round(self, *, wait: bool) -> dict[PeerID, Any] | None:
        if (control := self._round) is None or not (wait or control.done()):
            return None
        try:
            epochs = block_on(control)
        except CancelledError:  # A download has replaced the state that it was about.
            return None
        finally:
            is_current, self._round = self._round is control, None
        if not is_current:
            return None
        with self.get_tensors():
            for part in () if self._is_round_in_place else self._copies[0]:
                part.write()
            self._statistics.write()
            self._state.update_model()
        latest = max(epoch for epoch in epochs.values() if isinstance(epoch, int))
        if self.sync_epoch_when_averaging and latest > self.local_epoch:
            self.local_epoch = latest
        return epochs

    def _drop_round(self) -> None:
        control, self._round = self._round, None
        if control:
            control.cancel()

    @contextlib.contextmanager
    def _dropping_round_on_failure(self) -> Iterator[None]:
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self._drop_round)
            yield
            on_failure.pop_all()

    def get_current_state(self) -> Sequence[Any]:
        with self.get_tensors():
            return self._state.export()

    def load_state_from_peers(self, wait: bool = True, timeout: float | None = None) -> Any:
        """Download the state of the furthest peer and apply it, unless it is older than ours. Return it, or None.

        With `wait=False` the result is a future. Leave the model alone until that is done.
        """
        self._finish_step(wait=True)
        return self._load_and_apply(self._take_state, wait, timeout)

    def _take_state(self, metadata: Any, tensors: Sequence[torch.Tensor]) -> bool:
        epoch = metadata.get("epoch") if isinstance(metadata, dict) else None
        with self.get_tensors():
            if isinstance(epoch, int) and epoch < self.local_epoch:
                return False
            self._state.load(metadata, tensors)
            self._drop_round()
            self.state_sharing_priority = self._state.epoch
        return True


def _extra_segments(extras: Sequence[torch.Tensor], parameters: Iterable[torch.Tensor]) -> list[Segment]:
    """Floats take the mean and integers the maximum. Masks of -inf and the like are constants."""
    seen = set(map(id, parameters))
    floats: dict[str, torch.Tensor] = {}
    integers: dict[str, torch.Tensor] = {}
    for index, tensor in enumerate(extras):
        if id(tensor) not in seen and not tensor.is_complex() and is_finite(tensor.detach()):
            (floats if tensor.is_floating_point() else integers)[str(index)] = tensor.detach()
        seen.add(id(tensor))
    segments = [
        segment_of("extra tensor", floats, keeps_agreed=True),
        segment_of("extra integer tensor", integers, rule=Rule.MAXIMUM),
    ]
    return [segment for segment in segments if segment.tensors]
