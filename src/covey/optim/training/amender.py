"""Applies the changes that a run has agreed on, and says where this program's arguments are not the run's."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from covey.optim import automatic
from covey.optim.config import Config
from covey.optim.training.change_checks import overrides_from
from covey.optim.training.state import TrainingState
from covey.run.changes import RUN_SETTINGS, Change, Layout, Setting
from covey.utils.text import printable

logger = logging.getLogger(__name__)


class Amender:
    """Its callers hold the state. `config` is the program's, with the state's amendments."""

    def __init__(self, arguments: Config, state: TrainingState, take_layout: Callable[[Layout], None]) -> None:
        self.config = self._arguments = arguments
        self._state, self._take_layout = state, take_layout
        self._said = ""

    def amend(self, **parts: Any) -> None:
        self._state.amendments = amendments = msgspec.structs.replace(self._state.amendments, **parts)
        self.config = self._arguments.amended(amendments)

    def agree(self, changes: Sequence[Change], groups: int) -> None:
        """Those of an epoch's last round, before its update. Only hyperparameters can be due that soon."""
        if changes:
            state, has_stepped = self._state, self.config.mode.takes_local_steps
            self.amend(log=state.amendments.log.with_changes(changes, state.epoch, groups, has_stepped=has_stepped))
            self.apply_due()

    def apply_due(self) -> None:
        for change in self._state.amendments.log.due(self._state.epoch):
            self._apply(change)

    def note_loaded(self) -> None:
        """The state has come from elsewhere, with the run's own settings."""
        self.amend()
        self.apply_due()
        if (found := self._differences()) and (text := _explain(found)) != self._said:
            self._said = text
            logger.warning("%s", text)

    def _apply(self, change: Change) -> None:
        state, before = self._state, self._state.amendments
        if any(overrides := overrides_from(change.settings, state.hyperparameters())):
            state.override(overrides)
        if change.metric is not None and state.schedule:
            state.schedule.observe(change.metric)
        settings = before.settings | {each.name: each.value for each in change.settings if each.name in RUN_SETTINGS}
        self.amend(log=before.log.with_applied(change), settings=settings)
        if change.unfreezing:
            self._take_layout(Layout((*before.layout.unfreezings, change.unfreezing), before.layout.choice))
        if change.choice:
            sizes, last = [weight.numel() for weight in state.trained.values()], self.config.max_epochs
            choice = automatic.choose(
                change.choice.ratio, state.epoch, last, sizes, may_stream=not state.is_schedule_free
            )
            self._take_layout(Layout(before.layout.unfreezings, choice))
            logger.warning("%s", automatic.explain(choice))
        elif change.metric is None:
            logger.info("From epoch %d on, the run has %s", state.epoch, change)

    def _differences(self) -> list[tuple[Setting, Any]]:
        """This program's arguments that are not in force, each with the run's value."""
        state = self._state
        found = [(Setting(name, getattr(self._arguments, name)), getattr(self.config, name)) for name in RUN_SETTINGS]
        for place, (own, run) in enumerate(zip(state.arguments, state.arguments_in_force(), strict=False)):
            group = place if len(state.groups) > 1 else None
            found += [(Setting(name, value, group), run[name]) for name, value in own.items()]
        return [(own, value) for own, value in found if own.value != value]


def _explain(found: Sequence[tuple[Setting, Any]]) -> str:
    ours, theirs = zip(*((own, Setting(own.name, value, own.group)) for own, value in found), strict=True)
    values: dict[str, Any] = {}
    for own in ours:
        values[own.name] = own.value if own.group is None else values.get(own.name, {}) | {own.group: own.value}
    call = ", ".join(f"{name}={value!r}" for name, value in values.items())
    command = " ".join(str(own).replace(" ", "").replace("(", "").replace(")", "") for own in ours)
    return printable(
        f"This program passes {', '.join(map(str, ours))}, but the run has {', '.join(map(str, theirs))}, and goes on "
        f"with that. To give the run this program's values, call opt.change({call}) on a peer, or run "
        f"`covey change {command}`",
        2000,
    )
