"""The monitor's loops: one that finds a swarm's runs, and one for each run, which reads its peers and passes it on."""

import asyncio
import contextlib
import dataclasses
import functools
import sqlite3
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from covey.dht import DHTNode
from covey.monitor.exporters import Backlog, Logger, Scalars, Webhook
from covey.monitor.history import Memory, RunHistory
from covey.monitor.store import Store, runs_in
from covey.monitor.view import RunView, Verdict
from covey.monitor.watcher import Watcher
from covey.run.background.control import look_up, read_milestones
from covey.run.background.discovery import listed_runs
from covey.utils.concurrency.runtime import in_worker
from covey.utils.concurrency.tasks import Tasks, uninterrupted
from covey.utils.text import describe

if TYPE_CHECKING:
    from covey.monitor.checkpoint_saver import CheckpointSaver

DEFAULT_PERIOD = 2.0
MOST_RUNS = 16

_MEMORY_SECONDS = 30.0


class Sink(Protocol):
    def show(self, run: RunView, /) -> None: ...


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    period: float = DEFAULT_PERIOD
    history: Path | None = None  # A folder. Without one, nothing outlasts the monitor.
    sinks: Sequence[Sink] = ()
    webhook: Webhook | None = None
    # These are for one run.
    loggers: Sequence[Logger] = ()
    saver: "CheckpointSaver | None" = None


class Watch:
    """Of one run. Other threads may read its `view`, and use its `store`."""

    def __init__(self, node: DHTNode, run_id: str, store: Store, options: Options) -> None:
        self.node, self.run_id, self.store, self.saver, self._options = node, run_id, store, options.saver, options
        self.view: RunView | None = None
        self._now = asyncio.get_running_loop().time
        self.history = RunHistory(run_id, self._now, time.time() - self._now(), store.memory, store.events)
        self.watcher = Watcher(node, run_id, self.history, lambda: bool(self.saver and self.saver.awaits_the_end))
        complain = functools.partial(self.history.note, "warning")
        self._loggers = [Backlog[Scalars](type(each).__name__, each.log, complain) for each in options.loggers]
        hook = options.webhook
        self._webhook = Backlog[tuple[str, Verdict]]("The webhook", hook.tell, complain) if hook else None
        self._remembered_at, self._last_event = self._now(), 0
        if store.complaint:
            complain(store.complaint)

    async def run(self) -> None:
        """Until it is cancelled."""
        async with contextlib.AsyncExitStack() as resources:
            resources.push_async_callback(self._store_for_a_restart)
            for part in filter(None, [self.watcher, self.saver, self._webhook, *self._loggers]):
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
            for logger in self._loggers:
                logger.add(scalars)
        last_event = run.events[-1].serial if run.events else 0
        is_due = last_event != self._last_event or self._now() >= self._remembered_at + _MEMORY_SECONDS
        await self._store(run, history.memory() if is_due else None)
        self.view, self._last_event = run, last_event
        for sink in self._options.sinks:
            try:
                await in_worker(sink.show, run)
            except Exception as error:  # Such as a closed pipe.
                history.note("warning", f"{type(sink).__name__} failed: {describe(error)}")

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

    async def watch(self, node: DHTNode) -> None:
        """Until it is cancelled."""
        async with contextlib.AsyncExitStack() as resources:
            resources.push_async_callback((tasks := Tasks()).aclose)
            if self._run_id is not None:
                await self._watch(node, self._run_id)
            names = await self._finished_runs(node)
            while True:
                for name in [name for name in [*await listed_runs(node), *names] if name not in self.runs]:
                    if len(tasks) < MOST_RUNS:
                        tasks.spawn(self._watch(node, name, await self._open(node, name)))
                self.is_ready = True
                await asyncio.sleep(self._options.period)

    async def _open(self, node: DHTNode, run_id: str) -> Watch:
        watch = Watch(node, run_id, await in_worker(Store, run_id, self._options.history), self._options)
        self.runs = self.runs | {run_id: watch}
        return watch

    async def _watch(self, node: DHTNode, run_id: str, watch: Watch | None = None) -> None:
        watch = watch or await self._open(node, run_id)
        with watch.store:
            await watch.run()

    async def _finished_runs(self, node: DHTNode) -> list[str]:
        """Those of earlier monitors that ended in this swarm. They are no longer on its list."""
        names = await in_worker(runs_in, self._options.history) if self._options.history else []
        return [name for name in names if (await read_milestones(node, name)).latest([]).is_end]


async def look_at(node: DHTNode, run_id: str) -> tuple[RunView, list[str]]:
    """Return one view, and the swarm's other runs. Raise `UnknownRunError` if there is no such run."""
    overview, _ = await look_up(node, run_id)
    now = asyncio.get_running_loop().time
    history = RunHistory(run_id, now, time.time() - now())
    async with contextlib.aclosing(Watcher(node, run_id, history, lambda: False)) as watcher:
        await watcher.poll_all(overview)
    return history.view(), history.other_runs
