"""torchrun's command line, with covey's flags added."""

import argparse
import os
import re
import shlex
from pathlib import Path

from torch.distributed.run import get_args_parser

from covey.cli.run.ssh import parse_hosts

VARIABLES = {
    "default_bucket_size": "COVEY_DEFAULT_BUCKET_SIZE",
    "streams": "COVEY_STREAMS",
    "timeout": "COVEY_TIMEOUT",
    "autotune": "COVEY_AUTOTUNE",
    "deterministic": "COVEY_DETERMINISTIC",
    "telemetry": "COVEY_TELEMETRY",
}


def parse(words: list[str]) -> argparse.Namespace:
    parser = get_args_parser()
    parser.prog, parser.description = "covey run", "Start the ranks of a cluster job. All of torchrun's flags work."
    parser.allow_abbrev = False  # Or a flag of the script's could be refused as an ambiguous one of ours.
    _add_flags(parser)
    if (node_rank := os.environ.get("NODE_RANK", "").strip()) and "PET_NODE_RANK" not in os.environ:
        if not node_rank.isdecimal():
            parser.error(f"the variable NODE_RANK must be a whole number, not {node_rank!r}")
        parser.set_defaults(node_rank=int(node_rank))
    arguments = parser.parse_args(words)

    start = len(words) - len(arguments.training_script_args)
    if words[start - 1] == "--":  # argparse has swallowed it.
        arguments.training_script_args.insert(0, "--")
    if arguments.autotune and arguments.deterministic:
        parser.error("--deterministic excludes --autotune, whose choices follow the clock")
    if arguments.logdir and arguments.run_path:
        parser.error("--logdir excludes --run-path")
    if arguments.hosts and arguments.standalone:
        parser.error("--hosts excludes --standalone")
    if not (arguments.hosts or arguments.module or arguments.no_python or os.path.exists(arguments.training_script)):
        parser.error(f"there is no script {arguments.training_script!r}")
    return arguments


def _add_flags(parser: argparse.ArgumentParser) -> None:
    ranks = parser.add_argument_group("covey")
    ranks.add_argument("--logdir", type=Path, metavar="DIR", help="Append each rank's output to DIR/rank_N.log.")
    ranks.add_argument(
        "--default_bucket_size", "--default-bucket-size", type=_count, metavar="BYTES", help="Default: 10 MiB."
    )
    ranks.add_argument("--streams", type=_count, metavar="N", help="Connections between two ranks. Default: 1.")
    ranks.add_argument("--timeout", type=_count, metavar="SECONDS", help="How long to wait for a rank. Default: 300.")
    ranks.add_argument("--autotune", action="store_true", help="Search for the best bucket size and hierarchy.")
    ranks.add_argument("--deterministic", action="store_true", help="Make two runs give the same bits.")
    ranks.add_argument("--telemetry", action="store_true", help="Emit OpenTelemetry spans.")
    ranks.add_argument(
        "-x",
        dest="variables",
        type=_variable,
        action="append",
        default=[],
        metavar="NAME[=VALUE]",
        help="Give all ranks a variable, by default with its value here. Repeat it for several.",
    )
    ssh = parser.add_argument_group("covey over SSH")
    ssh.add_argument(
        "--hosts",
        type=parse_hosts,
        metavar="[USER@]HOST[:PORT],...",
        help="Start a node on each, in this folder. The first is the master.",
    )
    ssh.add_argument("--ssh", type=shlex.split, default=["ssh"], metavar="COMMAND", help="Such as 'ssh -i key'.")
    ssh.add_argument("--ssh_port", "--ssh-port", type=_count, metavar="PORT", help="For hosts that name none.")
    ssh.add_argument("--python", metavar="PATH", help="The hosts' Python, with covey. Default: the path of this one.")


def _count(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _variable(text: str) -> tuple[str, str]:
    name, has_value, value = text.partition("=")
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise argparse.ArgumentTypeError(f"{name!r} is not the name of a variable")
    if not has_value and name not in os.environ:
        raise argparse.ArgumentTypeError(f"{name} is not set here")
    return name, value if has_value else os.environ[name]
