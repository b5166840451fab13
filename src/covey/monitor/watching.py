"""The monitor's loop: read the peers, and show the run."""

import asyncio
import contextlib
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

from covey.dht import DHTNode
from covey.monitor.chronicle import Chronicle
from covey.monitor.view import RunView
from covey.monitor.watcher import Watcher
from covey.utils.concurrency.runtime import in_worker
from covey.utils.text import describe

if TYPE_CHECKING:
    from covey.monitor.keeper import Keeper

DEFAULT_PERIOD = 2.0


class Outlet(Protocol):
    def show(self, run: RunView, /) -> None: ...


async def watch(
    node: DHTNode,
    run_id: str,
    outlets: Sequence[Outlet],
    period: float = DEFAULT_PERIOD,
    keeper: "Keeper | None" = None,
) -> None:
    """Until it is cancelled. Outlets may block, so they run off the loop, which may be a swarm's bootstrap node."""
    now = asyncio.get_running_loop().time
    chronicle = Chronicle(run_id, now, time.time() - now())
    watcher = Watcher(node, run_id, chronicle, lambda: bool(keeper and keeper.awaits_the_end))
    async with contextlib.AsyncExitStack() as resources:
        resources.push_async_callback(watcher.aclose)
        if keeper:
            resources.push_async_callback(keeper.aclose)
        while True:
            started = now()
            await watcher.poll(max(period, DEFAULT_PERIOD))
            run = chronicle.view()
            if keeper:
                keeper.follow(node, run_id, run, chronicle)
            for outlet in outlets:
                try:
                    await in_worker(outlet.show, run)
                except Exception as error:  # A full disk or a closed pipe must not take a bootstrap node down.
                    chronicle.note("warning", f"{type(outlet).__name__} failed: {describe(error)}")
            await asyncio.sleep(started + period - now())
