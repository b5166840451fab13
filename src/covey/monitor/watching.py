"""The monitor's loop: read the peers, and show the run."""

import asyncio
import contextlib
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

from covey.dht import DHTNode
from covey.monitor.history import RunHistory
from covey.monitor.view import RunView
from covey.monitor.watcher import Watcher
from covey.utils.concurrency.runtime import in_worker
from covey.utils.text import describe

if TYPE_CHECKING:
    from covey.monitor.checkpoint_saver import CheckpointSaver

DEFAULT_PERIOD = 2.0


class Sink(Protocol):
    def show(self, run: RunView, /) -> None: ...


async def watch(
    node: DHTNode,
    run_id: str,
    sinks: Sequence[Sink],
    period: float = DEFAULT_PERIOD,
    saver: "CheckpointSaver | None" = None,
) -> None:
    """Until it is cancelled. Sinks may block, so they run off the loop, which may be a swarm's bootstrap node."""
    now = asyncio.get_running_loop().time
    history = RunHistory(run_id, now, time.time() - now())
    watcher = Watcher(node, run_id, history, lambda: bool(saver and saver.awaits_the_end))
    async with contextlib.AsyncExitStack() as resources:
        resources.push_async_callback(watcher.aclose)
        if saver:
            resources.push_async_callback(saver.aclose)
        while True:
            started = now()
            await watcher.poll(max(period, DEFAULT_PERIOD))
            run = history.view()
            if saver:
                saver.follow(node, run_id, run, history)
            for sink in sinks:
                try:
                    await in_worker(sink.show, run)
                except Exception as error:  # A full disk or a closed pipe must not take a bootstrap node down.
                    history.note("warning", f"{type(sink).__name__} failed: {describe(error)}")
            await asyncio.sleep(started + period - now())
