"""From a command line to running ranks."""

import argparse
import os
import sys

from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from covey.cli.run.arguments import VARIABLES, parse
from covey.cli.run.ssh import Job, run_on_hosts
from covey.errors import ClusterError

_LOGGED = 'exec "$@" >>"$0/rank_$RANK.log" 2>&1'  # Only the rank itself knows its number.
_MASTER_PORT = 29500


def launch(words: list[str], placement: dict[str, object] | None = None) -> None:
    """`placement` overrides flags, on a node that was started over SSH."""
    arguments = parse(words)
    if arguments.hosts and placement is None:
        _launch_over_ssh(words, arguments)
        return
    if placement is None:
        os.environ.update(arguments.variables)
    vars(arguments).update(placement or {})
    os.environ.update(
        {name: str(int(value)) for flag, name in VARIABLES.items() if (value := getattr(arguments, flag))}
    )
    if arguments.rdzv_backend == "static":
        os.environ["NODE_RANK"] = str(arguments.node_rank)
    if arguments.logdir:
        _log_to_files(arguments)
    # torchrun reads each argument as a template, and the script is one of Python's.
    arguments.training_script_args = [word.replace("$", "$$") for word in arguments.training_script_args]
    if not arguments.no_python:
        arguments.training_script = arguments.training_script.replace("$", "$$")
    try:
        torchrun.run(arguments)  # type: ignore[no-untyped-call]
    except SignalException as stop:
        sys.exit(128 + stop.sigval)
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        how = (
            f"was killed by {failure.signal_name()}"
            if failure.exitcode < 0
            else f"ended with status {failure.exitcode}"
        )
        where = f"{arguments.logdir}/rank_{rank}.log" if arguments.logdir else "its output above"
        raise ClusterError(f"rank {rank} {how}; see {where}") from error


def _log_to_files(arguments: argparse.Namespace) -> None:
    try:
        arguments.logdir.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ClusterError(f"cannot make the folder for logs: {error}") from error
    python = [os.environ.get("PYTHON_EXEC", sys.executable), "-u", *["-m"] * arguments.module]
    command = [*([] if arguments.no_python else python), arguments.training_script, *arguments.training_script_args]
    arguments.training_script, arguments.no_python, arguments.module = "sh", True, False
    arguments.training_script_args = ["-c", _LOGGED, str(arguments.logdir), *command]


def _launch_over_ssh(words: list[str], arguments: argparse.Namespace) -> None:
    hosts = [host._replace(port=host.port or arguments.ssh_port) for host in arguments.hosts]
    is_static = arguments.rdzv_backend == "static"
    nnodes = str(len(hosts)) if arguments.nnodes == "1:1" else arguments.nnodes
    least, most = torchrun.parse_min_max_nnodes(nnodes)
    if not least <= len(hosts) <= most or (is_static and least != most):
        raise ClusterError(f"--nnodes {nnodes} does not fit {len(hosts)} hosts; a range needs --rdzv-backend c10d")
    master = hosts[0].name if arguments.master_addr == "127.0.0.1" else arguments.master_addr
    port = arguments.master_port or _MASTER_PORT
    endpoint = arguments.rdzv_endpoint or (f"[{master}]:{port}" if ":" in master else f"{master}:{port}")
    placement = {"nnodes": nnodes, "rdzv_endpoint": endpoint}
    jobs = [
        Job(words, os.getcwd(), dict(arguments.variables), placement | {"node_rank": rank if is_static else 0})
        for rank in range(len(hosts))
    ]
    run_on_hosts(hosts, jobs, arguments.ssh, arguments.python or sys.executable, needed=least)
