"""Turns peers' reports into views of a run. It does no I/O, and its memory is bounded."""

import collections
import itertools
from collections.abc import Callable, Iterable
from typing import TypeVar

import msgspec

from covey.monitor import figures, verdict
from covey.monitor.audience import followers_of, queue_of
from covey.monitor.links import thin_end
from covey.monitor.peer import WatchedPeer, short_name
from covey.monitor.rounds import RoundLog
from covey.monitor.saves import SaveLog
from covey.monitor.view import Event, EventKind, RoundView, RunView, SaveView, State, Verdict
from covey.run.background.control import Milestone, Milestones
from covey.run.background.discovery import mention, remark_on
from covey.run.background.telemetry import StatusReport
from covey.run.metrics import LogEntry, Mean, add_means
from covey.run.progress import furthest_first, stages_of
from covey.run.saves import Save
from covey.run.version import Version
from covey.run.vitals import MAX_METRICS
from covey.utils.text import printable

T = TypeVar("T")

MOST_EVENTS = 200

_REPEAT_SECONDS = 60.0
_MOST_DEPARTED = 1024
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
    swarm: str = ""


class RunHistory:
    """`clock` gives the time of day."""

    def __init__(
        self,
        run_id: str,
        clock: Callable[[], float],
        memory: Memory | None = None,
        events: Iterable[Event] = (),
        swarm: str = "",
    ) -> None:
        memory = memory or Memory()
        self.other_runs: list[str] = []  # The most similar name first.
        self.fresh: dict[str, Mean] = {}  # The metrics of the last view.
        self.verdict = memory.verdict  # The last that has lasted.
        self._run_id, self._time, self._swarm = run_id, clock, swarm
        self._started_at, self._peers = self._time(), dict[str, WatchedPeer]()
        self._remembered = dict(memory.names)  # The peers from before a restart that have yet to answer.
        self._newcomers: dict[str, float] = {}  # Those that lack the run's state so far, and since when.
        self._farewells: dict[str, None] = {}
        self._departed: dict[str, str] = {}  # Their names.
        self._rounds = RoundLog(memory.rounds, self.name_of)
        self._rounds.totals.update(memory.held_up)
        self._events = collections.deque(events, maxlen=MOST_EVENTS)
        self._serials = itertools.count(self._events[-1].serial + 1 if self._events else 1)
        self._metrics, self._arriving = dict(memory.metrics), dict[str, Mean]()
        self._known, self._stamp, self._max_epochs = Milestones(), memory.stamp, memory.max_epochs
        self.saves, self._remark = SaveLog(memory.saves), ""
        self._pending: tuple[tuple[object, ...], float] = (), 0.0  # Another verdict, and since when.

    def memory(self) -> Memory:
        names = self._remembered | {id_: peer.name for id_, peer in self._peers.items()}
        rounds, held_up = self._rounds.views(), dict(self._rounds.totals)
        stamp, metrics = self._stamp, dict(self._metrics)
        if self._is_finished():  # The swarm, which remembers that, may go with this monitor.
            generation, epoch = self._position()
            stamp = msgspec.structs.replace(stamp or Version(), generation=generation, epoch=epoch, is_final=True)
        return Memory(
            stamp, self._max_epochs, names, held_up, metrics, self.saves.known, rounds, self.verdict, self._swarm
        )

    def note(self, kind: EventKind, text: str) -> None:
        """A complaint that is repeated stands once a minute."""
        now, text = self._time(), printable(text, 600)
        recent = itertools.takewhile(lambda event: event.time > now - _REPEAT_SECONDS, reversed(self._events))
        if kind not in ("warning", "failure") or all(event.text != text for event in recent):
            self._events.append(Event(next(self._serials), now, kind, text))

    def name_of(self, id_: str) -> str:
        if id_ in self._peers:
            return self._peers[id_].name
        return self._remembered.get(id_) or self._departed.get(id_) or short_name(id_)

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
            _remember(self._farewells, gone, None)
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
            _remember(self._departed, id_, peer.name)
            if id_ in self._farewells or peer.progress.version.is_final or self._is_finished():
                self.note("leave", f"{peer.name} left")
            else:
                self.note("failure", f"{peer.name} is gone: {reason}")

    def reach(self, milestones: Milestones) -> None:
        self._known = self._known.merged(milestones)

    def note_save(self, save: Save) -> None:
        self.saves.add(save, self._time())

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
        generation, epoch = self._position()
        progress = 1.0 if state == "finished" else figures.epoch_progress(trainers)
        saves = self.saves.newest((generation, epoch) if state == "finished" else None)
        if state == "training":
            found = verdict.judge_live_run(trainers, self._missing(), saves, now, progress >= 1)
        elif state == "finished":
            found = verdict.judge_finished_run(epoch, saves, [peer for peer in trainers if not peer.is_silent])
        else:
            found = verdict.judge_empty_run(printable(self._run_id), epoch if self._stamp else None, saves)
        self._note_verdict(found, has_final_file=state == "finished" and any(save.epoch == epoch for save in saves))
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
            seconds_left=figures.seconds_left(trainers, epoch + progress) if state == "training" else None,
            samples_per_second=figures.speed(trainers) if state == "training" else 0.0,
            holding_up=held_up,
            weights=figures.describe_weights(trainers),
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
            about_stages=figures.describe_stages(stages, trainers),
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
            self.saves, self._metrics = SaveLog([]), {name: self._metrics[name] for name in self._arriving}
            for save in (save for peer in trainers for save in peer.report.saves):
                self.note_save(save)
        elif before and version.generation > before.generation:
            self.note("milestone", f"The run was rolled back or extended, and is at epoch {version.epoch}")
        if version.epoch and not self._is_finished():
            self.saves.forget_beyond((version.generation, max(peer.progress.epoch for peer in trainers) + 1))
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

    def _position(self) -> tuple[int, int]:
        """The generation and the epoch."""
        place = (self._stamp.generation, self._stamp.epoch) if self._stamp else (0, 0)
        return max(place, self._milestone) if self._is_finished() else place

    def _is_finished(self) -> bool:
        milestone, version = self._milestone, self._stamp or Version()
        is_recorded = milestone.is_end and milestone.generation >= version.generation
        return is_recorded or (version.is_final and version.generation >= milestone.generation)

    def _note_verdict(self, found: Verdict, *, has_final_file: bool) -> None:
        """Its numbers change all the time, and are no news."""

        def gist(own: Verdict | None) -> tuple[object, ...]:
            return (own.cause, own.peers, own.text * (own.cause == "finished")) if own else ()

        if gist(found) != self._pending[0]:
            self._pending = gist(found), self._time()
        is_lasting = has_final_file or (not self.verdict and found.cause == "waiting")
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

    def _missing(self) -> list[str]:
        """The names of those whom their members have given up as silent, and who do not answer us either."""
        hosts = {
            id_: host
            for peer in self._peers.values()
            if not peer.is_silent
            for id_, host in peer.report.missing.items()
        }
        return [
            self.name_of(id_) + f" at {printable(host)}" * bool(host and self.name_of(id_) == short_name(id_))
            for id_, host in hosts.items()
            if id_ not in self._peers
        ]

    def _holding_up(self, lately: dict[str, float], found: Verdict) -> str | None:
        """While one peer is in trouble, the others' uneven shares of its work are not their fault."""
        names = (self.name_of(id_) for id_ in sorted(lately, key=lately.__getitem__, reverse=True))
        return next((name for name in names if name in found.peers or not found.peers), None)


def _remember(known: dict[str, T], id_: str, value: T) -> None:
    known[id_] = value
    if len(known) > _MOST_DEPARTED:
        del known[next(iter(known))]
