"""What one round does with torch tensors: read a chunk, reduce it, and get the result ready to apply."""

import functools
import weakref
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch

from covey.averaging.round.workload import NO_BYTES, Outcome
from covey.averaging.tensors import device_io, packing
from covey.averaging.tensors.chunk_io import ChunkIO, values_in, with_residual
from covey.averaging.tensors.layout import Chunk, Draft, Layout, Rule
from covey.averaging.tensors.pool import BufferPool
from covey.averaging.tensors.preview import Preview
from covey.averaging.tensors.reduction import are_identical, mean_in_place, narrow, weighted_mean, widen
from covey.compression.raw import to_bytes
from covey.errors import AveragingError, NonFiniteError, ProtocolError
from covey.tensors.devices import Events, accelerators_of, on_side_streams, unless_out_of_memory
from covey.tensors.kinds import NUMPY_FLOATS
from covey.tensors.norms import is_finite, is_finite_array
from covey.utils.concurrency.runtime import in_worker
from covey.utils.concurrency.tasks import uninterrupted
from covey.utils.text import describe

_QUICK_APPLY_BYTES = 1 << 20

Gathered = dict[str, list[torch.Tensor]]  # For each all-gather segment, every contributor's flat values.


class TensorWorkload:
    """A `Workload`. Chunks are reduced on the host, and the result waits there, so a device holds only a few chunks.

    Unless it `synchronizes`, the result may still be on its way to a device, on the side stream, when `apply` returns.
    """

    def __init__(
        self,
        layout: Layout,
        pool: BufferPool,
        gathered: Gathered,
        draft: Callable[[], Draft | None] = lambda: None,
        preview: Preview | None = None,
        *,
        synchronizes: bool = True,
        packs: bool = False,
    ) -> None:
        self._layout, self._draft, self._preview = layout, draft, preview
        self.costs, self.allocate = layout.costs, pool.allocate
        self.is_quick = layout.is_verbatim and all(tensor.is_cpu for tensor in layout.tensors)
        self._chunks, self._gathered, self._synchronizes = layout.chunks, gathered, synchronizes
        self._tensors, self._devices = layout.tensors, accelerators_of(layout.tensors)
        remote = [] if self.is_quick else layout.chunks
        self._io, self._reader = ChunkIO(pool), device_io.DeviceReader(remote, self._devices)
        self._is_alone, self._has_read, self._packs = layout.members == 1, False, packs
        self._sent: dict[int, memoryview] = {}  # Encoded inputs, where the result is applied as a difference.
        self._staged: dict[int, tuple[memoryview, memoryview | None]] = {}
        self._checked: dict[int, weakref.ref[memoryview]] = {}  # Weak, so that inputs return to the pool.

    @property
    def drafted(self) -> int:
        draft = self._draft()
        return self._reader.in_whole_buckets(self._layout.chunks_within(draft.ready)) if draft else 0

    def read(self, index: int, weight: float) -> memoryview:
        chunk = self._chunks[index]
        if not chunk.count or (weight == 0 and chunk.segment.rule is not Rule.GATHER):
            return NO_BYTES
        self._has_read, is_remote, draft = True, index in self._reader, self._draft()
        if is_remote:
            data = self._reader.read(index, draft)
        else:
            data = to_bytes(draft.values(chunk)) if draft else self._io.collect(chunk)
        is_encoded = is_remote and chunk.device_codec
        if data is None or not (is_encoded or _holds_finite(chunk, data)):
            raise _poisoned(chunk)
        if chunk.is_verbatim:
            return data
        data = data if is_encoded else self._io.encode(chunk, values_in(chunk, data))
        if not chunk.has_built_in_codec:
            _check_decoded(chunk, self._io.decode(chunk, data))  # Or the owners would be the ones to fail.
        if chunk.segment.keeps_residual:
            self._sent[index] = data
        return data

    def outgoing(self, index: int, data: memoryview) -> memoryview:
        chunk = self._chunks[index]
        is_packed = self._packs and len(data) == chunk.nbytes and _packed_bytes(chunk)
        return packing.pack(data, chunk.dtype.itemsize, self.allocate) if is_packed else data

    def incoming(self, index: int, data: memoryview) -> memoryview:
        chunk = self._chunks[index]
        if len(data) != chunk.nbytes and len(data) == _packed_bytes(chunk):
            data = packing.unpack(data, chunk.count, chunk.dtype.itemsize, self.allocate)
        if chunk.is_verbatim and chunk.segment.rule is not Rule.GATHER:  # The rest must be decoded first.
            self._checked[index] = weakref.ref(_check_verbatim(chunk, data))
        return data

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
        mean = mean_in_place((self._io.decode(chunk, data) for data in inputs), weights)
        if not is_finite(mean):  # If the inputs are, rounding has carried the very largest floats over the edge.
            for data in inputs:
                _check_decoded(chunk, self._io.decode(chunk, data))
        return self._io.encode(chunk, narrow(mean, chunk.dtype))

    def stage(self, index: int, data: memoryview) -> None:
        if self._chunks[index].segment.rule is not Rule.GATHER:
            self._staged[index] = data, (target := self._target(index, data))
            if self._preview and target is not None and index not in self._reader:
                self._preview.add(index, data, target)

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
        self._reader.release()
        if self._preview:
            self._preview.release()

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
        """Do all that can fail between a published chunk and the values that its tensors move towards, if any.

        A chunk that its device will decode stays encoded.
        """
        chunk, sent = self._chunks[index], self._sent.get(index)
        if chunk.is_verbatim:
            checked = self._checked.get(index)
            return data if checked and checked() is data else _check_verbatim(chunk, data)
        if sent is not None and are_identical([sent, data]):
            return None
        if index in self._reader and chunk.device_codec:
            _check_decoded(chunk, self._io.decode(chunk, data))
            return data
        with on_side_streams(self._devices, restores_device=False):
            return self._decode(index, data)

    def _decode(self, index: int, data: memoryview) -> memoryview:
        chunk, sent = self._chunks[index], self._sent.get(index)
        target = _check_decoded(chunk, self._io.decode(chunk, data))
        if sent is not None:
            target = with_residual(target, self._io.own_values(chunk), self._io.decode(chunk, sent))
        return to_bytes(target)

    def _write(self, index: int, target: memoryview) -> None:
        """The round is committed, so if the device has no memory left, the host does its part."""
        chunk = self._chunks[index]
        if index in self._reader and (device := chunk.accelerator):
            with unless_out_of_memory():
                return device_io.write(chunk, device, target, keeps_residual=index in self._sent)
            target = self._decode(index, target) if chunk.device_codec else target
        return self._io.write(chunk, target)

    def _prepare(self, outcome: Outcome) -> Callable[[], None]:
        """Decode what is not staged yet, and return the function that applies it all, which only copies."""
        targets: list[tuple[int, memoryview | None]] = []
        parts: dict[str, list[list[torch.Tensor]]] = {}
        try:
            for index, (chunk, data) in enumerate(zip(self._chunks, outcome.chunks, strict=True)):
                staged, target = self._staged.get(index, (None, None))
                if chunk.segment.rule is Rule.GATHER:
                    row = [values_in(chunk, _check_verbatim(chunk, part)) for part in _split(data)]
                    parts.setdefault(chunk.segment.name, []).append(row)
                elif not (self._is_alone and self._has_read):  # Or the result is our own input.
                    # What is staged may stem from an abandoned attempt.
                    targets.append((index, target if staged is data else self._target(index, data)))
            gathered = {name: [torch.cat(row) for row in zip(*rows, strict=True)] for name, rows in parts.items()}
        except Exception as error:
            raise AveragingError(f"could not decode the round's result: {describe(error)}") from error
        if self._preview:
            self._preview.conclude(outcome.chunks)

        @torch.inference_mode()  # The one mode that may write to any tensor.
        def finish() -> None:
            with on_side_streams(self._devices, restores_device=False):
                for index, target in targets:
                    if target is not None:
                        self._write(index, target)
                Events(self._devices if self._synchronizes else ()).synchronize()
            torch.autograd.graph.increment_version(self._tensors)  # Plain copies into memory pass autograd by.
            self._gathered.update(gathered)

        return finish


def _packed_bytes(chunk: Chunk) -> int | None:
    is_plain = chunk.is_verbatim and chunk.segment.rule is Rule.MEAN
    return packing.packed_bytes(chunk.count, chunk.dtype) if is_plain else None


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
