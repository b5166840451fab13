"""Turns peers' reports into a run's history. It does no I/O, and its memory is bounded."""

import collections
import itertools
import math
from collections.abc import Callable

from covey.monitor.peer import WatchedPeer, short_name
from covey.monitor.rounds import RoundLog
from covey.monitor.series import Series, values_of
from covey.monitor.view import Event, EventKind, PeerView, RunView, State
from covey.run.background.control import Milestone, Milestones
from covey.run.background.discovery import mention, remark_on
from covey.run.background.telemetry import StatusReport
from covey.run.metrics import MAX_METRICS, LogEntry, Mean, add_means
from covey.run.progress import Activity, describe_stages, furthest_first, stages_of
from covey.run.version import Version
from covey.utils.text import printable

MOST_EVENTS = 200

_REPEAT_SECONDS = 60.0
_NOTABLE_WAIT_SECONDS = 3.0
_MOST_FAREWELLS = 1024
_LASTING_SECONDS = 5.0  # A run's first peer is alone for a moment, which is no event.


class RunHistory:
    """`now` is monotonic, and `started_at` is the time of day at which it read zero."""

    def __init__(self, run_id: str, now: Callable[[], float], started_at: float) -> None:
        self.other_runs: list[str] = []  # The most similar name first.
        self._run_id = run_id
        self._time: Callable[[], float] = lambda: started_at + now()
        self._peers: dict[str, WatchedPeer] = {}
        self._farewells: dict[str, None] = {}
        self._series, self._rounds = Series(), RoundLog(self._charge)
        self._events, self._serials = collections.deque[Event](maxlen=MOST_EVENTS), itertools.count(1)
        self._metrics: dict[str, float] = {}
        self._fresh: dict[str, Mean] = {}
        self._known, self._stamp = Milestones(), Version()
        self._max_epochs: int | None = None
        self._state: State | None = None
        self._closing_since = math.inf
        self._remark, self._remark_is_due_at = "", math.inf

    def note(self, kind: EventKind, text: str) -> None:
        """A complaint that is repeated stands once a minute."""
        now, text = self._time(), printable(text, 400)
        recent = itertools.takewhile(lambda event: event.time > now - _REPEAT_SECONDS, reversed(self._events))
        if kind not in ("warning", "failure") or all(event.text != text for event in recent):
            self._events.append(Event(next(self._serials), now, kind, text))

    def name_of(self, id_: str) -> str:
        return self._peers[id_].name if id_ in self._peers else short_name(id_)

    def hear(self, id_: str, report: StatusReport) -> None:
        if not (peer := self._peers.get(id_)):
            peer = self._peers[id_] = WatchedPeer(id_, report)
            self._farewells.pop(id_, None)
            self.note("join", f"{peer.name} joined at epoch {peer.progress.epoch}")
        peer.update(self._time(), report)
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
        peer.metrics |= values_of(own)
        add_means(self._fresh, own)

    def lose(self, id_: str, reason: str) -> None:
        if peer := self._peers.pop(id_, None):
            if id_ in self._farewells or peer.progress.version.is_final or self._is_finished():
                self.note("leave", f"{peer.name} left")
            else:
                self.note("failure", f"{peer.name} is gone: {reason}")

    def reach(self, milestones: Milestones) -> None:
        self._known = self._known.merged(milestones)

    def view(self) -> RunView:
        """Make one after each reading of the peers. It adds a point to the curves."""
        self._follow_the_furthest()
        fresh, self._fresh, now = self._fresh, {}, self._time()
        self._metrics |= values_of(fresh)
        speed = sum(peer.rates()[0] for peer in self._peers.values()) if self._state == "training" else 0.0
        place = self._stamp.generation, self._stamp.epoch
        _, epoch = max(place, self._milestone) if self._is_finished() else place
        if self._state == "training" or fresh:
            self._series.add(now, epoch, speed, fresh)
        return RunView(
            run_id=printable(self._run_id),
            state=self._update_state(epoch),
            time=now,
            generation=max(self._stamp.generation, self._milestone.generation),
            epoch=epoch,
            max_epochs=self._max_epochs,
            epoch_progress=self._epoch_progress(),
            samples_per_second=speed,
            waiting_for=self._waiting_for(),
            remark=self._update_remark(),
            metrics=dict(self._metrics),
            fresh_metrics=values_of(fresh),
            peers=self._peer_views(),
            rounds=self._rounds.views(self.name_of),
            events=list(self._events),
            series=self._series.points(),
            stages="" if self._is_finished() else describe_stages(stages_of(p.progress for p in self._peers.values())),
        )

    @property
    def _milestone(self) -> Milestone:
        return self._known.latest([self._stamp])

    def _read(self, peer: WatchedPeer, entry: LogEntry) -> dict[str, Mean]:
        for name in entry.non_finite:
            self.note("warning", f"{peer.name} published NaN or infinity as {name}, which is left out")
        if note := entry.round:
            self._rounds.add(self._time(), note)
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

    def _charge(self, id_: str, seconds: float) -> bool:
        if peer := self._peers.get(id_):
            peer.held_up_seconds += seconds
        return peer is not None

    def _trainers(self) -> list[WatchedPeer]:
        trainers = (peer for peer in self._peers.values() if not peer.progress.is_auxiliary)
        return furthest_first(trainers, lambda peer: peer.progress)

    def _follow_the_furthest(self) -> None:
        if furthest := next(iter(self._trainers()), None):
            version = furthest.progress.version
            if version.generation > self._stamp.generation and self._stamp != Version():
                self.note("milestone", f"The run was rolled back, and is at epoch {version.epoch}")
            if version != self._stamp:
                self._closing_since = math.inf
            self._stamp, self._max_epochs = version, furthest.report.max_epochs

    def _is_finished(self) -> bool:
        milestone, version = self._milestone, self._stamp
        is_recorded = milestone.is_end and milestone.generation >= version.generation
        return is_recorded or (version.is_final and version.generation >= milestone.generation)

    def _update_state(self, epoch: int) -> State:
        state: State = "finished" if self._is_finished() else "training" if self._peers else "waiting"
        if state == "finished" != self._state:
            self.note("milestone", f"The run has finished, at epoch {epoch}")
        elif state == "waiting" and self._state is None:
            self.note(
                "warning", f"No run is named '{self._run_id}' here. Waiting for one; check --run_id and the peers"
            )
        elif state == "waiting" != self._state:
            self.note("warning", "All peers have gone. Waiting for the run to resume")
        self._state = state
        return state

    def _update_remark(self) -> str:
        """Call after `_update_state`."""
        remark = ""
        if self._state == "training":
            remark = remark_on(self._run_id, len(self._peers), self.other_runs)
        elif self._state == "waiting" and self.other_runs:
            remark = mention(self.other_runs)
        if remark != self._remark:
            self._remark, self._remark_is_due_at = remark, self._time() + _LASTING_SECONDS * (not self.other_runs)
        if remark and self._time() >= self._remark_is_due_at:
            self._remark_is_due_at = math.inf
            self.note("warning", remark)
        return remark

    def _in_step(self) -> list[WatchedPeer]:
        trainers = self._trainers()
        return [peer for peer in trainers if peer.progress.is_in_step_with(trainers[0].progress)]

    def _epoch_progress(self) -> float:
        if not (peers := self._in_step()) or self._is_finished():
            return float(self._is_finished())
        if steps := peers[0].report.inner_steps:
            return min(sum(peer.progress.steps for peer in peers) / (steps * len(peers)), 1.0)
        samples = sum(peer.progress.samples_accumulated for peer in peers if not peer.progress.fault)
        return min(samples / (peers[0].report.target_batch_size or 1), 1.0)

    def _waiting_for(self) -> list[str]:
        is_closing = any(peer.progress.activity is Activity.CLOSING for peer in self._trainers())
        self._closing_since = min(self._closing_since, self._time()) if is_closing else math.inf
        if self._time() - self._closing_since < _NOTABLE_WAIT_SECONDS:
            return []
        awaited = Activity.TRAINING, Activity.CATCHING_UP
        return [peer.name for peer in self._trainers() if peer.progress.activity in awaited]

    def _peer_views(self) -> list[PeerView]:
        """Only peers of one state, outside a round, should have the same fingerprint."""
        settled = [peer for peer in self._trainers() if peer.progress.activity is Activity.TRAINING]
        settled = [peer for peer in settled if peer.progress.epoch and not peer.progress.has_offered]
        settled = [peer for peer in settled if peer.report.fingerprint]  # Unlike hardware has none to compare.
        counts = collections.defaultdict[bytes, collections.Counter[bytes]](collections.Counter)
        for peer in settled:
            counts[peer.progress.version.key][peer.report.fingerprint] += 1
        odd = {p.id for p in settled if p.report.fingerprint != counts[p.progress.version.key].most_common(1)[0][0]}
        views = [peer.view(differs=peer.id in odd) for peer in self._peers.values()]
        return sorted(views, key=lambda view: (view.name, view.id))
