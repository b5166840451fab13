"""Sums and means of a flat tensor over a group. Each ends with the same bits on all ranks."""

from collections.abc import Iterator

import torch

from covey.cluster.comm.communicator import Communicator
from covey.cluster.comm.groups import ProcessGroup
from covey.cluster.comm.swaps import best_way
from covey.compression import DeviceCodec

_CHUNK_VALUES = 1 << 19  # At most. A chunk stays in the cache while it is coded, and others travel meanwhile.
_LEAST_PIECE_BYTES = 1 << 16


def reduce_over(group: ProcessGroup, tensor: torch.Tensor) -> None:
    """The exact mean, at once."""
    for _ in reduction(group, tensor):
        pass


def reduction(
    group: ProcessGroup,
    tensor: torch.Tensor,
    *,
    average: bool = True,
    hierarchical: bool = False,
    codec: DeviceCodec | None = None,
) -> Iterator[None]:
    """It yields once its last transfer has begun, so that the caller can start another before this one ends.

    With `hierarchical`, only the nodes' sums cross between nodes, and only they are compressed.
    """
    divisor, nodes = len(group.ranks) if average else 1, len(group.nodes)
    if not hierarchical or nodes in (1, len(group.ranks)):
        is_within_a_node = hierarchical and nodes == 1
        yield from _reduce(group.get_global_communicator(), tensor, divisor, None if is_within_a_node else codec)
        return
    node, leaders = group.get_intra_node_communicator(), group.get_inter_node_communicator()
    node.start_reduce(tensor.div_(divisor), 0).wait()
    for _ in _reduce(leaders, tensor, 1, codec) if leaders.is_member else ():
        pass
    transfer = node.start_broadcast(tensor, 0)
    yield
    transfer.wait()


def _reduce(comm: Communicator, tensor: torch.Tensor, divisor: int, codec: DeviceCodec | None) -> Iterator[None]:
    if comm.nranks() == 1 or not tensor.numel():
        return
    if codec is None:
        yield from _allreduce(comm, tensor, divisor)
        return
    padding = -len(tensor) % comm.nranks()
    padded = torch.nn.functional.pad(tensor, (0, padding)) if padding else tensor
    yield from _compressed_allreduce(comm, padded, divisor, codec)
    if padding:
        tensor.copy_(padded[: len(tensor)])


def _allreduce(comm: Communicator, tensor: torch.Tensor, divisor: int) -> Iterator[None]:
    """Divide first, so that a sum in half precision cannot overflow."""
    values = torch.view_as_real(tensor).view(-1) if tensor.is_complex() else tensor
    pieces = values.chunk(min(comm.streams, values.nbytes // _LEAST_PIECE_BYTES + 1) if values.is_cpu else 1)
    transfers = [
        comm.start_allreduce(piece if divisor == 1 else piece.div_(divisor), stream=comm.next_stream())
        for piece in pieces
    ]
    yield
    for transfer in transfers:
        transfer.wait()


def _compressed_allreduce(comm: Communicator, tensor: torch.Tensor, divisor: int, codec: DeviceCodec) -> Iterator[None]:
    """Rank r adds the others' chunk r to its own, and sends that to everyone. It too keeps only what it sent."""
    ranks, dtype, share = comm.nranks(), tensor.dtype, len(tensor) // comm.nranks()
    own, count = comm.rank(), max(-(-share // _CHUNK_VALUES), comm.streams) if tensor.is_cpu else 1
    chunk_values = -(-share // count)
    pieces = [piece.view(ranks, -1) for piece in torch.split(tensor, ranks * chunk_values)]

    way, sizes = best_way(comm, tensor.device), [codec.encoded_bytes(chunks.shape[1], dtype) for chunks in pieces]
    scatters, gathers = [way(comm, nbytes) for nbytes in sizes], [way(comm, nbytes) for nbytes in sizes]
    for chunks, scatter in zip(pieces, scatters, strict=True):
        packed = [codec.encode_in_place(chunk) for rank, chunk in enumerate(chunks) if rank != own]
        scatter.send([*packed[:own], packed[0], *packed[own:]])  # Our own row is only filler.
    for chunks, scatter, gather in zip(pieces, scatters, gathers, strict=True):
        total = _decoded_sum(codec, scatter.wait(), chunks, own)
        gather.send([codec.encode_in_place(total.div_(divisor).to(dtype))] * ranks)
    del scatters
    yield
    for chunks, gather in zip(pieces, gathers, strict=True):
        for chunk, packed in zip(chunks, gather.wait(), strict=True):
            codec.decode_into(packed, chunk)


def _decoded_sum(codec: DeviceCodec, rows: torch.Tensor, chunks: torch.Tensor, own: int) -> torch.Tensor:
    """In at least fp32. It decodes into a chunk that has been sent, since new memory would cost page faults."""
    total, spare = chunks[own].to(torch.promote_types(chunks.dtype, torch.float32)), chunks[own - 1]
    for rank, row in enumerate(rows):
        if rank != own:
            codec.decode_into(row, spare)
            total.add_(spare)
    return total
