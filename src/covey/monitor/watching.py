"""The monitor's loops: one that finds a swarm's runs, and one for each run, which reads its peers and passes it on."""

import asyncio
import contextlib
import dataclasses
import functools
import logging
import sqlite3
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import msgspec

from covey.averaging.membership.directory import read_listings
from covey.dht import DHTNode
from covey.errors import UnknownRunError
from covey.monitor.exporters import Backlog, Logger, Scalars, Webhook
from covey.monitor.history import Memory, RunHistory
from covey.monitor.store import Store, runs_in
from covey.monitor.verdict import duration
from covey.monitor.view import RunView, Verdict
from covey.monitor.watcher import Watcher
from covey.run.background.control import look_up, read_milestones
from covey.run.background.discovery import listed_runs, roster_key
from covey.utils.concurrency.runtime import in_worker
from covey.utils.concurrency.tasks import Tasks, uninterrupted
from covey.utils.text import printable

logger = logging.getLogger(__name__)

DEFAULT_PERIOD = 2.0
MOST_RUNS = 16

_MEMORY_SECONDS, _STALE_SECONDS = 30.0, 60.0


class Sink(Protocol):
    def show(self, run: RunView, /) -> None: ...


class Saver(Protocol):
    """A `CheckpointSaver`, which would load torch."""

    @property
    def awaits_the_end(self) -> bool: ...

    def follow(self, node: DHTNode, run_id: str, run: RunView, history: RunHistory) -> None: ...

    async def aclose(self) -> None: ...


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    period: float = DEFAULT_PERIOD
    history: Path | None = None  # A folder. Without one, nothing outlasts the monitor.
    sinks: Sequence[Sink] = ()
    webhook: Webhook | None = None
    # These are for one run.
    loggers: Sequence[Logger] = ()
    saver: Saver | None = None


class Watch:
    """Of one run. Other threads may read its `view`, and use its `store`."""

    def __init__(self, node: DHTNode, run_id: str, store: Store, options: Options) -> None:
        self.node, self.run_id, self.store, self.saver, self._options = node, run_id, store, options.saver, options
        self._view: RunView | None = None
        self._now = asyncio.get_running_loop().time
        self.history = RunHistory(run_id, node.wall_clock, store.memory, store.events, _swarm_of(node))
        self.watcher = Watcher(node, run_id, self.history, lambda: bool(self.saver and self.saver.awaits_the_end))
        complain = functools.partial(self.history.note, "warning")
        self._loggers = [Backlog[Scalars](type(each).__name__, each.log, complain) for each in options.loggers]
        self._sinks = [Backlog[RunView](type(each).__name__, each.show, complain, 1) for each in options.sinks]
        hook = options.webhook
        self._webhook = Backlog[tuple[str, Verdict]]("The webhook", hook.tell, complain) if hook else None
        self._remembered_at, self._last_event = self._now(), 0
        if store.complaint:
            complain(store.complaint)

    @property
    def view(self) -> RunView | None:
        if self._view and (age := self.node.wall_clock() - self._view.time) > _STALE_SECONDS:
            text = f"This monitor has not read the run for {duration(age)}. Check its terminal and its disk."
            return msgspec.structs.replace(self._view, verdict=Verdict("alarm", "stale", text))
        return self._view

    async def run(self) -> None:
        """Until it is cancelled."""
        async with contextlib.AsyncExitStack() as resources:
            resources.push_async_callback(self._store_for_a_restart)
            for part in filter(None, [self.watcher, self.saver, self._webhook, *self._loggers, *self._sinks]):
                resources.push_async_callback(part.aclose)
            while True:
                started = self._now()
                await self.watcher.poll(max(self._options.period, DEFAULT_PERIOD))
                await self._pass_on()
                await asyncio.sleep(started + self._options.period - self._now())

    async def _pass_on(self) -> None:
        """What may block runs off the loop, which may be that of a swarm's bootstrap node."""
        history, before = self.history, self.history.verdict
        run = history.view()
        if self.saver:
            self.saver.follow(self.node, self.run_id, run, history)
        if self._webhook and history.verdict and history.verdict is not before:
            self._webhook.add((run.run_id, history.verdict))
        if scalars := Scalars.of(run):
            for backlog in self._loggers:
                backlog.add(scalars)
        last_event = run.events[-1].serial if run.events else 0
        is_due = last_event != self._last_event or self._now() >= self._remembered_at + _MEMORY_SECONDS
        await self._store(run, history.memory() if is_due else None)
        self._view, self._last_event = run, last_event
        for sink in self._sinks:
            sink.add(run)

    async def _store(self, run: RunView, memory: Memory | None) -> None:
        try:
            await in_worker(self.store.add, run, self.history.fresh, memory)
            self._remembered_at = self._now() if memory else self._remembered_at
        except sqlite3.Error as error:
            self.history.note("warning", f"The history could not be written, and is kept for another try: {error}")

    async def _store_for_a_restart(self) -> None:
        if self.view:
            await uninterrupted(asyncio.ensure_future(self._store(self.history.view(), self.history.memory())))


class Monitor:
    """It watches one run, or without a `run_id` those that it finds. Other threads may read its `runs`."""

    def __init__(self, run_id: str | None, options: Options) -> None:
        self.runs: dict[str, Watch] = {}
        self.is_ready = False  # It has looked for runs once.
        self._run_id, self._options = run_id, options
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._left_out: set[str] = set()

    async def watch(self, node: DHTNode) -> None:
        """Until it is cancelled."""
        if self._run_id is not None:
            await self._watch(await self._open(node, self._run_id))
        async with contextlib.aclosing(Tasks()) as tasks:
            earlier = await self._earlier_runs(node)
            while True:
                listed = await listed_runs(node)
                for name in [*listed, *earlier]:
                    if name not in self.runs and await self._has_room_for(name, listed):
                        self._tasks[name] = tasks.spawn(self._watch(await self._open(node, name)))
                self.is_ready, earlier = True, []
                await asyncio.sleep(self._options.period)

    async def _open(self, node: DHTNode, run_id: str) -> Watch:
        watch = Watch(node, run_id, await in_worker(Store, run_id, self._options.history), self._options)
        self.runs = self.runs | {run_id: watch}
        return watch

    async def _watch(self, watch: Watch) -> None:
        with watch.store:
            await watch.run()

    async def _has_room_for(self, name: str, listed: list[str]) -> bool:
        """A live run takes the place of the oldest that is over."""
        if len(self.runs) < MOST_RUNS or name not in listed:
            return len(self.runs) < MOST_RUNS
        over = (key for key, each in self.runs.items() if key not in listed and each.view and not each.view.peers)
        if (old := next(over, None)) is None:
            if name not in self._left_out:
                logger.warning(
                    "Run '%s' is not watched, as %d are; give it a monitor of its own", printable(name), MOST_RUNS
                )
            self._left_out = {name, *self._left_out.intersection(listed)}
            return False
        self.runs = {key: each for key, each in self.runs.items() if key != old}
        (task := self._tasks.pop(old)).cancel()
        await asyncio.wait([task])
        return True

    async def _earlier_runs(self, node: DHTNode) -> list[str]:
        """Those that earlier monitors have watched in this swarm, which may no longer list them."""
        runs = await in_worker(runs_in, self._options.history) if self._options.history else {}
        return [
            name
            for name, swarm in runs.items()
            if swarm == _swarm_of(node) or (await read_milestones(node, name)).latest([]).is_end
        ]


def _swarm_of(node: DHTNode) -> str:
    """A swarm has no name, so the way into it stands for one."""
    return min(map(str, node.initial_peers), default=str(node.host.peer_id))


async def look_at(node: DHTNode, run_id: str) -> tuple[RunView, list[str]]:
    """Return one view, and the swarm's other runs. Raise `UnknownRunError` if there is no trace of such a run."""
    history = RunHistory(run_id, node.wall_clock)
    try:
        overview, _ = await look_up(node, run_id)
    except UnknownRunError as error:
        if not (await read_listings(node, roster_key(run_id)) or run_id in await listed_runs(node)):
            raise
        verdict = Verdict("alarm", "unreachable", f"No peer answers: {printable(str(error).strip(), 600)}")
        return msgspec.structs.replace(history.view(), verdict=verdict), []
    async with contextlib.aclosing(Watcher(node, run_id, history, lambda: False)) as watcher:
        await watcher.poll_all(overview)
    return history.view(), history.other_runs
