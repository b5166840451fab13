"""Turns peers' reports into views of a run. It does no I/O, and its memory is bounded."""

import collections
import itertools
import statistics
from collections.abc import Callable, Iterable

import msgspec

from covey.monitor import verdict
from covey.monitor.audience import followers_of, queue_of
from covey.monitor.links import thin_end
from covey.monitor.peer import WatchedPeer, short_name
from covey.monitor.rounds import RoundLog
from covey.monitor.view import Event, EventKind, RoundView, RunView, SaveView, State, Verdict
from covey.run.background.control import Milestone, Milestones
from covey.run.background.discovery import mention, remark_on
from covey.run.background.telemetry import StatusReport
from covey.run.metrics import LogEntry, Mean, add_means
from covey.run.progress import describe_stages, furthest_first, stages_of
from covey.run.saves import Save
from covey.run.version import Version
from covey.run.vitals import MAX_METRICS, Weights
from covey.utils.text import printable

MOST_EVENTS = 200

_REPEAT_SECONDS = 60.0
_MOST_FAREWELLS, _MOST_SAVES = 1024, 8
_LASTING_SECONDS = 5.0  # A verdict of a moment is no event.


class Memory(msgspec.Struct):
    """What a monitor needs to go on after a restart, beside its events and curves."""

    stamp: Version | None = None
    max_epochs: int | None = None
    names: dict[str, str] = {}  # Of the peers, by ID.
    held_up: dict[str, float] = {}
    metrics: dict[str, float] = {}
    saves: list[SaveView] = []
    rounds: list[RoundView] = []
    verdict: Verdict | None = None  # The last that has lasted.


class RunHistory:
    """`now` is monotonic, and `started_at` is the time of day at which it read zero."""

    def __init__(
        self,
        run_id: str,
        now: Callable[[], float],
        started_at: float,
        memory: Memory | None = None,
        events: Iterable[Event] = (),
    ) -> None:
        memory = memory or Memory()
        self.other_runs: list[str] = []  # The most similar name first.
        self.fresh: dict[str, Mean] = {}  # The metrics of the last view.
        self.verdict = memory.verdict  # The last that has lasted.
        self._run_id = run_id
        self._time: Callable[[], float] = lambda: started_at + now()
        self._started_at, self._peers = self._time(), dict[str, WatchedPeer]()
        self._remembered = dict(memory.names)  # The peers from before a restart that have yet to answer.
        self._newcomers: dict[str, float] = {}  # Those that lack the run's state so far, and since when.
        self._farewells: dict[str, None] = {}
        self._rounds = RoundLog(memory.rounds, self.name_of)
        self._rounds.totals.update(memory.held_up)
        self._events = collections.deque(events, maxlen=MOST_EVENTS)
        self._serials = itertools.count(self._events[-1].serial + 1 if self._events else 1)
        self._metrics, self._arriving = dict(memory.metrics), dict[str, Mean]()
        self._known, self._stamp, self._max_epochs = Milestones(), memory.stamp, memory.max_epochs
        self._saves, self._remark = list(memory.saves), ""
        self._pending: tuple[tuple[object, ...], float] = (), 0.0  # Another verdict, and since when.

    def memory(self) -> Memory:
        names = self._remembered | {id_: peer.name for id_, peer in self._peers.items()}
        rounds, held_up = self._rounds.views(), dict(self._rounds.totals)
        return Memory(
            self._stamp, self._max_epochs, names, held_up, dict(self._metrics), self._saves, rounds, self.verdict
        )

    def note(self, kind: EventKind, text: str) -> None:
        """A complaint that is repeated stands once a minute."""
        now, text = self._time(), printable(text, 600)
        recent = itertools.takewhile(lambda event: event.time > now - _REPEAT_SECONDS, reversed(self._events))
        if kind not in ("warning", "failure") or all(event.text != text for event in recent):
            self._events.append(Event(next(self._serials), now, kind, text))

    def name_of(self, id_: str) -> str:
        return self._peers[id_].name if id_ in self._peers else self._remembered.get(id_) or short_name(id_)

    def hear(self, id_: str, report: StatusReport, address: str = "") -> None:
        if not (peer := self._peers.get(id_)):
            peer = self._peers[id_] = WatchedPeer(id_, report)
            self._farewells.pop(id_, None)
            if self._remembered.pop(id_, None) is None:
                self._newcomers[id_] = self._time() - report.recent.uptime
        peer.report, peer.is_silent, peer.address = report, False, address
        faults = [entry.round.fault for entry in report.entries if entry.round] + [peer.progress.fault]
        for fault in filter(None, dict.fromkeys(faults)):
            self.note("warning", f"{peer.name} is left out: {fault.description}. Its own log says more")
        for gone in report.farewells:
            self._farewells[gone] = None
            if len(self._farewells) > _MOST_FAREWELLS:
                del self._farewells[next(iter(self._farewells))]
        own: dict[str, Mean] = {}
        for entry in report.entries:
            add_means(own, self._read(peer, entry))
        peer.metrics |= {name: mean.value for name, mean in own.items()}
        add_means(self._arriving, own)
        for save in report.saves:
            self.note_save(save)

    def miss(self, id_: str, stand_in: StatusReport | None = None) -> None:
        """It owes us an answer. A `stand_in` has what the others know of one that has never given any."""
        if stand_in and id_ not in self._peers:
            self._peers[id_] = WatchedPeer(id_, stand_in)
        if peer := self._peers.get(id_):
            peer.is_silent = True

    def lose(self, id_: str, reason: str) -> None:
        self._newcomers.pop(id_, None)
        if peer := self._peers.pop(id_, None):
            if id_ in self._farewells or peer.progress.version.is_final or self._is_finished():
                self.note("leave", f"{peer.name} left")
            else:
                self.note("failure", f"{peer.name} is gone: {reason}")

    def reach(self, milestones: Milestones) -> None:
        self._known = self._known.merged(milestones)

    def note_save(self, save: Save, *, has_age: bool = True) -> None:
        time = self._time() - save.age if has_age else None
        view = SaveView(save.generation, save.epoch, printable(save.place), save.is_export, time)
        if all(
            (each.generation, each.epoch, each.place) != (view.generation, view.epoch, view.place)
            for each in self._saves
        ):
            saves = sorted([*self._saves, view], key=lambda each: (each.generation, each.epoch), reverse=True)
            kinds = ([each for each in saves if each.is_export is kind][:_MOST_SAVES] for kind in (True, False))
            self._saves = list(itertools.chain(*kinds))

    def view(self) -> RunView:
        """Make one after each reading of the peers."""
        now, trainers = self._time(), self._trainers()
        self._follow_the_furthest(trainers)
        self._announce_newcomers()
        thin = thin_end([peer for peer in trainers if peer.is_at_work])
        self._rounds.settle({*self._peers, *self._remembered}, thin.id if thin else None)
        self.fresh, self._arriving, stamp = self._arriving, {}, self._stamp or Version()
        fresh = {name: mean.value for name, mean in self.fresh.items()}
        self._metrics |= fresh
        state: State = "finished" if self._is_finished() else "training" if trainers else "waiting"
        place = stamp.generation, stamp.epoch
        generation, epoch = max(place, self._milestone) if state == "finished" else place
        progress, saves = (
            self._epoch_progress(trainers),
            self._saves_up_to(generation, epoch, is_final=state == "finished"),
        )
        if state == "training":
            found = verdict.judge_live_run(trainers, saves, now, progress >= 1)
        elif state == "finished":
            found = verdict.judge_finished_run(epoch, saves, [peer for peer in trainers if not peer.is_silent])
        else:
            found = verdict.judge_empty_run(printable(self._run_id), epoch if self._stamp else None, saves)
        self._note_verdict(found)
        lately, totals = self._rounds.lately(now), self._rounds.totals
        held_up = self._holding_up(lately, found) if state == "training" else None
        stages = [] if state == "finished" else stages_of(peer.progress for peer in self._peers.values())
        follower_count, followers = followers_of(trainers)
        peers = [peer.view(max(totals.get(id_, 0.0), 0.0), lately.get(id_, 0.0)) for id_, peer in self._peers.items()]
        return RunView(
            run_id=printable(self._run_id),
            state=state,
            verdict=found,
            time=now,
            origin=stamp.origin.hex(),
            generation=max(generation, self._milestone.generation),
            epoch=epoch,
            max_epochs=self._max_epochs,
            epoch_progress=progress,
            seconds_left=self._seconds_left(trainers, epoch + progress) if state == "training" else None,
            samples_per_second=sum(peer.rate_of(peer.recent.samples) for peer in trainers)
            if state == "training"
            else 0.0,
            holding_up=held_up,
            weights=_describe_weights(trainers),
            remark=self._update_remark(state),
            metrics=dict(self._metrics),
            non_finite=sorted({name for peer in peers for name in peer.non_finite})[: MAX_METRICS + 1],
            fresh_metrics=fresh,
            saves=saves,
            restorable=sorted({each for peer in trainers for each in peer.report.restorable}, reverse=True),
            peers=sorted(peers, key=lambda peer: (peer.name, peer.id)),
            follower_count=follower_count,
            followers=followers,
            queue=queue_of(trainers),
            stages=stages,
            about_stages=describe_stages(stages),
            rounds=self._rounds.views(),
            events=list(self._events),
        )

    def holders_of(self, generation: int, epoch: int) -> list[str]:
        return [
            peer.id for peer in self._trainers() if peer.is_at_work and (generation, epoch) in peer.report.restorable
        ]

    @property
    def _milestone(self) -> Milestone:
        return self._known.latest([self._stamp or Version()])

    def _read(self, peer: WatchedPeer, entry: LogEntry) -> dict[str, Mean]:
        for name in entry.non_finite:
            self.note("warning", f"{peer.name} published NaN or infinity as {name}, which is left out")
        if note := entry.round:
            self._rounds.add(self._time(), peer.id, note)
            for id_ in note.lost:
                self.note("failure", f"The round of epoch {note.version.epoch + 1} lost {self.name_of(id_)}")
            if note.error:
                self.note("failure", f"A round failed for {peer.name}: {note.error}")
        metrics = {printable(name): mean for name, mean in entry.metrics.items()}
        for name in sorted(metrics.keys() - self._metrics.keys()):
            if len(self._metrics) < MAX_METRICS:
                self._metrics[name] = metrics[name].value
            else:
                self.note("warning", f"The run has over {MAX_METRICS} metrics; the later ones are left out")
                del metrics[name]
        return metrics

    def _trainers(self) -> list[WatchedPeer]:
        trainers = (peer for peer in self._peers.values() if not peer.progress.is_auxiliary)
        return furthest_first(trainers, lambda peer: peer.progress)

    def _follow_the_furthest(self, trainers: list[WatchedPeer]) -> None:
        if not (trainers and (version := trainers[0].progress.version).history):
            return
        if (before := self._stamp) and version.origin != before.origin:  # Another run has taken the name.
            self._saves, self._metrics = [], {name: self._metrics[name] for name in self._arriving}
            for save in (save for peer in trainers for save in peer.report.saves):
                self.note_save(save)
        elif before and version.generation > before.generation:
            self.note("milestone", f"The run was rolled back or extended, and is at epoch {version.epoch}")
        self._stamp, self._max_epochs = version, trainers[0].report.max_epochs

    def _announce_newcomers(self) -> None:
        """A joiner is at epoch 0 until it has downloaded the state, so the event has the run's."""
        epoch = self._stamp.epoch if self._stamp else 0
        for id_, since in self._newcomers.items():
            is_new = since > self._started_at
            self.note("join", f"{self.name_of(id_)} {'joined' if is_new else 'is in the run'} at epoch {epoch}")
        self._newcomers.clear()
        if self._remembered and self._time() > self._started_at + _REPEAT_SECONDS / 2:
            for name in self._remembered.values():
                self.note("leave", f"{name} went while no monitor was watching")
            self._remembered.clear()

    def _is_finished(self) -> bool:
        milestone, version = self._milestone, self._stamp or Version()
        is_recorded = milestone.is_end and milestone.generation >= version.generation
        return is_recorded or (version.is_final and version.generation >= milestone.generation)

    def _saves_up_to(self, generation: int, epoch: int, *, is_final: bool) -> list[SaveView]:
        final = [save for save in self._saves if is_final and (save.generation, save.epoch) >= (generation, epoch)]
        newest = [next((save for save in self._saves if save.is_export is kind), None) for kind in (False, True)]
        return final or [save for save in newest if save]

    def _note_verdict(self, found: Verdict) -> None:
        """Its numbers change all the time, and are no news."""

        def gist(own: Verdict | None) -> tuple[object, ...]:
            return (own.cause, own.peers, own.text * (own.cause == "finished")) if own else ()

        if gist(found) != self._pending[0]:
            self._pending = gist(found), self._time()
        is_lasting = found.cause == "finished" or (not self.verdict and found.cause == "waiting")
        if gist(found) != gist(self.verdict) and (is_lasting or self._time() >= self._pending[1] + _LASTING_SECONDS):
            self.verdict = found
            kinds: dict[str, EventKind] = {"ok": "milestone", "warning": "warning", "alarm": "failure"}
            self.note(kinds[found.level], found.text)

    def _update_remark(self, state: State) -> str:
        remark = ""
        if self.other_runs and state != "finished":
            remark = (
                remark_on(self._run_id, len(self._peers), self.other_runs) if self._peers else mention(self.other_runs)
            )
        if remark and remark != self._remark:
            self.note("warning", remark)
        self._remark = remark
        return remark

    def _epoch_progress(self, trainers: list[WatchedPeer]) -> float:
        peers = [
            peer for peer in trainers if peer.progress.is_in_step_with(trainers[0].progress) and not peer.is_silent
        ]
        if not peers or self._is_finished():
            return float(self._is_finished())
        if steps := peers[0].report.inner_steps:
            return min(sum(peer.progress.steps for peer in peers) / (steps * len(peers)), 1.0)
        samples = sum(peer.progress.samples_accumulated for peer in peers if not peer.progress.fault)
        return min(samples / (peers[0].report.target_batch_size or 1), 1.0)

    def _holding_up(self, lately: dict[str, float], found: Verdict) -> str | None:
        """While one peer is in trouble, the others' uneven shares of its work are not their fault."""
        names = (self.name_of(id_) for id_ in sorted(lately, key=lately.__getitem__, reverse=True))
        return next((name for name in names if name in found.peers or not found.peers), None)

    def _seconds_left(self, trainers: list[WatchedPeer], done: float) -> float | None:
        rates = [peer.rate_of(peer.recent.epochs) for peer in trainers if peer.is_at_work and peer.recent.epochs]
        return max(self._max_epochs - done, 0) / statistics.median(rates) if rates and self._max_epochs else None


def _describe_weights(trainers: list[WatchedPeer]) -> str:
    if odd := sorted(peer.name for peer in trainers if peer.differs):
        return f"{odd[0]} differs" if len(odd) == 1 else f"{len(odd)} differ"
    compared = sum(peer.recent.weights is Weights.USUAL for peer in trainers)
    return "all identical" if compared > 1 else "not compared"
