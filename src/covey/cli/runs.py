"""`covey status`, `change`, `stop` and `export`: a run as seen from outside."""

import ast
import json
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import msgspec
import typer

from covey.cli.bootstrap import IdentityOption, ProxyOption, SecretOption, TokenOption, split_addresses
from covey.dht import DHT, DHTNode
from covey.net.frames import encode
from covey.utils.concurrency import loops
from covey.utils.text import printable

if TYPE_CHECKING:
    from covey.run.background.control import Milestone, Overview
    from covey.run.changes import Setting

T = TypeVar("T")

PeersOption = Annotated[
    list[str] | None,
    typer.Option("--initial_peers", metavar="ADDRESS", help="Addresses in the swarm, or an invitation."),
]
RunOption = Annotated[str | None, typer.Option("--run_id", help="The run's name, as given to the Optimizer.")]


def status(
    initial_peers: PeersOption = None,
    run_id: RunOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON in place of a table.")] = False,
    identity_path: IdentityOption = None,
    secret_path: SecretOption = None,
    token_path: TokenOption = None,
    proxy: ProxyOption = None,
) -> None:
    """Print a run's epoch and peers, and their speed while they compute."""
    from covey.run.background.control import look_up
    from covey.run.background.discovery import other_runs, remark_on

    async def survey(node: DHTNode, run_id: str) -> dict[str, Any]:
        summary, others = _summary(*await look_up(node, run_id)), await other_runs(node, run_id)
        remark = "" if summary["finished"] else remark_on(run_id, len(summary["peers"]), others)
        return {"run_id": run_id, **summary, "other_runs": others, "remark": remark}

    summary = _visit(survey, initial_peers, run_id, identity_path, secret_path, token_path, proxy)
    print(json.dumps(summary, indent=2) if as_json else _table(summary))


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
        raise typer.BadParameter("pass either --checkpoint, or --initial_peers and --run_id")

    from covey.checkpoint.export import Export, refuse_existing

    output, access = output.expanduser(), (identity_path, secret_path, token_path, proxy)
    if follow:
        from covey.follow.files import keep_current

        addresses, run_id, options = _swarm_of(initial_peers, run_id, *access)
        with DHT(addresses, start=True, client_mode=True, **options) as dht:
            keep_current(dht, run_id, output, lambda line: print(line, flush=True), frozen=frozen, ema=ema)
        return
    if checkpoint:
        found = Export.of_checkpoint(checkpoint.expanduser(), frozen=frozen, ema=ema)
    else:
        refuse_existing([output] if output.suffix == ".safetensors" else [])  # Before a long download.
        found = _visit(
            lambda node, run: Export.of_run(node, run, frozen=frozen, ema=ema), initial_peers, run_id, *access
        )
    print(f"Wrote {len(found.weights)} tensors of epoch {found.epoch}: {', '.join(map(str, found.write(output)))}")


def _visit(
    work: Callable[[DHTNode, str], Awaitable[T]], initial_peers: list[str] | None, run_id: str | None, *access: Any
) -> T:
    addresses, run, options = _swarm_of(initial_peers, run_id, *access)

    async def visit() -> T:
        async with await DHTNode.create(addresses, client_mode=True, **options) as node:
            return await work(node, run)

    return loops.run(visit())


def _swarm_of(
    initial_peers: list[str] | None, run_id: str | None, *access: Any
) -> tuple[list[str], str, dict[str, Any]]:
    if not (initial_peers and run_id):
        raise typer.BadParameter("pass --initial_peers and --run_id")
    options = dict(zip(["identity_path", "secret_path", "token_path", "proxy"], access, strict=True))
    return split_addresses(initial_peers), run_id, options


def _summary(overview: "Overview | None", milestone: "Milestone") -> dict[str, Any]:
    from covey.run.progress import stages_of

    peers: list[dict[str, Any]] = [
        {
            "peer_id": str(member.id),
            "activity": own.occupation,
            "left_out_because": own.fault.description or None,
            "client_mode": member.is_client,
            "generation": own.version.generation,
            "epoch": own.epoch,
            "samples": own.samples_accumulated,
            "samples_per_second": own.samples_per_second,
            **({"stage": own.place.stage} if own.place else {}),
        }
        for member, own in (overview.furthest_first() if overview else ())
    ]
    generation, epoch = max(
        [(milestone.generation, max(milestone.epoch, 0)), *((p["generation"], p["epoch"]) for p in peers[:1])]
    )
    working = [peer for peer in peers if peer["activity"] in ("training", "closing", "averaging")]
    stages = stages_of(own for _, own in (overview.peers if overview else ()))
    speed = min((stage.samples_per_second for stage in stages), default=sum(p["samples_per_second"] for p in working))
    return {
        "finished": milestone.is_end and milestone.generation == generation,
        "generation": generation,
        "epoch": epoch,
        "max_epochs": overview and overview.max_epochs,
        "samples_per_second": speed,
        "peers": peers,
        **({"stages": [stage._asdict() for stage in stages]} if stages else {}),
    }


def _table(summary: dict[str, Any]) -> str:
    from covey.run.progress import StageSummary, describe_stages

    facts = [
        f"epoch {summary['epoch']}" + (f" of {summary['max_epochs']}" if summary["max_epochs"] else ""),
        *[f"generation {summary['generation']}"] * bool(summary["generation"]),
        "finished" if summary["finished"] else f"{summary['samples_per_second']:,.1f} samples/s",
        f"{len(summary['peers'])} peers",
    ]
    rows = [
        f"{peer['peer_id']:53} {peer['activity']:12} {peer['epoch']:7} {peer['samples']:9,} "
        f"{peer['samples_per_second']:11,.1f}"
        + (f"  stage {peer['stage']}" if "stage" in peer else "")
        + "  client" * peer["client_mode"]
        + (f"  {peer['left_out_because']}" if peer["left_out_because"] else "")
        for peer in summary["peers"]
    ]
    header = [f"{'peer':53} {'activity':12} {'epoch':>7} {'samples':>9} {'samples/s':>11}"] * bool(rows)
    remarks = [describe_stages([StageSummary(**stage) for stage in summary.get("stages", ())]), summary["remark"]]
    return "\n".join([f"{summary['run_id']}: {', '.join(facts)}", *header, *rows, *filter(None, remarks)])
