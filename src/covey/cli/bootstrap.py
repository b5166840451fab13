"""What the commands that join a swarm share: their options, their node, and stopping on a signal."""

import asyncio
import contextlib
import dataclasses
import logging
import signal
import sys
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from covey.cli.access import FOLDER_HELP, PRIVATE_HELP, PUBLIC_HELP, Access, choose_access
from covey.cli.private_node import DEFAULT_FOLDER
from covey.dht import DHTNode
from covey.net.auth.invitation import is_invitation
from covey.utils.concurrency.loops import new_loop
from covey.utils.signals import STOPPING

logger = logging.getLogger(__name__)

_ADDRESSES = "Separate several by spaces or commas."
_ADDRESS_OPTIONS = ("--initial_peers", "--host_maddrs", "--announce_maddrs")

SwarmOption = Annotated[
    list[str] | None, typer.Option("--initial_peers", metavar="ADDRESS", help=f"A swarm to join. {_ADDRESSES}")
]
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
PublicOption = Annotated[bool, typer.Option("--public", help=PUBLIC_HELP)]
PrivateOption = Annotated[bool, typer.Option("--private", help=PRIVATE_HELP)]
FolderOption = Annotated[Path | None, typer.Option(help=FOLDER_HELP, show_default=DEFAULT_FOLDER)]
WaitOption = Annotated[
    float,
    typer.Option(
        "--wait_for_swarm", min=0, metavar="SECONDS", help="How long to keep trying while no initial peer is up."
    ),
]
FurtherAddresses = Annotated[list[str] | None, typer.Argument(hidden=True, metavar="FURTHER_ADDRESS")]


@dataclasses.dataclass(frozen=True)
class Bootstrap:
    """A node as the command line describes it."""

    initial_peers: list[str]
    access: Access

    async def create(self) -> DHTNode:
        return await DHTNode.create(self.initial_peers, **self.access.options)

    def invite(self, node: DHTNode) -> None:
        if not (ways := self.access.ways_in(node.host.get_visible_maddrs())):
            return
        if self.access.secret:
            print("To join this swarm, pass this line as initial_peers. Whoever has it can join:")
        else:
            proof = ", with the swarm's secret or a token" if node.host.gate else ""
            print(f"To join this swarm, pass any of these as initial_peers{proof}:")
        print(*(f"  {way}" for way in ways), sep="\n", flush=True)


@contextlib.contextmanager
def prepare(
    addresses: tuple[list[str] | None, ...],
    further: list[str] | None,
    *,
    public: bool,
    private: bool,
    folder: Path | None,
    **options: Any,
) -> Iterator[Bootstrap]:
    """`addresses` are the values of the three address options, and `options` are more of `DHTNode.create`'s."""
    given = _addresses_by_option(sys.argv[1:], further) if further else addresses
    peers, options["host_maddrs"], options["announce_maddrs"] = map(split_addresses, given)
    with choose_access(peers, options, public=public, private=private, folder=folder) as access:
        yield Bootstrap(peers, access)


def run_node(
    create: Callable[[], Awaitable[DHTNode]], invite: Callable[[DHTNode], None], refresh_period: float
) -> None:
    async def serve() -> None:
        async with await create() as node:
            invite(node)
            while True:
                await asyncio.sleep(refresh_period)
                keys = node.protocol.storage.keys(asyncio.get_running_loop().time())
                logger.info("%d other nodes known, %d keys stored", len(node.protocol.table), len(keys))

    run_until_signalled(serve())


def run_until_signalled(work: Coroutine[Any, Any, None]) -> None:
    """A signal to stop cancels it."""
    with asyncio.Runner(loop_factory=new_loop) as runner:
        serving = runner.get_loop().create_task(work)

        def stop(*_: object) -> None:
            _on_signals(signal.SIG_IGN)  # A second signal must not cut the farewells short.
            serving.get_loop().call_soon_threadsafe(serving.cancel)

        _on_signals(stop)
        with contextlib.suppress(asyncio.CancelledError):
            runner.get_loop().run_until_complete(serving)


def _on_signals(handler: Callable[..., None] | signal.Handlers) -> None:
    for number in STOPPING:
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
