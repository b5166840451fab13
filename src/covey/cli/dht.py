"""`covey dht`: a small node through which others join."""

from typing import Annotated

import typer

from covey.cli import bootstrap


def dht(
    initial_peers: bootstrap.SwarmOption = None,
    host_maddrs: bootstrap.HostOption = None,
    announce_maddrs: bootstrap.AnnounceOption = None,
    identity_path: bootstrap.IdentityOption = None,
    refresh_period: Annotated[
        float, typer.Option("--refresh_period", min=0.01, help="Seconds between status lines.")
    ] = 30.0,
    public: bootstrap.PublicOption = False,
    private: bootstrap.PrivateOption = False,
    folder: bootstrap.FolderOption = None,
    secret_path: bootstrap.SecretOption = None,
    token_path: bootstrap.TokenOption = None,
    proxy: bootstrap.ProxyOption = None,
    wait_for_swarm: bootstrap.WaitOption = 0.0,
    further: bootstrap.FurtherAddresses = None,
) -> None:
    """Run a bootstrap node, and print how to join it. It is private, unless you pass --public."""
    addresses = initial_peers, host_maddrs, announce_maddrs
    access = {"identity_path": identity_path, "secret_path": secret_path, "token_path": token_path, "proxy": proxy}
    with bootstrap.prepare(
        addresses, further, public=public, private=private, folder=folder, wait_for_swarm=wait_for_swarm, **access
    ) as node:
        bootstrap.run_node(node.create, node.invite, refresh_period)
