"""`covey server`: hosts experts. Its flags are Hivemind's, of which several take a list, so argparse reads them."""

import argparse
import contextlib
import functools
import signal
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from covey.cli.access import FOLDER_HELP, PRIVATE_HELP, PUBLIC_HELP, choose_access
from covey.cli.bootstrap import split_addresses
from covey.utils.exits import exiting_on_error
from covey.utils.extras import import_extra
from covey.utils.files import increase_file_limit, read_small_text
from covey.utils.signals import STOPPING
from covey.utils.text import printable, reason_for

if TYPE_CHECKING:
    from covey.moe import Server

_DEFAULT_CONFIG = Path("config.yml")
_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_LISTS = {
    "expert_uids": "these UIDs; one that another server has makes a replica",
    "initial_peers": "addresses, or an invitation",
    "host_maddrs": "where to listen (default: 0.0.0.0, any port)",
    "announce_maddrs": "what others should dial, if that differs",
}
_VALUES: dict[str, tuple[Any, str]] = {
    "num_experts": (int, "how many unclaimed UIDs to take"),
    "expert_pattern": (str, "which, such as 'ffn.[0:32]' (default: expert.0 and up)"),
    "expert_cls": (str, "ffn (default), transformer, det_dropout, nop, nop_delay, or your own"),
    "custom_module_path": (Path, "a Python file that registers classes of experts"),
    "hidden_dim": (int, "default: 1024"),
    "scheduler": (str, "none (default), or linear"),
    "num_warmup_steps": (int, "of the linear schedule"),
    "num_training_steps": (int, "of the linear schedule"),
    "clip_grad_norm": (float, "for each expert"),
    "min_batch_size": (int, "rows to wait for, up to a second"),
    "max_batch_size": (int, "default: 16384"),
    "device": (str, "a torch device (default: the GPU or other accelerator, if there is one)"),
    "compression": (str.upper, "a CompressionType, such as FLOAT16"),
    "checkpoint_dir": (Path, "where experts are saved, and restored from"),
    "update_period": (float, "seconds between announcements, saves and averaging (default: 30)"),
    "expiration": (float, "seconds for which an announcement holds (default: two periods)"),
    "stats_report_interval": (float, "seconds between reports"),
    "folder": (Path, FOLDER_HELP),
    "identity_path": (Path, "a file that keeps the peer ID"),
    "secret_path": (Path, "a file with the swarm's secret"),
    "token_path": (Path, "a file with a token for --identity_path"),
    "proxy": (str, "for outbound connections"),
    "wait_for_swarm": (float, "seconds to wait for initial peers that are not up yet"),
    "num_handlers": (int, "has no effect"),
}
_SWITCHES = {
    "public": PUBLIC_HELP,
    "private": PRIVATE_HELP,
    "no_relay": "neither relay nor use relays",
    "use_auto_relay": "has no effect: that is the default",
    "increase_file_limit": "allow more connections at once",
}


def server(context: typer.Context) -> None:
    """Host experts for others to call."""
    serve(context.args)


def serve(
    flags: list[str],
    create: Callable[..., "Server"] | None = None,
    adapt: Callable[[dict[str, Any]], dict[str, Any]] = dict,
) -> None:
    """Until SIGINT or SIGTERM. `adapt` sees the arguments of `create` before their addresses are read."""
    parser = _parser()
    words = [*_words_in_config(parser, parser.parse_args(flags).config), *flags]
    options = {name: value for name, value in vars(parser.parse_args(words)).items() if value is not None}

    from covey.moe import Server

    stopping = threading.Event()
    with contextlib.ExitStack() as resources:
        with exiting_on_error(ValueError, TypeError, OSError, RuntimeError):
            chosen = {name: options.pop(name, None) for name in ("public", "private", "folder")}
            arguments = adapt(_arguments(options))
            access = resources.enter_context(choose_access(arguments.get("initial_peers", ()), arguments, **chosen))
            running = resources.enter_context((create or Server.create)(start=True, **access.options))
            ways = access.ways_in(running.dht.get_visible_maddrs())
        for number in STOPPING:
            signal.signal(number, lambda *_: stopping.set())
        through = "this invitation. Whoever has it can join" if access.secret else "any of"
        print(f"Serving {' '.join(running.module_backends)}. To call them, join through {through}:")
        print(*(f"  {way}" for way in ways), sep="\n", flush=True)
        while not stopping.wait(0.2):  # Only a wait with a timeout lets a handler run on every system.
            pass


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("covey server", description=server.__doc__, allow_abbrev=False)
    parser.add_argument("-c", "--config", type=Path, help=f"YAML with any of these flags (default: {_DEFAULT_CONFIG})")
    parser.add_argument("--optimizer", choices=["adam", "sgd", "none"], default="adam", help="default: adam")
    for name, text in _LISTS.items():
        parser.add_argument(f"--{name}", nargs="*", help=text)
    for name, (kind, text) in _VALUES.items():
        parser.add_argument(f"--{name}", type=kind, help=text)
    for name, text in _SWITCHES.items():
        parser.add_argument(f"--{name}", action="store_true", help=text)
    return parser


def _words_in_config(parser: argparse.ArgumentParser, path: Path | None) -> list[str]:
    """As flags, so that they are checked alike, and so that those on the command line win."""
    if path is None and not _DEFAULT_CONFIG.exists():
        return []
    path, words = (path or _DEFAULT_CONFIG).expanduser(), dict[str, list[str]]()
    for key, value in _read_config(parser, path):
        name, where = printable(str(key.value), 60), f"line {key.start_mark.line + 1} of {path}"
        if name in words:
            parser.error(f"{where} sets {name} a second time")
        try:
            words[name] = _words_for(name, value)
        except ValueError as error:
            parser.error(f"{where}: {error}")
    return [word for own in words.values() for word in own]


def _words_for(name: str, node: Any) -> list[str]:
    """From the text as it was typed. To YAML, a folder named 1.10 is the number 1.1, and 010 is 8."""
    if name not in (*_LISTS, *_VALUES, *_SWITCHES, "optimizer"):
        raise ValueError(f"unknown key '{name}'; see covey server --help")
    if node.tag.endswith(":null"):
        return []
    if name in _LISTS and node.id == "sequence" and all(item.id == "scalar" for item in node.value):
        return [f"--{name}", *(item.value for item in node.value)]
    if node.id != "scalar":
        kind = "a list of values" if name in _LISTS else "a single value"
        raise ValueError(f"{name} must be {kind}; put quotes around one that has brackets")
    if name in _SWITCHES:
        if node.value.lower() not in _TRUTHS:
            raise ValueError(f"{name} must be true or false")
        return [f"--{name}"] * _TRUTHS[node.value.lower()]
    if name in _VALUES:
        convert, _ = _VALUES[name]
        try:
            convert(node.value)
        except ValueError:
            raise ValueError(f"{name} has an invalid {convert.__name__} value: '{printable(node.value, 60)}'") from None
    return [f"--{name}={node.value}"]


def _read_config(parser: argparse.ArgumentParser, path: Path) -> list[tuple[Any, Any]]:
    """Return YAML's nodes for each key and its value."""
    try:
        text = read_small_text(path)
        yaml = import_extra("yaml", "config")
    except (OSError, ValueError, ImportError) as error:
        parser.error(f"cannot read {path}: {reason_for(error)}")
    try:
        config = yaml.compose(text, yaml.SafeLoader)
    except yaml.YAMLError as error:  # Its own message would quote the line, which may hold an invitation.
        mark = getattr(error, "problem_mark", None)
        where = f" at line {mark.line + 1}" if mark else ""
        parser.error(
            f"{path} is not valid YAML{where}: {printable(str(getattr(error, 'problem', None) or 'odd characters'))}"
        )
    if config is None or config.tag.endswith(":null"):
        return []
    if config.id != "mapping" or any(key.id != "scalar" for key, _ in config.value):
        parser.error(f"{path} must hold lines of the form 'key: value'")
    return list(config.value)


def _arguments(options: dict[str, Any]) -> dict[str, Any]:
    import torch

    from covey.compression import CompressionType

    options.pop("config", None)
    del options["use_auto_relay"]
    if options.pop("increase_file_limit"):
        increase_file_limit()
    optimizers = {"adam": torch.optim.Adam, "sgd": functools.partial(torch.optim.SGD, lr=0.01), "none": None}
    if (codec := options.pop("compression", "NONE")) not in CompressionType.__members__:
        raise ValueError(f"compression must be one of {', '.join(CompressionType.__members__)}")
    lists = {name: found for name in _LISTS if (found := split_addresses(options.pop(name, None)))}
    chosen = {"optim_cls": optimizers[options.pop("optimizer")], "use_relay": not options.pop("no_relay")}
    defaults = {"max_batch_size": 16384, "compression": CompressionType[codec]}
    return defaults | options | lists | chosen
