"""The options of `covey demo`."""

import math
import os
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from covey.cli.access import choose_access
from covey.cli.demo.errors import DemoError
from covey.cli.demo.methods import DEFAULT_METHOD, METHODS, check_method
from covey.utils.signals import TERMINATION

_SECONDS = 53
_LISTENING_SECONDS = 300  # A person has to carry the command to another machine.


def demo(
    data: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            readable=False,
            help="Train on this text, of 10 kB to 50 MB. It may be in UTF-8, UTF-16, UTF-32 with a byte-order mark, "
            "Latin-1 or Windows-1252. A tenth is held out. The model soon learns a small file by heart, "
            "and the held-out loss then rises.",
            show_default="Python's help topics",
        ),
    ] = None,
    seconds: Annotated[
        float | None,
        typer.Option(
            help="Stop training this many seconds after the start.",
            show_default=f"{_SECONDS}, or {_LISTENING_SECONDS} with --listen",
        ),
    ] = None,
    strategy: Annotated[
        str | None,
        typer.Option(metavar="NAME", help=f"What peers exchange: {', '.join(METHODS)}.", show_default=DEFAULT_METHOD),
    ] = None,
    listen: Annotated[
        bool,
        typer.Option(
            "--listen", help="Listen on all IPv4 interfaces, and print the command with which other machines join."
        ),
    ] = False,
    public: Annotated[
        bool,
        typer.Option(
            "--public", help="With --listen, admit anyone who can reach this machine, even without that command."
        ),
    ] = False,
    join: Annotated[
        str | None,
        typer.Option(
            metavar="INVITATION", help="Add one peer to a running demo, which decides the strategy and the end."
        ),
    ] = None,
    save: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", readable=False, help="Write the final weights as safetensors, replacing the file."
        ),
    ] = None,
    monitor: Annotated[bool, typer.Option("--monitor", help="Show the run on a local web page too.")] = False,
    pipeline: Annotated[
        bool, typer.Option("--pipeline", help="Split the model into two stages, with two peers for each.")
    ] = False,
) -> None:
    """Train a small transformer on four peers, kill one, add another, and compare their weights."""
    # Imported here, so that the other commands start without them.
    from covey.cli.demo.corpus import load_corpus
    from covey.cli.demo.supervisor import host_demo, join_demo

    if join is not None and (listen or seconds is not None or strategy is not None):
        raise DemoError(
            "--listen, --seconds and --strategy belong to the machine that starts the demo; leave them out with --join"
        )
    if pipeline and (listen or monitor or save or join is not None or strategy is not None):
        raise DemoError("--pipeline takes only --data and --seconds")
    if public and not listen:
        raise DemoError("--public goes with --listen")
    method = DEFAULT_METHOD if strategy is None else check_method(strategy)
    if seconds is None:
        seconds = _LISTENING_SECONDS if listen else _SECONDS
    if not 0 < seconds < math.inf:
        raise DemoError(f"--seconds must be a positive number, not {seconds:g}")
    if save and (os.path.isdir(save) or not os.path.isdir(save.parent) or not os.access(save.parent, os.W_OK)):
        raise DemoError(f"cannot write --save {save}: name a file in a directory that you can write to")
    corpus = load_corpus(data)

    for number in TERMINATION:
        signal.signal(number, lambda number, _: sys.exit(128 + number))  # Unwind, as Ctrl-C does.
    if pipeline:
        from covey.cli.demo.pipeline import pipeline_demo

        are_identical = pipeline_demo(corpus, seconds)
    elif join is None:
        listen_on = "0.0.0.0:0" if listen else "127.0.0.1:0"
        with choose_access([], {"host_maddrs": listen_on}, public=public, lasting=False) as access:
            are_identical = host_demo(corpus, method, seconds, listen_on, access.secret, save, monitor)
    else:
        are_identical = join_demo(corpus, join, save, monitor)
    if not are_identical:
        raise typer.Exit(1)
