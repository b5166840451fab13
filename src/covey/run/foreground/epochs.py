"""Takes a due epoch through its rounds, to the next version.

| State | The epoch's round | Entered by | Left by |
|---|---|---|---|
| Counting | None | | `ask` or `send` |
| Asked | Not triggered | `ask`, while local steps go on | `send`; or `collect`, if the search for a group has ended |
| Drafting | Not triggered, but sending | `send_draft`, in the last backward pass | `send`, or `drop_draft` |
| Exchanging | Triggered | `send`, which sets the batches aside | `collect` |

After a result, `collect` sends the epoch's next round if it has one, and otherwise starts any averaging of weights.
After a failed round the epoch stays open, and keeps its batches.
"""

import logging
from collections.abc import Callable

from covey.averaging.report import RoundReport
from covey.averaging.round.workload import Outcome
from covey.errors import AveragingError, EvictedError, GroupingError, TooSlowError
from covey.net import PeerID
from covey.run.background.rounds import EpochRound
from covey.run.changes import Proposals, fitting_a_claim
from covey.run.config import Mode
from covey.run.efficiency import Efficiency
from covey.run.foreground.drift import DriftRepair
from covey.run.foreground.results import KeptResults
from covey.run.learner import Update
from covey.run.progress import Activity, Fault, Progress
from covey.run.screening import version_after
from covey.run.service import RunService
from covey.run.version import Version
from covey.run.vitals import Weights

logger = logging.getLogger(__name__)


class EpochState:
    def __init__(self, run: RunService) -> None:
        self.last_round: dict[PeerID, int] = {}
        self.last_report: RoundReport | None = None
        self.offered = Progress()  # Its counts are those of the batches that are set aside.
        self._run, self._rounds, self._membership, self._learner = run, run.rounds, run.membership, run.learner
        self._publish, self._efficiency = run.membership.publish, Efficiency()
        self._sent_at, self._was_alone = 0.0, False  # When the last input was offered.
        self._drift, self._results = DriftRepair(run, self.restart), KeptResults(run)

    @property
    def _mode(self) -> Mode:
        return self._membership.config.mode

    @property
    def is_idle(self) -> bool:
        return self._rounds.of_epoch is None and self._rounds.of_weights is None

    @property
    def is_exchanging(self) -> bool:
        """Whether a round that has our input has yet to be collected."""
        round_ = self._rounds.of_epoch
        return round_ is not None and round_.is_triggered

    def visit_groups(self) -> None:
        if self.is_idle and (keys := self._membership.group_keys()) != self._rounds.group_keys:
            self._run.wait(lambda: self._rounds.visit(keys))

    def ask(self, lead: float) -> EpochRound:
        """Look for a group, to which we expect to send within `lead` seconds."""
        self.visit_groups()
        return self._run.wait(lambda: self._rounds.ask(lead))

    @property
    def has_standing_group(self) -> bool:
        return self._rounds.peer.matchmaker.standing_size > 1

    def send_draft(self, samples: int) -> Callable[[], None]:
        """Begin the round on the learner's draft of these samples. Return the function that says when it has grown."""
        return self._run.call(lambda: self._rounds.send_draft(samples)).note_draft

    def end_draft(self) -> None:
        """The draft was right, and `send` will bring the rest."""
        self._run.call(self._rounds.end_draft)

    def drop_draft(self) -> None:
        """If a round has one, and has not been triggered."""
        if (round_ := self._rounds.of_epoch) and round_.has_draft and not round_.is_triggered:
            self._run.call(round_.cancel)
            self._rounds.of_epoch = None

    def send(self) -> None:
        """Offer the epoch's batches, and wait for as much of the rest as the mode does not delay."""
        status = self._membership.status
        if not status.has_offered:
            self._results.trim()
            self._learner.set_aside()
            self.offered = status
            if self._mode.overlaps:
                self._learner.discard()
                self._publish(has_offered=True, samples_accumulated=0, steps=0)
        self._send_round()

    def collect(self) -> None:
        """Apply whatever has ended in the background."""
        if (round_ := self._rounds.of_epoch) and round_.is_done:
            self._finish_round(round_)
        self._drift.finish(wait=False)

    def flush(self) -> None:
        """Wait for whatever runs in the background, and apply it."""
        while (round_ := self._rounds.of_epoch) and round_.is_triggered:
            self._finish_round(round_)
        self._drift.finish(wait=True)

    def abandon(self) -> None:
        """Stop whatever runs in the background. A round that has got too far for that is applied."""
        if round_ := self._rounds.of_epoch:
            self._run.wait(round_.cancel)
            self._finish_round(round_, goes_on=False)
        self._drift.cancel()
        if self.has_standing_group:
            self._run.call(self._rounds.decline)

    def replay(self, outcome: Outcome) -> None:
        """Apply the result of a round that went on without us."""
        self._results.trim()
        before, fault = self._membership.version, self._run.screener.verdict_in(outcome).fault
        update = Update(outcome, before, version_after(before, outcome, self._run.config), fault, is_replayed=True)
        self._learner.update(update)
        self._commit(update, is_replayable=True)
        self.restart(update.after)

    def restart(self, version: Version) -> None:
        """Start counting afresh, from the state of this name."""
        self._learner.discard()
        activity = self._membership.status.activity
        activity = Activity.TRAINING if activity is Activity.AVERAGING else activity
        self._name_state(version, activity=activity, samples_accumulated=0, steps=0, has_offered=False)

    def _name_state(self, version: Version, **status: object) -> None:
        """The others hear of its end and its layout together with its name."""
        self._learner.set_version(version)
        self._membership.config = config = self._learner.config
        layout = self._learner.amendments.layout.name
        self._publish(version=version, max_epochs=config.max_epochs, layout=layout, **status)

    def _proposals(self) -> Proposals:
        requests, amendments, version = self._run.requests, self._learner.amendments, self._membership.version
        if version.phase < self._mode.rounds_per_epoch - 1:
            return Proposals()
        changes = requests.open(amendments.log, version.generation)
        if self._membership.rotates():
            changes = [change for change in amendments.log.news(version.epoch) + changes if not change.changes_layout]
        ratio = self._efficiency.ratio if self._mode.is_automatic and not amendments.layout.choice else None
        return Proposals(fitting_a_claim(changes), requests.reading(amendments.log, version.generation), ratio)

    def _send_round(self) -> None:
        self._was_alone = not self._membership.roster.members
        measures = self._learner.contribute(self._membership.version, is_alone=self._was_alone)
        claim = self._run.screener.claim(measures, self.offered, self._proposals(), has_rotated=self._drift.has_rotated)
        self.visit_groups()
        self._sent_at = self._run.now()
        round_ = self._run.wait(lambda: self._rounds.send(self.offered.samples_accumulated, claim))
        if not (self._mode.delays_round or (round_.updates_in_background and round_.has_result)):
            self._finish_round(round_)

    def _finish_round(self, round_: EpochRound, *, goes_on: bool = True) -> None:
        if (outcome := self._await_outcome(round_)) is None:
            return
        self._run.timing.note_absent(round_.absent(outcome))
        if self.last_report and self._mode in (Mode(), Mode(is_automatic=True)):
            self._efficiency.note_round(self.offered, self.last_report, self._run.now() - self._sent_at)
            self._efficiency.advise()
        update = round_.update_of(outcome)
        self._run.screener.accept(self._run.screener.verdict_in(outcome))
        if not round_.updates_in_background:
            self._learner.withdraw_prediction()
            self._learner.update(update)
        is_replayable = not (round_.rotates or (self._was_alone and len(outcome.group.seats) == 1))
        has_drifted, after = self._commit(update, is_replayable=is_replayable), update.after
        self._publish(activity=Activity.TRAINING)
        if not (after.phase or has_drifted):
            self._drift.note_agreement()
        is_repair_due = has_drifted and self._drift.is_due(outcome, after.epoch, rotates=round_.rotates)
        if not after.phase:
            weights = Weights.ODD if self._learner.had_odd_weights else Weights.USUAL
            weights = (
                Weights.UNKNOWN if round_.rotates or self._drift.has_rotated else weights
            )  # They differ by design.
            members = frozenset(seat.member.id for seat in outcome.group.seats)
            self._run.log.vitals.note_weights(weights, members, differed=has_drifted, are_repaired=is_repair_due)
        if goes_on and after.phase:
            self._send_round()
        elif goes_on and is_repair_due:
            self._drift.start([seat.member.id for seat, _ in outcome.contributions], rotates=round_.rotates)
            self._drift.finish(wait=not self._mode.delays_weights)

    def _await_outcome(self, round_: EpochRound) -> Outcome | None:
        outcome = None
        try:
            if not round_.is_done:
                self._run.wait(round_.wait)
            outcome = round_.result()
        except TooSlowError:
            raise
        except AveragingError as error:
            if round_.is_triggered and not isinstance(error, GroupingError | EvictedError):
                raise
            if round_.is_triggered and round_.is_wanted():
                logger.warning("Epoch %d stays open, and keeps its gradients: %s", round_.version.epoch, error)
        finally:
            if round_.is_done:
                self._rounds.of_epoch = None
            if round_.is_triggered and (report := round_.step.report):
                self.last_report = report
                if round_.is_done:
                    fault = self._run.screener.verdict_in(outcome).fault if outcome else Fault.NONE
                    self._run.log.add_round(round_.version, report, round_.absent(outcome) if outcome else (), fault)
            if outcome is None:
                self._learner.withdraw_prediction()
                self._publish(activity=Activity.TRAINING)
        return outcome

    def _commit(self, update: Update, *, is_replayable: bool) -> bool:
        """Make an update that the learner has applied known. Return whether the members' weights had differed."""
        outcome, after = update.outcome, update.after
        if is_replayable:
            self._results.add(self._membership.version.key, outcome)
        if after.phase:
            self._name_state(after)
            return False
        self._run.screener.learn(outcome)
        self._run.ancestry.extend(after)
        layout, has_drifted = self._learner.amendments.layout, self._learner.refresh_model()
        self.last_round = {seat.member.id: round(n) for seat, n in zip(outcome.seats, outcome.weights, strict=True)}
        status = self._membership.status
        # What has been counted since belongs to the next epoch.
        if status.has_offered and not status.fault and layout == self._learner.amendments.layout:
            self._name_state(after, has_offered=False, activity=Activity.TRAINING)
        else:
            self.restart(after)
        return has_drifted
