"""`covey status`: what a monitor would say of a run now."""

import asyncio
import json
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import typer

from covey.cli.bootstrap import IdentityOption, ProxyOption, SecretOption, TokenOption
from covey.cli.runs import PeersOption, RunOption, visit_swarm
from covey.dht import DHTNode

if TYPE_CHECKING:
    from covey.monitor.view import RunView

_STATUSES = {"ok": 0, "warning": 3, "alarm": 4}  # 1 and 2 are those of errors.


def status(
    initial_peers: PeersOption = None,
    run_id: RunOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON in place of a table.")] = False,
    identity_path: IdentityOption = None,
    secret_path: SecretOption = None,
    token_path: TokenOption = None,
    proxy: ProxyOption = None,
) -> None:
    """Say whether a run is healthy, and list its peers. Without --run_id, do so for each live run.

    It ends with status 0 if all is well, 3 for a warning, 4 for an alarm, and 1 if it finds no such run.
    """
    from covey.monitor.watching import look_at
    from covey.run.background.discovery import live_runs

    async def survey(node: DHTNode) -> list[tuple["RunView", list[str]]]:
        node.host.check_is_member("ask a run's peers how they are")
        return await asyncio.gather(*(look_at(node, name) for name in ([run_id] if run_id else await live_runs(node))))

    found = visit_swarm(survey, initial_peers, identity_path, secret_path, token_path, proxy)
    if as_json:
        summaries = [_summary(*each) for each in found]
        print(json.dumps(summaries[0] if len(summaries) == 1 else summaries, indent=2))
    else:
        print(*(_table(run) for run, _ in found), sep="\n\n")
    raise typer.Exit(max(_STATUSES[run.verdict.level] for run, _ in found))


def _summary(run: "RunView", other_runs: list[str]) -> dict[str, Any]:
    whole = msgspec.to_builtins(run)
    summary = {key: value for key, value in whole.items() if key not in ("events", "rounds", "fresh_metrics", "stages")}
    for peer in summary["peers"]:
        peer |= {"peer_id": peer.pop("id"), "client_mode": peer["reachability"] == "client"}
    stages = {"stages": [stage._asdict() for stage in run.stages]} if run.stages else {}
    return summary | {"finished": run.state == "finished", "other_runs": other_runs} | stages


def _table(run: "RunView") -> str:
    from covey.monitor.terminal import remarks, summary

    width = max((len(peer.name) for peer in run.peers), default=0)
    rows = [
        f"{peer.id:53} {peer.name:{width}} {peer.activity:12} {peer.epoch:7} {peer.samples:9,} "
        f"{peer.samples_per_second:11,.1f} {peer.shares.computing:9.0%}"
        + (f"  stage {peer.stage}" if peer.stage is not None else "")
        + "  client" * (peer.reachability == "client")
        + (f"  {peer.left_out_because}" if peer.left_out_because else "")
        for peer in run.peers
    ]
    header = f"{'peer':{54 + width}} {'activity':12} {'epoch':>7} {'samples':>9} {'samples/s':>11} computing"
    return "\n".join([run.verdict.text, summary(run), *[header] * bool(rows), *rows, *remarks(run)])
