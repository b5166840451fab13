"""The handle on a step that runs in the background."""

import math
from collections.abc import Callable
from typing import Any

from covey.averaging.report import RoundReport
from covey.averaging.step import AveragingStage, Step
from covey.net import PeerID
from covey.utils.checks import check_amount
from covey.utils.clock import get_dht_time
from covey.utils.concurrency.futures import Future, commit
from covey.utils.concurrency.runtime import background_loop

__all__ = ["AveragingStage", "StepControl"]


class StepControl(Future[dict[PeerID, Any]]):
    """A future for the result of a step, through which the step can be weighted, timed, triggered or cancelled.

    Block on `result()`, await it, or call `cancel()`. If that returns True, the tensors are untouched and stay so, and
    the other members go on without this one. `weight` can be changed until the round begins, and `scheduled_time` and
    `deadline` until the group forms. Times are on the clock of `get_dht_time`.
    """

    def __init__(
        self,
        step: Step,
        *,
        auxiliary: bool,
        scheduled_time: float,
        timeout: float | None,
        before_trigger: Callable[[], None],
        before_waiting: Callable[[], None],
    ) -> None:
        super().__init__()
        self._step, self._auxiliary, self._before_trigger = step, auxiliary, before_trigger
        self._before_waiting = before_waiting
        self._clock_offset = get_dht_time() - background_loop().time()
        step.commit = lambda: commit(self)
        if timeout is not None and timeout != math.inf:
            step.deadline = background_loop().time() + check_amount("timeout", timeout)
        self.weight = step.weight
        self.scheduled_time = scheduled_time
        if step.is_triggered:
            before_trigger()

    def result(self, timeout: float | None = None) -> dict[PeerID, Any]:
        if timeout is None and not self.done() and not self.began_allreduce:
            self._before_waiting()
        return super().result(timeout)

    @property
    def weight(self) -> float:
        return self._step.weight

    @weight.setter
    def weight(self, weight: float) -> None:
        weight = check_amount("weight", weight)
        if weight > 1e300 or (self._auxiliary and weight):
            raise ValueError(f"weight must be 0 on an auxiliary peer, and at most 1e300 on others, not {weight!r}")
        if self.began_allreduce:
            raise RuntimeError("the weight cannot change once the round has begun; set it before allow_allreduce()")
        self._step.weight = weight

    @property
    def scheduled_time(self) -> float:
        """When the window ends, and a group starts even if it is short."""
        return (self._step.window_end or 0.0) + self._clock_offset

    @scheduled_time.setter
    def scheduled_time(self, time: float) -> None:
        self._step.window_end = check_amount("scheduled_time", time) - self._clock_offset
        self._notify()

    @property
    def deadline(self) -> float:
        """When the search for a group, or the wait for a trigger, gives up."""
        return self._step.deadline + self._clock_offset

    @deadline.setter
    def deadline(self, time: float) -> None:
        self._step.deadline = time if time == math.inf else check_amount("deadline", time) - self._clock_offset
        self._notify()

    def get_timeout(self) -> float:
        """The seconds that are left until the `deadline`."""
        return max(self._step.deadline - background_loop().time(), 0.0)

    @property
    def allow_retries(self) -> bool:
        return self._step.allow_retries

    @property
    def stage(self) -> AveragingStage:
        return AveragingStage.FINISHED if self.done() else self._step.stage

    @property
    def triggered(self) -> bool:
        return self._step.is_triggered

    @property
    def began_allreduce(self) -> bool:
        return self._step.began_allreduce

    @property
    def report(self) -> RoundReport | None:
        """The report of this step's round, once that has succeeded or failed."""
        return self._step.report

    def allow_allreduce(self) -> None:
        """Let the data flow once there is a group. Safe to repeat."""
        self._before_trigger()
        self._step.is_triggered = True
        self._notify()

    def _notify(self) -> None:
        if self._step.stage is not AveragingStage.IDLE:
            background_loop().call_soon_threadsafe(self._step.changed.notify)
