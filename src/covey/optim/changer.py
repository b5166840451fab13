"""One peer's requests for changes to its run, and the reopening of a run that has finished."""

import logging

from covey.errors import ChangeError, LimitError
from covey.optim.training.learner import TorchLearner
from covey.run.background.changing import read_extensions, record_extension
from covey.run.changes import Change, Reading, Setting
from covey.run.foreground.participant import Participant
from covey.run.metrics import Mean
from covey.run.service import RunService

logger = logging.getLogger(__name__)


class Changer:
    def __init__(self, run: RunService, learner: TorchLearner, participant: Participant) -> None:
        self._run, self._learner, self._participant, self._state = run, learner, participant, learner.state

    def request(self, change: Change) -> None:
        """A checked one. In a finished run, only a later end can be applied, and the rest waits for that."""
        if self._run.config.auxiliary:
            raise ChangeError("an auxiliary peer is in no position to change the run; ask on one that trains")
        if change.changes_layout and self._run.membership.rotates():
            raise LimitError("what trains can change only while the run fits one group; raise target_group_size")
        change, epoch = self._run.requests.name(change, self._state.epoch), self._state.epoch
        if self._state.amendments.log.may_have(change):
            return
        if 0 < change.epoch < epoch:
            raise ChangeError(f"at_epoch={change.epoch} has passed: this peer is at epoch {epoch}")
        if change.epoch > (last := self._run.config.max_epochs or change.epoch):
            logger.warning("A change is planned for epoch %d, but the run is to end at epoch %d", change.epoch, last)
        if self._participant.termination.is_over and not change.unfreezing:
            if not (ends := [setting.value for setting in change.settings if setting.name == "max_epochs"]):
                raise ChangeError("the run has finished; pass a larger max_epochs too, which extends it")
            self._extend(ends[-1], is_change=True)  # type: ignore[arg-type]
        self._run.requests.add(change)

    def report(self, mean: Mean) -> None:
        self._run.requests.report(Reading(self._state.epoch, mean), self._participant.version.generation)

    def follow_layout(self) -> None:
        """For an auxiliary peer, which applies no results."""
        if layout := self._run.call(self._run.changing.fetch_layout):
            self._learner.take_layout(layout)

    def extend_if_asked(self) -> None:
        """After loading a state: someone has extended its run since, or this program has a later end."""
        version, end, last = self._participant.version, self._run.control.milestone, self._run.config.max_epochs
        if not version.epoch or end.generation < version.generation or self._participant.is_behind:
            return
        finals = [final for final in self._run.control.known.finals if final.generation == version.generation]
        if not any(final.epoch == version.epoch and final.origin == version.origin for final in finals):
            return
        if version.generation in (extensions := self._read_extensions()):
            asked = extensions[version.generation]
            try:  # There may have been no peer left to check it.
                self._learner.check_change(Change((Setting("max_epochs", asked),)))
                self._extend(asked, is_change=asked != last)
            except ChangeError as error:
                logger.warning("The run was extended, but this peer cannot go on with it: %s", error)
            return
        has_reached_it = end == (version.generation, version.epoch) and not any(final.is_stopped for final in finals)
        if has_reached_it and last is not None and last > version.epoch:
            self._extend(last, is_change=False)

    def _extend(self, max_epochs: int | None, *, is_change: bool) -> None:
        """As a new generation, which has the same name on all peers that do this alike."""
        run, state, version = self._run, self._state, self._participant.version
        end = run.call(run.control.read)
        if end.generation > version.generation and version.generation not in self._read_extensions():
            raise ChangeError("the run was rolled back, and this peer has the abandoned weights")
        if end.generation == version.generation and end.epoch > version.epoch:
            raise ChangeError(
                f"the run finished at epoch {end.epoch}, and this peer has only epoch {version.epoch}; load the final "
                "checkpoint first, or go on from an earlier one with roll_back()"
            )
        with self._learner.locked():
            if is_change:
                self._learner.amender.amend(settings=state.amendments.settings | {"max_epochs": max_epochs})
            provenance = self._participant.provenance(version)
            self._participant.restore(state.epoch, state.digest(), provenance, version.generation + 1)
        run.call(lambda: record_extension(run.node, run.config.run_id, version.generation, max_epochs))
        run.call(lambda: run.control.announce(self._participant.version))
        logger.info("Run '%s' had finished, and goes on with max_epochs=%s", run.config.run_id, max_epochs)

    def _read_extensions(self) -> dict[int, int | None]:
        return self._run.call(lambda: read_extensions(self._run.node, self._run.config.run_id))
