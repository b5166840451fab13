"""`covey dht`: a small node through which others join."""

import asyncio
import contextlib
import logging
import shlex
import signal
import sys
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from covey.cli.private_node import DEFAULT_FOLDER, PrivateNode
from covey.dht import DHTNode
from covey.net.invitation import is_invitation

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
SecretOption = Annotated[
    Path | None, typer.Option("--secret_path", help="A file with the swarm's secret, or with its invitation.")
]
TokenOption = Annotated[Path | None, typer.Option("--token_path", help="A file with a token for --identity_path.")]
IdentityOption = Annotated[
    Path | None, typer.Option("--identity_path", help="A file that keeps the peer ID; created if missing.")
]
ProxyOption = Annotated[
    str | None, typer.Option(metavar="URL", help="For outbound connections: socks5://HOST:PORT or http://HOST:PORT.")
]


def dht(
    initial_peers: Annotated[
        list[str] | None, typer.Option("--initial_peers", metavar="ADDRESS", help=f"A swarm to join. {_ADDRESSES}")
    ] = None,
    host_maddrs: HostOption = None,
    announce_maddrs: AnnounceOption = None,
    identity_path: IdentityOption = None,
    refresh_period: Annotated[
        float, typer.Option("--refresh_period", min=0.01, help="Seconds between status lines.")
    ] = 30.0,
    private: Annotated[
        bool, typer.Option("--private", help="Admit only those who have the invitation that this prints.")
    ] = False,
    folder: Annotated[
        Path | None,
        typer.Option(help="Keeps a private node's invitation, identity and peers.", show_default=DEFAULT_FOLDER),
    ] = None,
    secret_path: SecretOption = None,
    token_path: TokenOption = None,
    proxy: ProxyOption = None,
    wait_for_swarm: Annotated[
        float, typer.Option("--wait_for_swarm", min=0, metavar="SECONDS", help="For initial peers that are not up yet.")
    ] = 0.0,
    further: Annotated[list[str] | None, typer.Argument(hidden=True, metavar="FURTHER_ADDRESS")] = None,
) -> None:
    """Run a bootstrap node, and print the address to join."""
    if further:
        initial_peers, host_maddrs, announce_maddrs = _addresses_by_option(sys.argv[1:], further)

    if folder and not private:
        raise typer.BadParameter("--folder goes with --private")
    if token_path and private:
        raise typer.BadParameter("--private admits by a secret, so it excludes --token_path")
    peers = split_addresses(initial_peers)
    options: dict[str, Any] = {
        "host_maddrs": split_addresses(host_maddrs) or ["/ip4/0.0.0.0/tcp/0"],
        "announce_maddrs": split_addresses(announce_maddrs),
        "identity_path": identity_path,
        "secret_path": secret_path,
        "token_path": token_path,
        "proxy": proxy,
        "wait_for_swarm": wait_for_swarm,
    }
    home = PrivateNode(folder or Path(DEFAULT_FOLDER)) if private else None
    if home:
        options = home.complete(options, peers, has_port=bool(host_maddrs))

    def invite(node: DHTNode) -> None:
        if home:
            print("To join this swarm, pass this line as initial_peers. Whoever has it can join:")
            print(f"  {home.keep_invitation(node.host)}", flush=True)
        else:
            print("To join this swarm, pass any of these as initial_peers:")
            addresses = node.host.get_visible_maddrs()
            print(*(f"  {shlex.quote(str(address))}" for address in addresses), sep="\n", flush=True)

    run_node(lambda: DHTNode.create(peers, **options), invite, refresh_period)


def run_node(
    create: Callable[[], Awaitable[DHTNode]], invite: Callable[[DHTNode], None], refresh_period: float
) -> None:
    """Until SIGINT or SIGTERM."""

    async def serve() -> None:
        async with await create() as node:
            invite(node)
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
            shown = "an invitation" if is_invitation(word) else f"'{word}'"
            raise typer.BadParameter(f"{shown} does not follow {' or '.join(_ADDRESS_OPTIONS)}")
    return list(found.values())


def split_addresses(values: list[str] | None) -> list[str]:
    return [address for value in values or () for address in value.replace(",", " ").split() or [value]]
