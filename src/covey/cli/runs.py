"""`covey change`, `stop` and `export`: a run as seen from outside."""

import ast
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import msgspec
import typer

from covey.cli.bootstrap import IdentityOption, ProxyOption, SecretOption, TokenOption, split_addresses
from covey.dht import DHT, DHTNode
from covey.errors import UnknownRunError
from covey.net.frames import encode
from covey.utils.concurrency import loops
from covey.utils.text import printable

if TYPE_CHECKING:
    from covey.run.changes import Setting

T = TypeVar("T")

PeersOption = Annotated[
    list[str] | None,
    typer.Option("--initial_peers", metavar="ADDRESS", help="Addresses in the swarm, or an invitation."),
]
RunOption = Annotated[
    str | None, typer.Option("--run_id", help="The run's name, if the swarm has several or it has ended.")
]


def change(
    settings: Annotated[
        list[str], typer.Argument(metavar="NAME=VALUE...", help="Such as lr=1e-4, lr.0=0.02 or betas=0.9,0.95.")
    ],
    initial_peers: PeersOption = None,
    run_id: RunOption = None,
    at_epoch: Annotated[int, typer.Option("--at_epoch", min=0, max=1 << 62, help="Not before this epoch.")] = 0,
    identity_path: IdentityOption = None,
    secret_path: SecretOption = None,
    token_path: TokenOption = None,
    proxy: ProxyOption = None,
) -> None:
    """Change a run's hyperparameters, target_batch_size or max_epochs, for all its peers at one epoch."""
    from covey.run.background.changing import change_run
    from covey.run.changes import Change

    wanted = Change(tuple(map(_parse_setting, settings)), epoch=at_epoch)

    def ask(node: DHTNode, run_id: str) -> Awaitable[None]:
        return change_run(node, run_id, wanted, lambda line: print(line, flush=True))

    _visit(ask, initial_peers, run_id, identity_path, secret_path, token_path, proxy)


def _parse_setting(text: str) -> "Setting":
    """A number after the name is that of a parameter group. The value is written as in Python."""
    from covey.run.changes import Setting

    target, _, literal = text.partition("=")
    name, _, group = target.strip().partition(".")
    try:
        setting = msgspec.convert([name, ast.literal_eval(literal.strip()), int(group) if group else None], Setting)
        encode(setting)  # Refuses a whole number beyond 64 bits.
    except (ValueError, TypeError, SyntaxError, OverflowError):
        raise typer.BadParameter(f"{printable(text, 100)!r} is not like lr=1e-4, lr.0=0.02 or betas=0.9,0.95") from None
    return setting


def stop(
    initial_peers: PeersOption = None,
    run_id: RunOption = None,
    output: Annotated[
        Path, typer.Option(help="A folder, or a new file named *.safetensors. No file is ever replaced.")
    ] = Path(),
    identity_path: IdentityOption = None,
    secret_path: SecretOption = None,
    token_path: TokenOption = None,
    proxy: ProxyOption = None,
) -> None:
    """End a run for all its peers, and save its final state as a checkpoint."""
    from covey.monitor.stopping import Stopper

    def end(node: DHTNode, run_id: str) -> Awaitable[None]:
        return Stopper(node, run_id, output.expanduser().absolute(), lambda line: print(line, flush=True)).stop()

    _visit(end, initial_peers, run_id, identity_path, secret_path, token_path, proxy)


def export(
    output: Annotated[Path, typer.Argument(help="A folder for Transformers or PEFT, or a file named *.safetensors.")],
    checkpoint: Annotated[
        Path | None, typer.Option(help="A checkpoint, or a folder with those of one run, in place of a live run.")
    ] = None,
    initial_peers: PeersOption = None,
    run_id: RunOption = None,
    frozen: Annotated[bool, typer.Option("--frozen", help="Add the weights that are not trained.")] = False,
    ema: Annotated[bool, typer.Option("--ema", help="Write the weights' moving average.")] = False,
    follow: Annotated[bool, typer.Option("--follow", help="Keep the output current until the run ends.")] = False,
    identity_path: IdentityOption = None,
    secret_path: SecretOption = None,
    token_path: TokenOption = None,
    proxy: ProxyOption = None,
) -> None:
    """Write a run's shared weights as safetensors."""
    if bool(checkpoint) == bool(initial_peers or run_id):
        raise typer.BadParameter("pass either --checkpoint or --initial_peers")

    from covey.checkpoint.export import Export, refuse_existing

    output, access = output.expanduser(), (identity_path, secret_path, token_path, proxy)
    if checkpoint and not follow:
        found = Export.of_checkpoint(checkpoint.expanduser(), frozen=frozen, ema=ema)
    else:
        from covey.follow.files import fetch_export, keep_current

        refuse_existing([output] if output.suffix == ".safetensors" and not follow else [])  # Before a long download.
        addresses, options = _swarm_of(initial_peers, *access)
        with DHT(addresses, start=True, client_mode=True, **options) as dht:
            run = run_id or dht.run_coroutine(lambda _, node: _the_one_run(node))
            if follow:
                keep_current(dht, run, output, lambda line: print(line, flush=True), frozen=frozen, ema=ema)
                return
            if dht.node.host.only_follows:
                found = fetch_export(dht, run, frozen=frozen, ema=ema)
            else:
                found = dht.run_coroutine(lambda _, node: Export.of_run(node, run, frozen=frozen, ema=ema))
    print(f"Wrote {len(found.weights)} tensors of epoch {found.epoch}: {', '.join(map(str, found.write(output)))}")


def visit_swarm(work: Callable[[DHTNode], Awaitable[T]], initial_peers: list[str] | None, *access: Any) -> T:
    addresses, options = _swarm_of(initial_peers, *access)

    async def visit() -> T:
        async with await DHTNode.create(addresses, client_mode=True, **options) as node:
            return await work(node)

    return loops.run(visit())


def _visit(
    work: Callable[[DHTNode, str], Awaitable[T]], initial_peers: list[str] | None, run_id: str | None, *access: Any
) -> T:
    async def visit(node: DHTNode) -> T:
        return await work(node, run_id or await _the_one_run(node))

    return visit_swarm(visit, initial_peers, *access)


async def _the_one_run(node: DHTNode) -> str:
    from covey.run.background.discovery import live_runs, mention

    first, *others = await live_runs(node)
    if others:
        raise UnknownRunError(f"pass --run_id, since this swarm has more than '{printable(first)}'. {mention(others)}")
    return first


def _swarm_of(initial_peers: list[str] | None, *access: Any) -> tuple[list[str], dict[str, Any]]:
    if not initial_peers:
        raise typer.BadParameter("pass --initial_peers")
    options = dict(zip(["identity_path", "secret_path", "token_path", "proxy"], access, strict=True))
    return split_addresses(initial_peers), options
