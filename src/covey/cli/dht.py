"""`covey dht`: a small node through which others join."""

import asyncio
import contextlib
import logging
import shlex
import signal
from pathlib import Path
from typing import Annotated

import typer

from covey.dht import DHTNode

logger = logging.getLogger(__name__)

_ADDRESSES = "Repeat the option, or separate addresses by commas."


def dht(
    initial_peers: Annotated[
        list[str] | None, typer.Option("--initial_peers", metavar="ADDRESS", help=f"A swarm to join. {_ADDRESSES}")
    ] = None,
    host_maddrs: Annotated[
        list[str] | None,
        typer.Option("--host_maddrs", metavar="ADDRESS", help="Where to listen.", show_default="0.0.0.0, any port"),
    ] = None,
    announce_maddrs: Annotated[
        list[str] | None,
        typer.Option("--announce_maddrs", metavar="ADDRESS", help="What others should dial, if that differs."),
    ] = None,
    identity_path: Annotated[
        Path | None, typer.Option("--identity_path", help="A file that keeps the peer ID; created if missing.")
    ] = None,
    refresh_period: Annotated[
        float, typer.Option("--refresh_period", min=0.01, help="Seconds between status lines.")
    ] = 30.0,
) -> None:
    """Run a bootstrap node, and print the address to join."""

    async def serve() -> None:
        async with await DHTNode.create(
            _split(initial_peers),
            host_maddrs=_split(host_maddrs) or ["/ip4/0.0.0.0/tcp/0"],
            announce_maddrs=_split(announce_maddrs),
            identity_path=identity_path,
        ) as node:
            print("To join this swarm, pass any of these as initial_peers:")
            print(
                *(f"  {shlex.quote(str(address))}" for address in node.host.get_visible_maddrs()), sep="\n", flush=True
            )
            while True:
                await asyncio.sleep(refresh_period)
                keys = node.protocol.storage.keys(asyncio.get_running_loop().time())
                logger.info("%d other nodes known, %d keys stored", len(node.protocol.table), len(keys))

    with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
        serving = runner.get_loop().create_task(serve())
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: runner.get_loop().call_soon_threadsafe(serving.cancel))
        with contextlib.suppress(asyncio.CancelledError):
            runner.get_loop().run_until_complete(serving)


def _split(values: list[str] | None) -> list[str]:
    return [address for value in values or () for address in value.replace(",", " ").split() or [value]]
