"""`covey run`: torchrun, with covey's flags, a log for each rank, and nodes started over SSH."""

import sys


def run() -> None:
    """Start the ranks of a cluster job, here or over SSH."""
    from covey.cli.run.launch import launch

    launch(sys.argv[sys.argv.index("run") + 1 :])  # typer would drop a `--` that is meant for the script.
