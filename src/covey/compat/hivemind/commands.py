"""`hivemind-dht` and `hivemind-server`."""

import argparse
import sys

from covey.cli.bootstrap import run_node
from covey.compat.finder import install
from covey.compat.hivemind.addresses import log_visible_maddrs
from covey.compat.hivemind.dht import DHTNode, NodeOptions
from covey.compat.hivemind.environment import prepare
from covey.utils.checks import check_amount


def run_dht() -> None:
    prepare()
    parser = argparse.ArgumentParser("hivemind-dht", description="Run a bootstrap node of covey's.")
    parser.add_argument("--initial_peers", nargs="*")
    parser.add_argument("--host_maddrs", nargs="*", default=["/ip4/0.0.0.0/tcp/0"])
    parser.add_argument("--announce_maddrs", nargs="*")
    parser.add_argument("--identity_path")
    parser.add_argument("--use_ipfs", action="store_true")
    parser.add_argument("--no_relay", action="store_false", dest="use_relay")
    parser.add_argument("--use_auto_relay", action="store_true", default=True)
    parser.add_argument("--refresh_period", type=float, default=30)
    options = vars(parser.parse_args())
    try:
        period = check_amount("refresh_period", options.pop("refresh_period"), allow_zero=False)
        given = NodeOptions(options.pop("initial_peers"), options)
    except ValueError as error:
        parser.error(str(error))
    run_node(
        lambda: DHTNode.create_with(given), lambda node: log_visible_maddrs(node.host.get_visible_maddrs()), period
    )


def run_server() -> None:
    from covey.cli.server import serve
    from covey.compat.hivemind.servers import Server

    install()  # A file of custom experts imports hivemind.
    serve(sys.argv[1:], Server.create)
