"""`covey dht`: a small node through which others join."""

import asyncio
import contextlib
import logging
import shlex
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from covey.dht import DHTNode

logger = logging.getLogger(__name__)

_ADDRESSES = "Separate several by spaces or commas."
_ADDRESS_OPTIONS = ("--initial_peers", "--host_maddrs", "--announce_maddrs")

HostOption = Annotated[
    list[str] | None,
    typer.Option("--host_maddrs", metavar="ADDRESS", help="Where to listen.", show_default="0.0.0.0, any port"),
]
AnnounceOption = Annotated[
    list[str] | None,
    typer.Option("--announce_maddrs", metavar="ADDRESS", help="What others should dial, if that differs."),
]


def dht(
    initial_peers: Annotated[
        list[str] | None, typer.Option("--initial_peers", metavar="ADDRESS", help=f"A swarm to join. {_ADDRESSES}")
    ] = None,
    host_maddrs: HostOption = None,
    announce_maddrs: AnnounceOption = None,
    identity_path: Annotated[
        Path | None, typer.Option("--identity_path", help="A file that keeps the peer ID; created if missing.")
    ] = None,
    refresh_period: Annotated[
        float, typer.Option("--refresh_period", min=0.01, help="Seconds between status lines.")
    ] = 30.0,
    further: Annotated[list[str] | None, typer.Argument(hidden=True, metavar="FURTHER_ADDRESS")] = None,
) -> None:
    """Run a bootstrap node, and print the address to join."""
    if further:
        initial_peers, host_maddrs, announce_maddrs = _addresses_by_option(sys.argv[1:], further)

    async def serve() -> None:
        async with await DHTNode.create(
            split_addresses(initial_peers),
            host_maddrs=split_addresses(host_maddrs) or ["/ip4/0.0.0.0/tcp/0"],
            announce_maddrs=split_addresses(announce_maddrs),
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

        def stop(*_: object) -> None:
            _on_signals(signal.SIG_IGN)  # A second signal must not cut the farewells short.
            serving.get_loop().call_soon_threadsafe(serving.cancel)

        _on_signals(stop)
        with contextlib.suppress(asyncio.CancelledError):
            runner.get_loop().run_until_complete(serving)


def _on_signals(handler: Callable[..., None] | signal.Handlers) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, handler)


def _addresses_by_option(words: list[str], further: list[str]) -> list[list[str]]:
    """Read `--initial_peers A B`. typer reports B as a bare argument, and not which option it followed."""
    found: dict[str, list[str]] = {option: [] for option in _ADDRESS_OPTIONS}
    option = ""
    for word in words:
        if word.startswith("--"):
            option, _, word = word.partition("=")
        if word and option in found:
            found[option].append(word)
    for word in further:
        if not any(word in addresses for addresses in found.values()):
            raise typer.BadParameter(f"'{word}' does not follow {' or '.join(_ADDRESS_OPTIONS)}")
    return list(found.values())


def split_addresses(values: list[str] | None) -> list[str]:
    return [address for value in values or () for address in value.replace(",", " ").split() or [value]]
