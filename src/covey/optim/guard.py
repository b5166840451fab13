"""Refuses the lines of a plain training loop that would make peers differ, or train wrongly, without a sign."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from covey.optim.strategies import Strategy
from covey.optim.training import schedule_free
from covey.optim.training.chain import members_of
from covey.optim.training.state import TrainingState, is_taking_a_step
from covey.tensors.kinds import is_sharded, local_part
from covey.tensors.norms import FiniteCheck, is_finite
from covey.tensors.transfer import Readback

_FIRST_SUSPICIOUS_COUNT = 8  # Four backward passes without a step, since each is counted twice.

_guards = weakref.WeakSet["Guard"]()


class Guard:
    """It watches the model of `state` and the optimizer of `inner`, for as long as `is_alive()`.

    The two differ only on the first rank of a sharded site.
    """

    def __init__(
        self, state: TrainingState, inner: TrainingState, strategy: Strategy, is_alive: Callable[[], bool]
    ) -> None:
        self._state, self._inner, self._strategy, self._is_alive = state, inner, strategy, is_alive
        self._description = repr(strategy) if type(strategy).__module__.startswith("covey.") else None
        self.requested: set[int] = set()  # The frozen parameters that are to train, by their IDs.
        self._note_parameters()
        self._scanned_epoch: int | None = None
        self._has_own_scheduler = self._had_initial_rate = False
        self._rates: list[Any] = []
        self._has_changed_rates = False
        self._passes = 0  # Backward passes since the last step.
        self._gradient_check: FiniteCheck | None = None

        self._hooks = contextlib.ExitStack()
        for member in members_of(inner.optimizer):
            self._hooks.enter_context(member.register_step_pre_hook(self._refuse_step))
        first, *others = state.parameters.values()
        # The collector cannot see through a tensor's hooks, so a strong reference would keep the model for good.
        count_pass = functools.partial(_call_if_alive, weakref.WeakMethod(self._count_pass))
        for weight in (first, *others[-1:]):  # Two, since a batch may leave one unused.
            self._hooks.enter_context(weight.register_post_accumulate_grad_hook(count_pass))  # type: ignore[no-untyped-call]
        self._notice_own_scheduler()
        self._leave()
        _guards.add(self)

    def _note_parameters(self) -> None:
        state = self._state
        self._parameters, self._groups = state.parameters, len(self._inner.groups)
        self._known = {id(weight): weight for weight in (state.parameters | state.frozen).values()}
        self._held = {id(weight) for weight in state.parameters.values()}
        self.requested -= self._held
        outside = {name: weight for name, weight in state.frozen.items() if name not in state.frozen_in_optimizer}
        self._frozen = {name: weight for name, weight in outside.items() if not weight.requires_grad}
        # These are trainable, though the run treats them as frozen. That is right for as long as they stay the same.
        self._unheld = {name: weight for name, weight in outside.items() if weight.requires_grad}
        self._sums: dict[str, int] = {}  # As of the last step.
        self._next_sums: tuple[list[str], Readback] | None = None  # A step does not wait for a device to compute them.

    def close(self) -> None:
        _guards.discard(self)
        self._hooks.close()

    def calling(self, *, is_step: bool = False) -> contextlib.AbstractContextManager[None]:
        """Around any call that may change the state, so that its changes do not pass for the program's."""
        if not self._inner.is_schedule_free:
            return self._calling(is_step=is_step)
        if is_step and schedule_free.evaluating(self._inner.optimizer):
            raise RuntimeError("the optimizer is in eval mode, so this gradient is of other weights; call train()")
        return self._calling_in_train_mode(is_step=is_step)

    @contextlib.contextmanager
    def _calling_in_train_mode(self, *, is_step: bool) -> Iterator[None]:
        with schedule_free.training(self._inner.optimizer), self._calling(is_step=is_step):
            yield

    @contextlib.contextmanager
    def _calling(self, *, is_step: bool) -> Iterator[None]:
        self._state.edits.enter(is_step=is_step)
        if self._notice_own_scheduler():
            self._note_changed_rates()
        if self._next_sums and not is_step:
            self._sums, self._next_sums = self._sums or _read_sums(*self._next_sums), None
        may_load = bool(self._sums) and not is_step and self._sums == _read_sums(*self._sum_unheld())
        try:
            yield
        finally:
            if self._parameters is not self._state.parameters:
                self._note_parameters()
            elif may_load:  # A checkpoint may hold frozen weights.
                self._sums = _read_sums(*self._sum_unheld())
            self._leave()

    def _leave(self) -> None:
        self._state.edits.leave()
        self._had_initial_rate = self._has_initial_rate()
        self._rates = [_plain(group.get("lr")) for group in self._unscheduled_groups()]

    def _unscheduled_groups(self) -> list[dict[str, Any]]:
        schedule = self._inner.schedule
        members = schedule.unscheduled if schedule else members_of(self._inner.optimizer)
        return [group for member in members for group in member.param_groups]

    def _has_initial_rate(self) -> bool:
        return any("initial_lr" in group for group in self._unscheduled_groups())

    def check_step(self, epoch: int) -> None:
        self._passes, self._gradient_check = 0, None
        self._check_schedule()
        if self._inner.count_groups() != self._groups:
            raise RuntimeError(
                "a parameter group was added to the inner optimizer, and peers would not share it; call "
                "add_param_group() on the covey.Optimizer instead"
            )
        for name, weight in self._frozen.items():
            if weight.requires_grad and weight.grad is not None and not (_is_held(weight) or self._is_to_train(weight)):
                raise _unheld_error(name, "was frozen when the run began and has a gradient now")
        if self._unheld:
            self._check_unheld()
        if epoch != self._scanned_epoch:  # Walking the model at every step would slow small ones down.
            self._scan()
            self._scanned_epoch = epoch

    def _is_to_train(self, weight: torch.Tensor) -> bool:
        """Another peer may have asked for that."""
        if id(weight) in self.requested:
            return True
        pending = [change.unfreezing for change in self._inner.amendments.log.pending if change.unfreezing]
        return any(weight is other for other in self._state.names_in(*pending).values())

    def _scan(self) -> None:
        state = self._state
        if self._description not in (None, repr(self._strategy)):
            raise RuntimeError(f"a run's strategy is fixed: it began as {self._description}, not {self._strategy!r}")
        for name, weight in state.model.named_parameters():
            if id(weight) in self._known or weight.grad is None or _is_held(weight):
                continue
            if not is_sharded(state.parameters.get(name, state.frozen.get(name))):  # FSDP swaps whole ones in.
                raise _unheld_error(name, "was added or replaced after the run began")

    def _check_unheld(self) -> None:
        """Few models have any, and those that do compute their gradients too, which costs more than this."""
        names, sums = self._next_sums = self._next_sums or self._sum_unheld()
        if not sums.is_ready:
            return
        before, self._sums, self._next_sums = self._sums, _read_sums(names, sums), None
        for name, checksum in self._sums.items():
            if before.get(name, checksum) != checksum:
                raise _unheld_error(name, "is being trained by something else, such as a second optimizer")

    def _sum_unheld(self) -> tuple[list[str], Readback]:
        unheld = {name: weight for name, weight in self._unheld.items() if not _is_held(weight)}
        return list(unheld), Readback([_checksum_of(weight) for weight in unheld.values()])

    def _check_schedule(self) -> None:
        if self._inner.schedule:
            self._inner.schedule.check_untouched()
        if self._has_changed_rates:
            self._has_changed_rates = False
            raise RuntimeError(
                "a scheduler that the Optimizer does not know has changed the learning rate. It counts this peer's "
                "calls, not the run's steps; pass it as scheduler=, and remove scheduler.step() from the training loop"
            )

    def _note_changed_rates(self) -> None:
        """They are put back at once, since the call may apply a result or save."""
        for group, rate in zip(self._unscheduled_groups(), self._rates, strict=False):
            if _plain(group.get("lr")) != rate:
                group["lr"], self._has_changed_rates = rate, True

    def _notice_own_scheduler(self) -> bool:
        """torch's schedulers leave this key in their optimizer. So does loading a state, but that is within a call."""
        self._has_own_scheduler |= self._has_initial_rate() and not self._had_initial_rate
        return self._has_own_scheduler

    def _refuse_step(self, *_: object) -> None:
        if not is_taking_a_step() and self._is_alive():
            raise RuntimeError(
                "this optimizer belongs to a covey.Optimizer, which steps it on the swarm's gradient; call step() on "
                "the covey.Optimizer alone"
            )

    def _count_pass(self, weight: torch.Tensor) -> None:
        """torch's GradScaler skips `step` while NaN weights spoil every gradient, so no step could recover them.

        Zeros in place of the NaN let the next batch through, and its step then restores the agreed weights.
        """
        self._passes += 1
        is_suspicious = self._passes >= _FIRST_SUSPICIOUS_COUNT and self._passes.bit_count() == 1
        if is_suspicious and weight.grad is not None and not weight.grad.is_sparse:
            self._gradient_check = FiniteCheck([local_part(weight.grad)])
        if not ((check := self._gradient_check) and check.is_ready):
            return
        self._gradient_check = None
        if not check.get():
            for values in map(local_part, self._state.parameters.values()):
                if not is_finite(values):
                    values.data.nan_to_num_(0, 0, 0)  # Through `.data`, or autograd would refuse this very pass.
                    self._state.edits.are_spoilt = True


def _call_if_alive(method: "weakref.WeakMethod[Callable[[torch.Tensor], None]]", weight: torch.Tensor) -> None:
    if bound := method():
        bound(weight)


def _is_held(weight: torch.Tensor) -> bool:
    """Several Optimizers may each train a part of one model."""
    return any(id(weight) in guard._held and guard._is_alive() for guard in _guards)


def _unheld_error(name: str, problem: str) -> RuntimeError:
    return RuntimeError(
        f"parameter {name} {problem}, but no covey.Optimizer holds it, so the peers' models would differ. Pass it to "
        "the Optimizer's add_param_group() if it was in the model from the start; or keep it frozen, or out of model="
    )


def _plain(rate: Any) -> Any:
    """A tensor is changed in place. One on a device is left unread, since reading it would wait."""
    return (rate.item() if rate.is_cpu else None) if isinstance(rate, torch.Tensor) else rate


def _checksum_of(weight: torch.Tensor) -> torch.Tensor:
    """The sum of its bits, taken where it lies. It wraps around, since a wider one would need a wider copy."""
    bits = local_part(weight).reshape(-1).view({1: torch.int8, 2: torch.int16}.get(weight.itemsize, torch.int32))
    return bits.sum(dtype=bits.dtype)


def _read_sums(names: list[str], sums: Readback) -> dict[str, int]:
    return dict(zip(names, map(int, sums.get()), strict=True))
