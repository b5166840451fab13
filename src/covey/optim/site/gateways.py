"""Lets a site use the links of all its machines. One rank on each, but for the leader's, runs a gateway."""

import socket

import xxhash

from covey.cluster.comm.communicator import Communicator
from covey.net.frames import MAX_GATEWAYS
from covey.net.tcp.gateway import Gateway, Offer
from covey.net.tcp.interfaces import local_hosts
from covey.optim.config import Config


def open_gateways(comm: Communicator, config: Config) -> tuple[Gateway | None, list[Offer]]:
    """Collective. Return this rank's, if it has one, and the offers of all."""
    machine = xxhash.xxh3_64_intdigest(" ".join(sorted(local_hosts(socket.AF_INET))).encode()) >> 1
    machines, wishes = zip(*comm.gather_numbers([machine, config.use_all_links]), strict=True)
    firsts = sorted(set(map(machines.index, machines)))[1 : 1 + MAX_GATEWAYS] if all(wishes) else []
    gateway = Gateway(config.shutdown_timeout) if comm.rank() in firsts else None
    return gateway, [comm.broadcast_object(gateway and gateway.offer, rank) for rank in firsts]
