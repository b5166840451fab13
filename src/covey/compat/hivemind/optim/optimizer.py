"""The Optimizer of 1.x and its parts, with the options that covey's own lack."""

import functools
from typing import Any

from covey import optim
from covey.compat.hivemind.averaging import ProcessLikeAverager, averager_options
from covey.compat.hivemind.services import ProcessLike
from covey.compat.notices import without

_NEEDLESS = {
    "progress is signed with the peer's own key": "private_key",
    "set the level of the logger 'covey'": "status_loglevel warn",
    "it needs no such hint": "daemon initialize_optimizer set_to_none update_global_samples",
}
_NEEDLESS_FOR_STATE = _NEEDLESS | {"the state averager has no use for it": "parameter_names performance_ema_alpha"}


class ProgressTracker(optim.ProgressTracker, ProcessLike):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **without(options, _NEEDLESS))

    def report_local_progress(self, *args: Any, **options: Any) -> None:
        super().report_local_progress(*args, **without(options, _NEEDLESS))

    def shutdown(self, timeout: float | None = None) -> None:
        super().shutdown()


class GradientAverager(optim.GradientAverager, ProcessLikeAverager):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **averager_options(without(options, _NEEDLESS)))

    def notify_used_averaged_gradients(self) -> None:
        """It only silenced a warning, which covey does not give."""


class PowerSGDGradientAverager(optim.PowerSGDGradientAverager, GradientAverager):
    pass


class TrainingStateAverager(optim.TrainingStateAverager, ProcessLikeAverager):
    def __init__(self, *, custom_gradients: bool = False, **options: Any) -> None:
        if custom_gradients and options.get("offload_optimizer"):
            raise ValueError("custom_gradients cannot be honoured: covey steps on the gradients of the model itself")
        super().__init__(**averager_options(without(options, _NEEDLESS_FOR_STATE)))

    @property
    def averaging_in_progress(self) -> bool:
        return self._round is not None and not self._round.done()

    def step(self, *args: Any, apply_delayed_updates: bool = True, **options: Any) -> Any:
        if not apply_delayed_updates:
            raise ValueError("apply_delayed_updates=False cannot be honoured: a step always applies finished work")
        return super().step(*args, **without(options, _NEEDLESS))


class Optimizer(optim.Optimizer):
    def __init__(
        self,
        *,
        grad_averager_factory: Any = None,
        averager_opts: dict[str, Any] | None = None,
        tracker_opts: dict[str, Any] | None = None,
        **options: Any,
    ) -> None:
        self.use_local_updates = bool(options.get("use_local_updates"))
        self.use_gradient_averaging = not self.use_local_updates
        super().__init__(
            grad_averager_factory=_own_factory(grad_averager_factory),
            averager_opts=averager_options(averager_opts or {}),
            tracker_opts=without(tracker_opts or {}, _NEEDLESS),
            **options,
        )

    def load_state_from_peers(self, **options: Any) -> None:
        super().load_state_from_peers(**without(options, {"load_state_timeout bounds a download": "timeout"}))


def _own_factory(factory: Any) -> Any:
    if isinstance(factory, functools.partial):
        return functools.partial(_own_factory(factory.func), **without(factory.keywords, _NEEDLESS))
    own = {GradientAverager: optim.GradientAverager, PowerSGDGradientAverager: optim.PowerSGDGradientAverager}
    return own.get(factory, factory)
