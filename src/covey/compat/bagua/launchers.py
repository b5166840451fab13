"""Bagua's three launchers, as translations into the command line of `covey run`."""

import argparse
import os
import shlex
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch.distributed.run import get_args_parser

from covey.cli.run.launch import launch as covey_run
from covey.compat.notices import without
from covey.utils.exits import exiting_on_error

_SHIMS = str(Path(__file__).parents[1] / "shims")

_VARIABLES = {
    "default_bucket_size": "BAGUA_DEFAULT_BUCKET_SIZE",
    "autotune_level": "BAGUA_AUTOTUNE",
    "autotune_max_samples": "BAGUA_AUTOTUNE_MAX_SAMPLES",
    "autotune_sampling_confidence_time": "BAGUA_AUTOTUNE_SAMPLING_CONFIDENCE_TIME_S",
    "is_output_autotune_log": "BAGUA_IS_OUTPUT_AUTOTUNE_LOG",
}
_NEEDLESS = {
    "autotune needs no server": "--bagua_service_port --report_metrics",
    "autotune warms up for a few steps, however long they take": "--autotune_warmup_time",
}
_RUN_DEFAULTS = {"max_restarts": "3", "nproc_per_node": "auto"}


def launch(words: Sequence[str] | None = None) -> None:
    """Start this node's ranks of a job of a fixed size."""
    parser = _parser("bagua.distributed.launch", description=launch.__doc__)
    placement = {"nnodes": 1, "node_rank": 0, "nproc_per_node": 1, "master_addr": "127.0.0.1", "master_port": 29500}
    for name, default in placement.items():
        parser.add_argument(f"--{name}", type=type(default), default=default, help="Default: %(default)s.")
    parser.add_argument("--logdir", help="Append each rank's output to LOGDIR/rank_N.log.")
    parser.add_argument("--set_additional_flag", action="store_true", help="Pass --local_rank=N to the script.")
    kind = parser.add_mutually_exclusive_group()
    kind.add_argument("-m", "--module", action="store_true", help="The script is a module.")
    kind.add_argument("--no_python", action="store_true", help="The script is any program.")
    for unused in ("--host_list", "--ssh_port"):
        parser.add_argument(unused, help="No effect.")
    arguments, _, command = _parse(_add_script(_add_tuning(_add_network(parser))), words)
    without(_as_flags(arguments), {"only baguarun starts other nodes": "--host_list --ssh_port"})

    if arguments.set_additional_flag:  # Only the rank itself knows its number.
        python = [] if arguments.no_python else [sys.executable, "-u", *["-m"] * arguments.module]
        line = f'exec {shlex.join([*python, command[0]])} --local_rank="$LOCAL_RANK" "$@"'
        command, arguments.no_python, arguments.module = ["sh", "-c", line, "sh", *command[1:]], True, False
    _start(arguments, _passed_on(arguments, *placement, "logdir", "module", "no_python"), command, {})


def run(words: Sequence[str] | None = None) -> None:
    """Start this node's ranks of an elastic job. All of torchrun's flags work."""
    own = _add_tuning(_add_network(_parser("bagua.distributed.run", add_help=False)))
    own.add_argument("--use_env", action="store_true", help="The ranks always get LOCAL_RANK.")
    parser = _parser(own.prog, description=run.__doc__, parents=[get_args_parser(), own], add_help=False)
    arguments, flags, command = _parse(parser, words)
    defaults = [f"--{name}={value}" for name, value in _RUN_DEFAULTS.items() if f"PET_{name.upper()}" not in os.environ]
    _start(arguments, [*defaults, *own.parse_known_args(flags)[1]], command, {})


def baguarun(words: Sequence[str] | None = None) -> None:
    """Start a job of a fixed size over SSH, in this folder and with this Python on each host."""
    parser, here = _parser("baguarun", description=baguarun.__doc__), os.environ
    parser.add_argument(
        "--host_list", dest="hosts", default=here.get("BAGUA_NODE_DOMAIN_NAMES"), metavar="HOST[:PORT],..."
    )
    parser.add_argument("--ssh_port", type=int, default=here.get("BAGUA_SSH_PORT") or None)
    parser.add_argument("--master_port", type=int)
    parser.add_argument("--nproc_per_node", type=int, required=True)
    parser.add_argument("--no_python", action="store_true", help="The script is any program.")
    parser.add_argument("-x", action="append", default=[], metavar="NAME[=VALUE]", help="Give all ranks a variable.")
    arguments, _, command = _parse(_add_script(_add_network(parser)), words)
    if not arguments.hosts:
        parser.error("name the hosts with --host_list or the variable BAGUA_NODE_DOMAIN_NAMES")

    variables = {name: here[name] for name in ("PATH", "LD_LIBRARY_PATH", "COVEY_COMPAT_PYTHON") if name in here}
    for name, has_value, value in (word.partition("=") for word in arguments.x):
        variables[name] = value if has_value else here.get(name, "")
    flags = _passed_on(arguments, "hosts", "ssh_port", "master_port", "nproc_per_node", "no_python")
    _start(arguments, flags, command, variables)


def _parser(name: str, **settings: Any) -> argparse.ArgumentParser:
    """It takes no abbreviations, or a flag of the script's could be refused as an ambiguous one of ours."""
    return argparse.ArgumentParser(name, allow_abbrev=False, **settings)


def _add_network(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    parser.add_argument("--enable_bagua_net", action="store_true", help="Use BAGUA_NET_NSTREAMS connections, or 2.")
    parser.add_argument("--bagua_service_port", type=int, help="No effect.")
    return parser


def _add_tuning(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    parser.add_argument("--default_bucket_size", type=int, metavar="BYTES", help="Default: 10 MiB.")
    parser.add_argument("--autotune_level", type=int, metavar="LEVEL", help="1 searches for the best bucket size.")
    parser.add_argument("--autotune_max_samples", type=int, metavar="N", help="Default: 60.")
    parser.add_argument("--autotune_sampling_confidence_time", type=float, metavar="SECONDS", help="Default: 5.")
    parser.add_argument("--is_output_autotune_log", action="store_const", const=1, help="Write the trials as CSV.")
    parser.add_argument("--autotune_warmup_time", type=float, metavar="SECONDS", help="No effect.")
    parser.add_argument("--report_metrics", action="store_const", const=1, help="No effect.")
    return parser


def _add_script(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    parser.add_argument("training_script")
    parser.add_argument("training_script_args", nargs=argparse.REMAINDER)
    return parser


def _parse(
    parser: argparse.ArgumentParser, given: Sequence[str] | None
) -> tuple[argparse.Namespace, list[str], list[str]]:
    """Also return the words before the script, and those from it on."""
    words = list(sys.argv[1:] if given is None else given)
    arguments = parser.parse_args(words)
    script = len(words) - len(arguments.training_script_args) - 1
    script -= words[script] == "--"  # argparse has swallowed it.
    return arguments, words[:script], words[script:]


def _as_flags(arguments: argparse.Namespace) -> dict[str, object]:
    return {f"--{name}": value for name, value in vars(arguments).items()}


def _passed_on(arguments: argparse.Namespace, *names: str) -> list[str]:
    given = {name: value for name in names if (value := getattr(arguments, name)) is not None and value is not False}
    return [f"--{name}" if value is True else f"--{name}={value}" for name, value in given.items()]


def _start(arguments: argparse.Namespace, flags: list[str], command: list[str], chosen: Mapping[str, str]) -> None:
    without(_as_flags(arguments), _NEEDLESS)
    variables = {
        name: str(value) for flag, name in _VARIABLES.items() if (value := vars(arguments).get(flag)) is not None
    }
    variables |= chosen
    seen = {**os.environ, **variables}
    paths = [_SHIMS, *filter(None, seen.get("PYTHONPATH", "").split(os.pathsep))]
    variables["PYTHONPATH"] = os.pathsep.join(dict.fromkeys(paths))  # So that the ranks' `import bagua` gives covey.
    if arguments.enable_bagua_net:
        flags = [f"--streams={seen.get('BAGUA_NET_NSTREAMS') or 2}", *flags]
    exports = [word for name, value in variables.items() for word in ("-x", f"{name}={value}")]
    with exiting_on_error():
        covey_run([*exports, *flags, *command])
