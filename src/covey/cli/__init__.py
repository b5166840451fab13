"""The `covey` command. Each subcommand imports what it needs when it runs, so `covey dht` never loads torch."""

import typer

import covey
from covey.cli.auth import auth
from covey.cli.bench.command import bench
from covey.cli.demo.command import demo
from covey.cli.dht import dht
from covey.cli.doctor import doctor
from covey.cli.monitor import monitor
from covey.cli.run import run
from covey.cli.runs import change, export, stop
from covey.cli.server import server
from covey.cli.status import status
from covey.utils.exits import escape_unencodable_output, exiting_on_error

__all__ = ["main"]

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.command()(demo)
app.command()(dht)
for watcher in (monitor, status, change, stop, export):
    app.command()(watcher)
app.command()(doctor)
app.add_typer(auth, name="auth")
app.command()(bench)
for command in (server, run):  # These read their own flags.
    settings = {"allow_extra_args": True, "ignore_unknown_options": True}
    app.command(add_help_option=False, context_settings=settings)(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"covey {covey.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: bool = typer.Option(False, "--version", callback=_print_version, is_eager=True, help="Print the version."),
) -> None:
    """Train one PyTorch model on a swarm of unreliable machines, or on a cluster."""


def main() -> None:
    """Run the `covey` command. An error of covey's own ends it with one line, and status 1."""
    escape_unencodable_output()
    with exiting_on_error():
        app(prog_name="covey", windows_expand_args=False)  # It would take even a quoted ffn.[0:4] for files' names.
