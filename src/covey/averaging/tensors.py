"""Torch tensors as the data of a round."""

import contextlib
import functools
from collections.abc import AsyncIterator, Callable, Iterator, Sequence

import numpy as np
import torch

from covey.averaging.attempt import WINDOW_BYTES
from covey.averaging.group import Group
from covey.averaging.layout import Chunk, Rule, Segment, choose_chunk_bytes, cut, views_of
from covey.averaging.lock import TensorLock
from covey.averaging.pool import BufferPool
from covey.averaging.reduction import NUMPY_FLOATS, are_identical, is_finite, is_finite_array, weighted_mean, widen
from covey.averaging.terms import Terms
from covey.averaging.workload import NO_BYTES, Outcome
from covey.compression import CompressionInfo, SerializedTensor, TensorDescriptor
from covey.compression.raw import from_bytes, to_bytes
from covey.errors import AveragingError, NonFiniteError, ProtocolError
from covey.utils.runtime import in_worker
from covey.utils.tasks import uninterrupted
from covey.utils.text import describe

_QUICK_APPLY_BYTES = 1 << 20


def describe_tensor(tensor: torch.Tensor | TensorDescriptor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"


def label(segment: Segment, index: int) -> str:
    key = segment.infos[index].key
    return f"{segment.name} {index if key is None else key}"


class TensorWorkload:
    """A `Workload` that reads chunks straight from the tensors' memory where it can."""

    def __init__(self, chunks: list[Chunk], pool: BufferPool) -> None:
        self.chunks = chunks
        self.costs = [chunk.nbytes for chunk in chunks]
        self.allocate = pool.allocate
        self._memory: dict[int, memoryview | None] = {}

    def forget_memory(self) -> None:
        """The caller may give a tensor other storage between rounds."""
        self._memory = {}

    @property
    def is_quick(self) -> bool:
        segments = {chunk.segment for chunk in self.chunks}
        on_cpu = all(tensor.is_cpu for segment in segments for tensor in segment.tensors)
        return on_cpu and not any(chunk.info for chunk in self.chunks)

    def read(self, index: int, weight: float) -> memoryview:
        chunk = self.chunks[index]
        if not chunk.count or (weight == 0 and chunk.segment.rule is not Rule.GATHER):
            return NO_BYTES
        buffer = self._collect(chunk)
        kind = NUMPY_FLOATS.get(chunk.dtype)
        if not (is_finite_array(np.frombuffer(buffer, kind)) if kind else is_finite(_values(chunk, buffer))):
            tensors = chunk.segment.tensors
            culprit = next((piece.tensor for piece in chunk.pieces if not is_finite(tensors[piece.tensor])), 0)
            raise NonFiniteError(f"{label(chunk.segment, culprit)} holds NaN or infinity, so this peer was left out")
        if chunk.info:
            buffer = self._encode(chunk, _values(chunk, buffer))
            _check_decoded(chunk, self.decode(chunk, buffer))  # Or the owners would be the ones to fail.
        return buffer

    def reduce(self, index: int, inputs: Sequence[memoryview], weights: Sequence[float]) -> memoryview:
        chunk = self.chunks[index]
        if chunk.segment.rule is Rule.GATHER:
            return memoryview(b"".join(part for data in inputs for part in (len(data).to_bytes(8), data)))
        inputs = [data for data, weight in zip(inputs, weights, strict=True) if weight]
        if not inputs or not chunk.count:
            return NO_BYTES
        if are_identical(inputs):  # Exact, and the difference that a lossy round applies is then zero.
            buffer = self.allocate(len(inputs[0]))
            buffer[:] = inputs[0]  # A copy, since our own input is the tensor itself.
            return buffer
        buffer, weights = self.allocate(chunk.nbytes), [weight for weight in weights if weight]
        kind, segment = NUMPY_FLOATS.get(chunk.dtype), chunk.segment
        if kind and segment.rule is Rule.MEAN and not chunk.info:  # The usual case needs no call into torch.
            arrays = [np.frombuffer(_check_size(chunk, data), kind) for data in inputs]
            weighted_mean(arrays, weights, np.frombuffer(buffer, kind), segment.keeps_agreed)
            return buffer
        decoded, result = [self.decode(chunk, data) for data in inputs], _values(chunk, buffer)
        if segment.rule is Rule.MAXIMUM:
            result.copy_(functools.reduce(torch.maximum, decoded))
        else:
            mean = widen(result)
            weighted_mean([widen(values).numpy() for values in decoded], weights, mean.numpy(), segment.keeps_agreed)
            result.copy_(mean)
        return self._encode(chunk, _check_decoded(chunk, result)) if chunk.info else buffer

    def decode(self, chunk: Chunk, data: memoryview) -> torch.Tensor:
        if chunk.info is None:
            return from_bytes(data, chunk.dtype, chunk.count)
        codec = chunk.segment.codec
        values = codec.extract(SerializedTensor(data, (chunk.count,), chunk.dtype, False, codec.compression_type))
        if values.numel() != chunk.count:
            raise ValueError(f"{codec!r} returned {values.numel()} values in place of {chunk.count}")
        return values.detach().to("cpu", chunk.dtype).reshape(-1)

    def prepare(self, index: int, data: memoryview, weight: float) -> torch.Tensor:
        """Do all that can fail on the way from a published chunk to the values that tensors move towards."""
        chunk = self.chunks[index]
        published = self.decode(chunk, data)
        if chunk.info is None:
            return published
        _check_decoded(chunk, published)
        target = _values(chunk, self.allocate(chunk.nbytes))
        if chunk.segment.keeps_residual and weight:
            own = _values(chunk, self._collect(chunk))
            sent = self.decode(chunk, self._encode(chunk, own))
            return target.copy_(widen(own) + (widen(published) - widen(sent)))
        return target.copy_(published)

    def write(self, index: int, values: torch.Tensor) -> None:
        alpha = self.chunks[index].segment.alpha
        for view, part in self._pair(self.chunks[index], values):
            if alpha == 1:
                view.copy_(part)
            else:
                view.copy_(torch.lerp(widen(view), widen(part.to(view.device)), alpha))

    def _pair(self, chunk: Chunk, flat: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Match the views that make up a chunk with their places in its flat values."""
        offset = 0
        for piece in chunk.pieces:
            for view in views_of(chunk.segment.tensors[piece.tensor].detach(), piece.start, piece.stop):
                yield view, flat[offset : offset + view.numel()].view(view.shape)
                offset += view.numel()

    def _collect(self, chunk: Chunk) -> memoryview:
        """Return a chunk's bytes: the tensor's own memory, if they lie there in one piece."""
        size, parts = chunk.dtype.itemsize, []
        for piece in chunk.pieces:
            if memory := self._memory_of(chunk.segment.tensors[piece.tensor]):
                parts.append(memory[piece.start * size : piece.stop * size])
        if len(parts) == len(chunk.pieces) == 1:
            return parts[0]
        buffer = self.allocate(chunk.nbytes)
        if len(parts) == len(chunk.pieces):
            np.concatenate(parts, out=np.frombuffer(buffer, np.uint8))
        else:
            for view, part in self._pair(chunk, _values(chunk, buffer)):
                part.copy_(view)
        return buffer

    def _memory_of(self, tensor: torch.Tensor) -> memoryview | None:
        """Looked up once a round, since each call into torch is slow when the data has just swept the caches."""
        if id(tensor) not in self._memory:
            self._memory[id(tensor)] = to_bytes(tensor) if tensor.is_cpu and tensor.is_contiguous() else None
        return self._memory[id(tensor)]

    @staticmethod
    def _encode(chunk: Chunk, values: torch.Tensor) -> memoryview:
        info = chunk.info or CompressionInfo.from_tensor(values)
        return memoryview(chunk.segment.codec.compress(values, info).buffer).cast("B")


class TensorSource:
    """A `Source` whose tensors are updated in place. All-gather segments arrive in `gathered` instead."""

    def __init__(self, segments: Sequence[Segment]) -> None:
        self.segments = segments
        self.lock = TensorLock()
        self.gathered: dict[str, list[torch.Tensor]] = {}  # For each segment, every contributor's flat values.
        self._workload: tuple[tuple[int, int], TensorWorkload] | None = None
        self._nbytes = sum(tensor.nbytes for segment in segments for tensor in segment.tensors)
        self._pool = BufferPool(spare_bytes=self._nbytes * 3 // 2 + 2 * WINDOW_BYTES)

    @property
    def terms(self) -> Terms:
        """What another member must have in common with this one."""
        terms = []
        for segment in self.segments:
            terms += [
                (f"{segment.name} {index}", describe_tensor(info.descriptor))
                for index, info in enumerate(segment.infos)
            ]
            terms += [
                (f"the {segment.name} codec", repr(segment.codec)),
                (f"the {segment.name} rule", segment.rule.value),
            ]
        return terms

    def check_unchanged(self) -> None:
        """Refuse tensors that were resized or cast since the others were told their shapes."""
        for segment in self.segments:
            for index, (tensor, info) in enumerate(zip(segment.tensors, segment.infos, strict=True)):
                if tensor.shape != info.descriptor.size or tensor.dtype != info.descriptor.dtype:
                    now = describe_tensor(tensor)
                    raise ValueError(
                        f"{label(segment, index)} was {describe_tensor(info.descriptor)} and has become {now}"
                    )

    def wait_for_devices(self) -> None:
        """On the caller's thread: let the kernels that write our tensors finish, since workers use other streams."""
        for device in {tensor.device for segment in self.segments for tensor in segment.tensors if tensor.is_cuda}:
            torch.cuda.current_stream(device).synchronize()

    def workload(self, group: Group) -> TensorWorkload:
        key = (choose_chunk_bytes(group, self._nbytes), len(group.seats))
        if self._workload is None or self._workload[0] != key:
            if self._workload and self._workload[0][0] != key[0]:
                self._pool.clear()
            self._workload = (key, TensorWorkload(cut(self.segments, *key), self._pool))
        return self._workload[1]

    @contextlib.asynccontextmanager
    async def locked(self) -> AsyncIterator[None]:
        async with self.lock.held_by_round():
            try:
                yield
            finally:
                if self._workload:
                    self._workload[1].forget_memory()

    async def apply(self, outcome: Outcome, weight: float, commit: Callable[[], object]) -> None:
        workload = self.workload(outcome.group)
        if self._nbytes <= _QUICK_APPLY_BYTES and workload.is_quick:
            write = self._prepare(workload, outcome, weight)
            commit()
            write()
        else:
            write = await in_worker(self._prepare, workload, outcome, weight)
            commit()
            await uninterrupted(in_worker(write))

    def release(self) -> None:
        self._pool.clear()

    def _prepare(self, workload: TensorWorkload, outcome: Outcome, weight: float) -> Callable[[], None]:
        """Decode everything, and return the function that applies it, which only copies."""
        updates: list[tuple[int, torch.Tensor]] = []
        parts: dict[str, list[list[torch.Tensor]]] = {}
        try:
            for index, (chunk, data) in enumerate(zip(workload.chunks, outcome.chunks, strict=True)):
                if chunk.segment.rule is Rule.GATHER:
                    parts.setdefault(chunk.segment.name, []).append(
                        [workload.decode(chunk, part) for part in _split(data)]
                    )
                else:
                    updates.append((index, workload.prepare(index, data, weight)))
            gathered = {name: [torch.cat(row) for row in zip(*rows, strict=True)] for name, rows in parts.items()}
        except Exception as error:
            raise AveragingError(f"could not decode the round's result: {describe(error)}") from error

        @torch.inference_mode()  # The one mode that may write to any tensor.
        def write() -> None:
            for index, values in updates:
                workload.write(index, values)
            self.gathered = gathered
            self.wait_for_devices()

        return write


def _values(chunk: Chunk, buffer: memoryview) -> torch.Tensor:
    return from_bytes(buffer, chunk.dtype, chunk.count)


def _check_size(chunk: Chunk, data: memoryview) -> memoryview:
    if len(data) != chunk.nbytes:
        raise ProtocolError(f"a member sent {len(data)} bytes for a chunk of {chunk.nbytes}")
    return data


def _check_decoded(chunk: Chunk, values: torch.Tensor) -> torch.Tensor:
    """Inputs were finite when they were read, so only a codec can have spoilt them since."""
    if not is_finite(values):
        raise ValueError(f"{chunk.segment.codec!r} turned finite values into NaN or infinity")
    return values


def _split(data: memoryview) -> Iterator[memoryview]:
    while data:
        end = 8 + int.from_bytes(data[:8])
        yield memoryview(bytearray(data[8:end]))
        data = data[end:]
