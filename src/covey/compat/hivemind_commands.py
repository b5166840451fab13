"""`hivemind-dht` and `hivemind-server`."""

import argparse
import contextlib
import sys
from pathlib import Path
from typing import Any

from covey import dht
from covey.cli.access import FOLDER_HELP, PRIVATE_HELP, PUBLIC_HELP, choose_access
from covey.cli.bootstrap import run_node
from covey.compat.finder import install
from covey.compat.hivemind.addresses import log_visible_maddrs, tcp_only
from covey.compat.hivemind.environment import prepare
from covey.compat.hivemind.node import DHTNode, NodeOptions
from covey.utils.checks import check_amount


def run_dht() -> None:
    prepare()
    parser = argparse.ArgumentParser("hivemind-dht", description="Run a bootstrap node of covey's.")
    parser.add_argument("--initial_peers", nargs="*")
    parser.add_argument("--host_maddrs", nargs="*")
    parser.add_argument("--announce_maddrs", nargs="*")
    parser.add_argument("--identity_path")
    parser.add_argument("--public", action="store_true", help=PUBLIC_HELP)
    parser.add_argument("--private", action="store_true", help=PRIVATE_HELP)
    parser.add_argument("--folder", type=Path, help=FOLDER_HELP)
    parser.add_argument("--use_ipfs", action="store_true")
    parser.add_argument("--no_relay", action="store_false", dest="use_relay")
    parser.add_argument("--use_auto_relay", action="store_true", default=True)
    parser.add_argument("--refresh_period", type=float, default=30)
    options = vars(parser.parse_args())
    flags = {name: options.pop(name) for name in ("public", "private", "folder")}
    with contextlib.ExitStack() as resources:
        try:
            period = check_amount("refresh_period", options.pop("refresh_period"), allow_zero=False)
            options = _without_udp(options)
            peers = options.pop("initial_peers") or []
            access = resources.enter_context(choose_access(peers, options, **flags))
            given = NodeOptions(peers, access.options)
        except ValueError as error:
            parser.error(str(error))

        def invite(node: dht.DHTNode) -> None:
            addresses = node.host.get_visible_maddrs()
            if access.secret:  # Where scripts look for Hivemind's line; but a secret stays out of the logging system.
                [invitation] = access.ways_in(addresses)
                print(f"To connect other peers to this one, use --initial_peers {invitation}", file=sys.stderr)
            else:
                log_visible_maddrs(addresses)

        run_node(lambda: DHTNode.create_with(given), invite, period)


def run_server() -> None:
    from covey.cli.server import serve
    from covey.compat.hivemind.moe.servers import Server

    install()  # A file of custom experts imports hivemind.
    serve(sys.argv[1:], Server.create, _without_udp)


def _without_udp(options: dict[str, Any]) -> dict[str, Any]:
    lists = "initial_peers", "host_maddrs", "announce_maddrs"
    return options | {name: tcp_only(name, options[name]) for name in lists if name in options}
