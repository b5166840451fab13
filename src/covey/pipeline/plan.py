"""What a pipeline does next, as a function of its peers' reports alone, so that all who have those decide alike.

Safety does not rest on their having the same reports. A commit needs a staged gradient of one attempt and one tally
from every stage, and is right wherever that is seen. Peers that plan differently only waste an attempt.
"""

import collections
import hashlib
import math
from collections.abc import Iterable, Iterator, Mapping

import msgspec

from covey.net import PeerID
from covey.pipeline.reports import Commit, Report, Staged
from covey.run.changes import Change
from covey.run.version import Version

Reports = Mapping[PeerID, Report]


def plain(version: Version) -> Version:
    """Without what a peer says of itself in it."""
    return msgspec.structs.replace(version, arrival=None, is_final=False, is_stopped=False)


class Plan:
    """`target` is the best version that every stage can reach, if there is one. `name` is that of the next attempt.

    A stage's `holders` can reach the target by themselves, and the first is its *reference*. Its other members download
    the target. Those that differ from the reference in their terms are `misfits`, and no members. A stage without a
    holder downloads it from its `keepers`, which are peers of other stages whose folders have a spare copy.
    """

    def __init__(self, round_name: bytes, reports: Reports, stages: int) -> None:
        self.reports, self.stages = dict(sorted(reports.items())), range(stages)
        known = [report.commit for report in self.reports.values() if report.commit]
        self._commits = {commit.after.history: commit for commit in [*known, *self._new_commits()]}
        self.best, self.target = self._choose()
        aim = self.target or self.best
        self.commit = self._commits.get(aim.history)
        self.name = hashlib.blake2b(round_name + aim.history, digest_size=16).digest()

        able = [self._able_to_reach(aim, stage) for stage in self.stages]
        self.misfits = {
            id_: own[0]
            for stage, own in enumerate(able)
            for id_ in self._in_stage(stage)
            if own and self.reports[id_].terms != self.reports[own[0]].terms
        }
        self.holders = [[id_ for id_ in own if self._is_like(id_, own[0])] for own in able]
        self.keepers = [[] if own else self._keepers_of(aim, stage) for stage, own in enumerate(able)]
        staying = {id_ for id_, report in self.reports.items() if not report.is_leaving and id_ not in self.misfits}
        self.members = [[id_ for id_ in self._in_stage(stage) if id_ in staying] for stage in self.stages]
        self.workers = [[id_ for id_ in own if id_ in staying] for own in self.holders]

    @property
    def missing(self) -> list[int]:
        """The stages for which the run waits."""
        return [stage for stage in self.stages if not self.workers[stage]]

    @property
    def awaits_spare_copies(self) -> bool:
        """Whether the missing stages are all about to be downloaded."""
        return self.target is not None and all(self.keepers[stage] for stage in self.missing)

    @property
    def evaluates(self) -> bool:
        return any(report.evaluations for report in self.reports.values())

    @property
    def is_stopped(self) -> bool:
        return any(report.stopped >= (self.target or self.best).generation for report in self.reports.values())

    @property
    def is_ending(self) -> bool:
        sources = [self.reports[id_] for id_ in self.members[0]]
        if any(each.is_exhausted for each in sources) and not (
            any(each.has_batches for each in sources) or self.missing
        ):
            return True
        at_the_end = (report.version.history for report in self.reports.values() if report.is_at_the_end)
        return self.is_stopped or (
            self.target is not None and self.target.history in at_the_end and not self.is_extended
        )

    @property
    def is_extended(self) -> bool:
        """Whether the next commit will move the run's end beyond its present epoch."""
        changes = [change for report in self.reports.values() for change in report.changes]
        return last_epoch_in(changes) > (self.target or self.best).epoch

    @property
    def is_over(self) -> bool:
        """Only once all have said that they hold the last version, since one of them may have missed its commit."""
        if self.target is None:
            return self.is_stopped
        is_held = list(map(sorted, self.workers)) == self.members and all(
            self.reports[id_].version.history == self.target.history and self.reports[id_].fingerprint
            for own in self.members
            for id_ in own
        )
        return self.is_ending and is_held and (bool(self.missing) or not self.evaluates)

    @property
    def is_spoilt(self) -> bool:
        return any(report.is_spoilt for report in self.reports.values())

    @property
    def has_strikes(self) -> bool:
        return any(report.strikes for report in self.reports.values())

    @property
    def drops_batches(self) -> bool:
        """Nobody knows which of the last attempt's batches has made it fail."""
        return self.is_spoilt or self.has_strikes

    def stages_without(self, version: Version) -> list[int]:
        return [s for s in self.stages if not (self._able_to_reach(version, s) or self._keepers_of(version, s))]

    def stale_ties(self, stage: int, first_stages: Mapping[int, int]) -> Iterator[int]:
        """The ties whose values in this stage are not those of the first stage that has them."""
        for tie, first in first_stages.items() if all(self.holders) else ():
            ours, theirs = (self.reports[self.holders[each][0]] for each in (stage, first))
            is_comparable = ours.version.history == theirs.version.history and tie in ours.tied and tie in theirs.tied
            if is_comparable and ours.tied[tie] != theirs.tied[tie]:
                yield tie

    def _in_stage(self, stage: int) -> list[PeerID]:
        return [id_ for id_, report in self.reports.items() if report.stage == stage]

    def _keepers_of(self, version: Version, stage: int) -> list[PeerID]:
        """None if the stage has nobody to take it."""
        keepers = [id_ for id_, report in self.reports.items() if stage in report.stages_saved_of(version.history)]
        return keepers if any(not self.reports[id_].is_leaving for id_ in self._in_stage(stage)) else []

    def _new_commits(self) -> Iterator[Commit]:
        found = collections.defaultdict[object, dict[int, tuple[Version, Staged]]](dict)
        for report in self.reports.values():
            if staged := report.staged:
                found[staged.attempt, staged.tally].setdefault(report.stage, (plain(report.version), staged))
        changes = tuple(change for report in self.reports.values() for change in report.changes)
        committed = {report.commit.attempt for report in self.reports.values() if report.commit}
        for by_stage in found.values():
            if by_stage.keys() == set(self.stages) and by_stage[0][1].attempt not in committed:
                (before, first), (_, last) = by_stage[0], by_stage[self.stages[-1]]
                norm = math.sqrt(math.fsum(staged.squared_norm for _, staged in by_stage.values()))
                yield Commit(before, first.attempt, first.tally, norm, last.loss, first.shares, changes)

    def _choose(self) -> tuple[Version, Version | None]:
        """A fresh start never takes the place of training, even if some stage of that is lost."""
        reports = self.reports.values()
        versions = [plain(report.version) for report in reports if report.version.history]
        versions += [saved.version for report in reports for saved in report.saved]
        versions += [self._commits[history].after for history in self._commits]
        versions = [version for version in versions if version.epoch] or versions or [Version()]
        rollbacks = [plain(report.rollback) for report in reports if report.rollback]
        ranked = sorted({*versions, *rollbacks}, key=lambda version: version.rank, reverse=True)
        target = next((version for version in ranked if version.history and not self.stages_without(version)), None)
        return max(versions, key=lambda version: version.rank), target

    def _able_to_reach(self, version: Version, stage: int) -> list[PeerID]:
        """The best first: those with it in memory, then the majority, and then the first to have come."""
        commit, ways = self._commits.get(version.history), {}
        for id_ in self._in_stage(stage):
            report = self.reports[id_]
            if report.version.history == version.history or (commit and is_staged_in(commit, report.staged)):
                ways[id_] = 0
            elif stage in report.stages_saved_of(version.history):
                ways[id_] = 1
        alike = collections.Counter(self.reports[id_].fingerprint for id_ in ways if version.epoch)

        def order(id_: PeerID) -> tuple[float, ...]:
            report = self.reports[id_]
            return ways[id_], -alike[report.fingerprint], -report.version.seniority

        return sorted(ways, key=order)

    def _is_like(self, id_: PeerID, reference: PeerID) -> bool:
        ours, theirs = self.reports[id_], self.reports[reference]
        is_comparable = ours.version.history == theirs.version.history and ours.fingerprint and theirs.fingerprint
        return id_ not in self.misfits and not (is_comparable and ours.fingerprint != theirs.fingerprint)


def last_epoch_in(changes: Iterable[Change]) -> float:
    """The furthest end that they ask for at once, or zero."""
    ends = [
        each.value for change in changes if not change.epoch for each in change.settings if each.name == "max_epochs"
    ]
    return max((end if isinstance(end, int) else math.inf for end in ends), default=0)


def is_staged_in(commit: Commit, staged: Staged | None) -> bool:
    return staged is not None and (staged.attempt, staged.tally) == (commit.attempt, commit.tally)
