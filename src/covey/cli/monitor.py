"""`covey monitor`: watch a run, and keep its checkpoints."""

import contextlib
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from covey.cli import bootstrap

if TYPE_CHECKING:
    from covey.monitor.checkpoint_saver import CheckpointSaver


def monitor(
    run_id: Annotated[
        str | None, typer.Option("--run_id", help="The run's name. Without it, all runs of the swarm are watched.")
    ] = None,
    initial_peers: bootstrap.SwarmOption = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="The web page's port; 0 takes a free one.")] = 8642,
    host: Annotated[
        str, typer.Option(help="The address on which the page listens. Whoever can reach it may look, but not act.")
    ] = "127.0.0.1",
    refresh_period: Annotated[
        float,
        typer.Option(
            "--refresh_period",
            min=0.05,
            max=10,
            help="Seconds between readings. In between, a peer remembers up to 64 rounds.",
        ),
    ] = 2.0,
    history: Annotated[
        Path | None,
        typer.Option(
            metavar="FOLDER", help="Keeps each run's history.", show_default="COVEY_HISTORY, or ~/.covey/history"
        ),
    ] = None,
    webhook: Annotated[
        str | None,
        typer.Option(
            metavar="URL", envvar="COVEY_WEBHOOK", help="Post each new verdict there as JSON, as to Slack or Discord."
        ),
    ] = None,
    tensorboard: Annotated[
        Path | None,
        typer.Option(
            metavar="FOLDER",
            help="Log the metrics, swarm/samples_per_second and swarm/peers by epoch. It needs the tensorboard extra.",
        ),
    ] = None,
    wandb_project: Annotated[
        str | None,
        typer.Option(
            "--wandb_project",
            help="Log the same to this project of Weights & Biases, which reads its usual environment variables. "
            "It needs the wandb extra.",
        ),
    ] = None,
    checkpoints: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="Save checkpoints that any peer can resume from, roll back to, or export."),
    ] = None,
    hub_repo: Annotated[
        str | None,
        typer.Option(
            "--hub_repo",
            metavar="USER/NAME",
            help="Upload the model to the Hugging Face Hub, with your login or HF_TOKEN. A new repository is private. "
            "It needs the hub extra.",
        ),
    ] = None,
    save_every: Annotated[
        int,
        typer.Option(
            "--save_every",
            min=1,
            metavar="EPOCHS",
            help="Save and upload after this many epochs, and at the run's end.",
        ),
    ] = 10,
    keep: Annotated[int, typer.Option(min=1, help="How many checkpoints to keep.")] = 3,
    host_maddrs: bootstrap.HostOption = None,
    announce_maddrs: bootstrap.AnnounceOption = None,
    public: bootstrap.PublicOption = False,
    private: bootstrap.PrivateOption = False,
    folder: bootstrap.FolderOption = None,
    identity_path: bootstrap.IdentityOption = None,
    secret_path: bootstrap.SecretOption = None,
    token_path: bootstrap.TokenOption = None,
    proxy: bootstrap.ProxyOption = None,
    wait_for_swarm: bootstrap.WaitOption = 0.0,
    further: bootstrap.FurtherAddresses = None,
) -> None:
    """Watch a run in the terminal and on a web page, and look after it from there.

    Without --initial_peers, the monitor starts a swarm and prints its invitation, as `covey dht` does.

    With them, it accepts no connections unless you pass --host_maddrs, --announce_maddrs, --private or --folder.
    """
    from covey.averaging.membership.member import check_prefix
    from covey.monitor import exporters
    from covey.monitor.store import history_folder
    from covey.monitor.terminal import Terminal
    from covey.monitor.watching import Monitor, Options
    from covey.monitor.web import WebServer

    try:
        if run_id is not None or tensorboard or wandb_project or checkpoints or hub_repo:
            check_prefix("--run_id", run_id)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None
    addresses = initial_peers, host_maddrs, announce_maddrs
    access = {"identity_path": identity_path, "secret_path": secret_path, "token_path": token_path, "proxy": proxy}
    only_watches = bool(initial_peers) and not (host_maddrs or announce_maddrs or private or folder)
    options: dict[str, Any] = access | {"wait_for_swarm": wait_for_swarm, "client_mode": only_watches}
    with (
        bootstrap.prepare(addresses, further, public=public, private=private, folder=folder, **options) as setup,
        contextlib.ExitStack() as resources,
    ):
        checkpoints, hook = (
            checkpoints and checkpoints.expanduser().absolute(),
            exporters.Webhook(webhook) if webhook else None,
        )
        server = resources.enter_context(WebServer(host, port, checkpoints))
        saver = _saver(checkpoints, hub_repo, save_every, keep) if checkpoints or hub_repo else None
        loggers: list[exporters.Logger] = []
        if tensorboard:
            loggers.append(resources.enter_context(exporters.TensorBoard(tensorboard.expanduser())))
        if wandb_project and run_id:
            loggers.append(resources.enter_context(exporters.WeightsAndBiases(wandb_project, run_id)))
        sinks, kept = [resources.enter_context(Terminal())], history_folder(history)
        how = Options(period=refresh_period, history=kept, sinks=sinks, webhook=hook, loggers=loggers, saver=saver)

        async def serve() -> None:
            async with await setup.create() as node:
                setup.invite(node)
                print(f"Watch the run at {server.url}")
                print(f"To act on it too, open this link, and keep it to yourself: {server.owners_url}", flush=True)
                await server.watch(node, Monitor(run_id, how))

        bootstrap.run_until_signalled(serve())


def _saver(folder: Path | None, repository: str | None, every: int, keep: int) -> "CheckpointSaver":
    from covey.monitor.checkpoint_saver import CheckpointSaver, Hub  # It loads torch.

    return CheckpointSaver(folder, every, keep, Hub(repository) if repository else None)
