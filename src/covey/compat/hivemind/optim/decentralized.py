"""The optimizers of 1.0 that step alone, and average in the background."""

import contextlib
import logging
import threading
import time
from collections.abc import Sequence
from typing import Any

import torch

from covey.averaging import StepControl
from covey.compat.hivemind.optim.training_averager import TrainingAverager
from covey.dht import DHT
from covey.errors import AveragingError
from covey.utils.checks import check_amount, check_count

logger = logging.getLogger(__name__)


class DecentralizedOptimizer(torch.optim.Optimizer):
    """A round begins in one `step`, and a later one applies it. Options that it does not know go to its averager."""

    def __init__(
        self,
        opt: torch.optim.Optimizer,
        dht: DHT,
        *,
        averaging_steps_period: int = 1,
        averaging_time_period: float = 0,
        timeout: float | None = None,
        verbose: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(opt.param_groups, opt.defaults)
        self.opt, self.dht, self.verbose, self.local_step = opt, dht, verbose, 0
        self._steps_period = check_count("averaging_steps_period", averaging_steps_period)
        self._time_period, self._timeout = check_amount("averaging_time_period", averaging_time_period), timeout
        self._round: StepControl | None = None
        self._begun_at_step, self._begun_at_time = 0, time.monotonic()
        self._lock = threading.Lock()
        self.averager = _Averager(opt, self, dht=dht, start=True, **options)
        self.averager.guard_with(self._lock)
        self._mirror()

    def step(self, *args: Any, **options: Any) -> Any:
        with self._lock:
            loss = self.opt.step(*args, **options)
            self.local_step += 1
            if self._round and self._round.done():
                self._finish(self._round)
            steps, seconds = self.local_step - self._begun_at_step, time.monotonic() - self._begun_at_time
            if not self._round and steps >= self._steps_period and seconds >= self._time_period:
                self._round = self.averager.begin_round(weight=steps, timeout=self._timeout)
                self._begun_at_step, self._begun_at_time = self.local_step, time.monotonic()
        return loss

    def state_dict(self) -> dict[str, Any]:
        return self.opt.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.opt.load_state_dict(state_dict)
        self._start_afresh()

    def shutdown(self) -> None:
        self.averager.shutdown()

    def _finish(self, ended: StepControl) -> None:
        self._round = None
        try:
            group = self.averager.finish_round(ended)
        except AveragingError as error:
            logger.warning("Going on without this round: %s", error)
        else:
            logger.log(logging.INFO if self.verbose else logging.DEBUG, "Averaged with %d peers", len(group or ()))

    def _start_afresh(self) -> None:
        """After the state has been replaced. A round about the old one must not be added to it."""
        begun, self._round = self._round, None
        if begun and not begun.cancel():
            with contextlib.suppress(AveragingError):
                begun.result()
        self._mirror()

    def _mirror(self) -> None:
        self.state, self.param_groups = self.opt.state, self.opt.param_groups


class _Averager(TrainingAverager):
    def __init__(self, opt: torch.optim.Optimizer, owner: DecentralizedOptimizer, **options: Any) -> None:
        self._owner = owner
        super().__init__(opt, **options)

    def _take_state(self, metadata: Any, tensors: Sequence[torch.Tensor]) -> bool:
        with self._owner._lock:
            is_taken = super()._take_state(metadata, tensors)
            self._owner._start_afresh()
        return is_taken


class DecentralizedSGD(DecentralizedOptimizer):
    def __init__(self, params: Any, lr: float, **options: Any) -> None:
        sgd = torch.optim.SGD(params, lr, **_take(options, "momentum", "dampening", "weight_decay", "nesterov"))
        super().__init__(sgd, average_parameters=True, average_gradients=False, **options)


class DecentralizedAdam(DecentralizedOptimizer):
    def __init__(self, params: Any, lr: float, *, averaging_steps_period: int, **options: Any) -> None:
        adam = torch.optim.Adam(params, lr, **_take(options, "betas", "eps", "weight_decay", "amsgrad"))
        super().__init__(
            adam,
            average_parameters=True,
            average_gradients=False,
            average_opt_statistics=["max_exp_avg_sq" if adam.defaults["amsgrad"] else "exp_avg_sq"],
            averaging_steps_period=averaging_steps_period,
            **options,
        )


def _take(options: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: options.pop(name) for name in names if name in options}
