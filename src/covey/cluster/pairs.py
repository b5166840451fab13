"""Blocking transfers between two ranks. A header goes first, so that a tensor that does not fit can be refused."""

from typing import Any

import torch

from covey.cluster.collectives import on_members
from covey.cluster.comm.calls import describe_values, filling, flat
from covey.cluster.comm.communicator import Communicator, as_bytes
from covey.errors import RankMismatchError

_HEADER_BYTES = 96


@on_members
def send(tensor: torch.Tensor, dst: int, comm: Any = None) -> None:
    """Send a tensor to rank `dst`, which calls `recv`."""
    _check_peer(dst, comm)
    header = bytearray(f"{tensor.nbytes} {describe_values(tensor)}".ljust(_HEADER_BYTES), "ascii")
    for part in (torch.frombuffer(header, dtype=torch.uint8), as_bytes(flat(tensor))):
        _transfer("send", part, dst, comm)


@on_members
def recv(tensor: torch.Tensor, src: int, comm: Any = None) -> None:
    """Receive what rank `src` sends, into a tensor of the same size and dtype."""
    _check_peer(src, comm)
    header = bytearray(_HEADER_BYTES)
    _transfer("recv", torch.frombuffer(header, dtype=torch.uint8), src, comm)
    nbytes, sent = header.decode().strip().split(maxsplit=1)
    if sent != describe_values(tensor):
        # Take it all the same, so that the sender goes on and the communicator stays usable.
        device = tensor.device if (kind := sent.split()[-1]) == tensor.device.type else kind
        _transfer("recv", torch.empty(int(nbytes), dtype=torch.uint8, device=device), src, comm)
        raise RankMismatchError(
            f"recv: rank {comm.members[src]} sent {sent}, but the tensor holds {describe_values(tensor)}"
        )
    with filling(tensor) as values:
        _transfer("recv", as_bytes(values), src, comm)


def _transfer(operation: str, data: torch.Tensor, peer: int, comm: Communicator) -> None:
    if data.numel():
        comm.start(operation, data, [data], peer, 0).wait()


def _check_peer(peer: int, comm: Communicator) -> None:
    if peer not in range(comm.nranks()) or peer == comm.rank():
        raise ValueError(f"the peer must be another of the {comm.nranks()} ranks, not {peer!r}")
