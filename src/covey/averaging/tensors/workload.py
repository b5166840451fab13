"""What one round does with torch tensors: read a chunk, reduce it, and get the result ready to apply."""

import functools
import weakref
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch

from covey.averaging.round.workload import NO_BYTES, Outcome
from covey.averaging.tensors.chunk_io import ChunkIO, values_in
from covey.averaging.tensors.devices import on_side_streams
from covey.averaging.tensors.layout import Chunk, Layout, Rule
from covey.averaging.tensors.pool import BufferPool
from covey.averaging.tensors.reduction import (
    NUMPY_FLOATS,
    are_identical,
    is_finite,
    is_finite_array,
    mean_in_place,
    narrow,
    weighted_mean,
    widen,
)
from covey.errors import AveragingError, NonFiniteError, ProtocolError
from covey.utils.concurrency.runtime import in_worker
from covey.utils.concurrency.tasks import uninterrupted
from covey.utils.text import describe

_QUICK_APPLY_BYTES = 1 << 20

Gathered = dict[str, list[torch.Tensor]]  # For each all-gather segment, every contributor's flat values.


class TensorWorkload:
    """A `Workload`. The result waits on the host, so a round needs only a few chunks of a GPU's memory."""

    def __init__(self, layout: Layout, pool: BufferPool, gpus: set[torch.device], gathered: Gathered) -> None:
        self.costs, self.allocate = layout.costs, pool.allocate
        self.is_quick = layout.is_verbatim and all(tensor.is_cpu for tensor in layout.tensors)
        self._chunks, self._gpus, self._gathered = layout.chunks, gpus, gathered
        self._tensors = layout.tensors
        self._io = ChunkIO(pool)
        self._sent: dict[int, memoryview] = {}  # Encoded inputs, where the result is applied as a difference.
        self._staged: dict[int, tuple[memoryview, memoryview | None]] = {}
        self._checked: dict[int, weakref.ref[memoryview]] = {}  # Weak, so that inputs return to the pool.

    def read(self, index: int, weight: float) -> memoryview:
        chunk = self._chunks[index]
        if not chunk.count or (weight == 0 and chunk.segment.rule is not Rule.GATHER):
            return NO_BYTES
        with on_side_streams(self._gpus):
            if chunk.is_verbatim:
                if not _holds_finite(chunk, data := self._io.collect(chunk)):
                    raise _poisoned(chunk)
                return data
            values = self._io.own_values(chunk)
            if not is_finite(values):
                raise _poisoned(chunk)
            data = self._io.encode(chunk, values)
            if not chunk.has_built_in_codec:
                _check_decoded(chunk, self._io.decode(chunk, data))  # Or the owners would be the ones to fail.
        if chunk.segment.keeps_residual:
            self._sent[index] = data
        return data

    def check_received(self, index: int, data: memoryview) -> None:
        chunk = self._chunks[index]
        if chunk.is_verbatim and chunk.segment.rule is not Rule.GATHER:  # The rest must be decoded first.
            self._checked[index] = weakref.ref(_check_verbatim(chunk, data))

    def reduce(self, index: int, inputs: Sequence[memoryview], weights: Sequence[float]) -> memoryview:
        chunk = self._chunks[index]
        if chunk.segment.rule is Rule.GATHER:
            return memoryview(b"".join(part for data in inputs for part in (len(data).to_bytes(8), data)))
        inputs = [data for data, weight in zip(inputs, weights, strict=True) if weight]
        weights = [weight for weight in weights if weight]
        if not inputs or not chunk.count:
            return NO_BYTES
        if are_identical(inputs):  # Exact, and the difference that a lossy round applies is then zero.
            buffer = self.allocate(len(inputs[0]))
            buffer[:] = inputs[0]  # A copy, since our own input is the tensor itself.
            return buffer
        if chunk.is_verbatim:
            return self._reduce_verbatim(chunk, inputs, weights)
        with on_side_streams(self._gpus):
            mean = mean_in_place((self._io.decode(chunk, data) for data in inputs), weights)
            if not is_finite(mean):  # If the inputs are, rounding has carried the very largest floats over the edge.
                for data in inputs:
                    _check_decoded(chunk, self._io.decode(chunk, data))
            return self._io.encode(chunk, narrow(mean, chunk.dtype))

    def stage(self, index: int, data: memoryview) -> None:
        if self._chunks[index].segment.rule is not Rule.GATHER:
            self._staged[index] = data, self._target(index, data)

    async def apply(self, outcome: Outcome, commit: Callable[[], object]) -> None:
        if self.is_quick and sum(self.costs) <= _QUICK_APPLY_BYTES:
            finish = self._prepare(outcome)
            commit()
            finish()
        else:
            finish = await in_worker(self._prepare, outcome)
            commit()
            await uninterrupted(in_worker(finish))

    def release(self) -> None:
        self._sent, self._staged = {}, {}
        self._io.forget_memory()

    def _reduce_verbatim(self, chunk: Chunk, inputs: Sequence[memoryview], weights: Sequence[float]) -> memoryview:
        buffer, kind, segment = self.allocate(chunk.nbytes), NUMPY_FLOATS.get(chunk.dtype), chunk.segment
        if kind and segment.rule is Rule.MEAN:  # The usual case needs no call into torch.
            arrays = [np.frombuffer(_check_size(chunk, data), kind) for data in inputs]
            weighted_mean(arrays, weights, np.frombuffer(buffer, kind), segment.keeps_agreed)
            return buffer
        decoded, result = [values_in(chunk, data) for data in inputs], values_in(chunk, buffer)
        if segment.rule is Rule.MAXIMUM:
            result.copy_(functools.reduce(torch.maximum, decoded))
        else:
            mean = widen(result)
            weighted_mean([widen(values).numpy() for values in decoded], weights, mean.numpy(), segment.keeps_agreed)
            result.copy_(mean)
        return buffer

    def _target(self, index: int, data: memoryview) -> memoryview | None:
        """Do all that can fail between a published chunk and the values that its tensors move towards, if any."""
        chunk, sent = self._chunks[index], self._sent.get(index)
        if chunk.is_verbatim:
            checked = self._checked.get(index)
            return data if checked and checked() is data else _check_verbatim(chunk, data)
        if sent is not None and are_identical([sent, data]):
            return None
        with on_side_streams(self._gpus):
            target = _check_decoded(chunk, self._io.decode(chunk, data))
            if sent is not None:
                residual = widen(self._io.own_values(chunk)) - widen(self._io.decode(chunk, sent))
                target = narrow(residual.add_(widen(target)), chunk.dtype)
            return self._io.to_host(target)

    def _prepare(self, outcome: Outcome) -> Callable[[], None]:
        """Decode what is not staged yet, and return the function that applies it all, which only copies."""
        targets: list[tuple[Chunk, memoryview | None]] = []
        parts: dict[str, list[list[torch.Tensor]]] = {}
        try:
            for index, (chunk, data) in enumerate(zip(self._chunks, outcome.chunks, strict=True)):
                staged, target = self._staged.get(index, (None, None))
                if chunk.segment.rule is Rule.GATHER:
                    row = [values_in(chunk, _check_verbatim(chunk, part)) for part in _split(data)]
                    parts.setdefault(chunk.segment.name, []).append(row)
                else:  # What is staged may stem from an abandoned attempt.
                    targets.append((chunk, target if staged is data else self._target(index, data)))
            gathered = {name: [torch.cat(row) for row in zip(*rows, strict=True)] for name, rows in parts.items()}
        except Exception as error:
            raise AveragingError(f"could not decode the round's result: {describe(error)}") from error

        @torch.inference_mode()  # The one mode that may write to any tensor.
        def finish() -> None:
            with on_side_streams(self._gpus):
                for chunk, target in targets:
                    if target is not None:
                        self._io.write(chunk, target)
            torch.autograd.graph.increment_version(self._tensors)  # Plain copies into memory pass autograd by.
            self._gathered.update(gathered)

        return finish


def _poisoned(chunk: Chunk) -> NonFiniteError:
    tensors = chunk.segment.tensors
    culprit = next((piece.tensor for piece in chunk.pieces if not is_finite(tensors[piece.tensor])), 0)
    return NonFiniteError(f"{chunk.segment.label(culprit)} holds NaN or infinity, so this peer was left out")


def _check_size(chunk: Chunk, data: memoryview) -> memoryview:
    if len(data) != chunk.nbytes:
        raise ProtocolError(f"a member sent {len(data)} bytes for a chunk of {chunk.nbytes}")
    return data


def _holds_finite(chunk: Chunk, data: memoryview) -> bool:
    if kind := NUMPY_FLOATS.get(chunk.dtype):
        return is_finite_array(np.frombuffer(data, kind))
    return not chunk.dtype.is_floating_point or is_finite(values_in(chunk, data))


def _check_verbatim(chunk: Chunk, data: memoryview) -> memoryview:
    """Its sender checked it too, but inputs are sent from the tensors' own memory, which can change meanwhile."""
    if not _holds_finite(chunk, _check_size(chunk, data)):
        raise ProtocolError(f"a member sent NaN or infinity in its {chunk.segment.name} values")
    return data


def _check_decoded(chunk: Chunk, values: torch.Tensor) -> torch.Tensor:
    """Inputs were finite when they were read, so only a codec can have spoilt them since."""
    if not is_finite(values):
        raise ValueError(f"{chunk.codec!r} turned finite values into NaN or infinity")
    return values


def _split(data: memoryview) -> Iterator[memoryview]:
    while data:
        end = 8 + int.from_bytes(data[:8])
        yield memoryview(bytearray(data[8:end]))
        data = data[end:]
