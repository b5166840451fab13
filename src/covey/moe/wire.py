"""The calls between clients and servers. A message lists its tensors, and their bytes follow it in pieces."""

import enum
import math
from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
import torch

from covey.compression import CompressionType, SerializedTensor, deserialize_torch_tensor, serialize_torch_tensor
from covey.compression.device import DeviceCodec, on_device
from covey.compression.raw import from_bytes, parse_dtype, to_bytes
from covey.compression.registry import known_codecs
from covey.errors import ProtocolError
from covey.moe.schema import BatchTensorDescriptor, Schema
from covey.net import Method, Stream
from covey.net.frames import Count, Message, Name, Token
from covey.tensors.devices import unless_out_of_memory
from covey.tensors.nested import leaves_of, map_leaves
from covey.tensors.norms import FiniteCheck, is_finite
from covey.tensors.transfer import fetch
from covey.utils.serialization import pack, unpack
from covey.utils.text import describe, printable

MOST_JOBS = 4096
MOST_ANSWER_BYTES = 4 << 30
SEEDS = 1 << 32

_PIECE_BYTES = 1 << 20
_CODEC_OVERHEAD_BYTES = 1 << 16


class Task(enum.IntEnum):
    FORWARD = 0
    BACKWARD = 1
    GRADIENTS = 2  # A backward pass that leaves the expert as it is.


class Form(msgspec.Struct, array_like=True):
    dtype: Name
    size: Annotated[tuple[Annotated[int, msgspec.Meta(ge=0, lt=1 << 40)], ...], msgspec.Meta(max_length=32)]
    codec: Count
    nbytes: Count

    def described(self) -> tuple[tuple[int, ...], torch.dtype]:
        return self.size, parse_dtype(self.dtype)

    def memory(self) -> int:
        """What it takes at most, encoded or decoded."""
        decoded = math.prod(max(n, 1) for n in self.size) * parse_dtype(self.dtype).itemsize
        if self.nbytes > decoded + _CODEC_OVERHEAD_BYTES:
            raise ProtocolError("a tensor has more bytes than its shape needs")
        return max(decoded, self.nbytes)


class Draws(msgspec.Struct, array_like=True):
    """A pass's random numbers: their seed, and once it has run, a digest of where it left the generators."""

    seed: Annotated[int, msgspec.Meta(ge=0, lt=SEEDS)]
    end: Annotated[int, msgspec.Meta(ge=0)] | None = None


class Job(msgspec.Struct, array_like=True):
    uid: Name
    task: Task
    forms: list[Form]  # The inputs; and for a backward pass, then the gradients of the floating-point outputs.
    draws: Draws | None = None


class Request(Message):
    jobs: Annotated[list[Job], msgspec.Meta(max_length=MOST_JOBS)]


class Answer(Message):
    """Each job has one, in the order in which they end."""

    job: Count
    forms: list[Form] = msgspec.field(default_factory=list)
    error: str | None = None
    is_absent: bool = False  # The expert is not here, so another server may do.
    draws: Draws | None = None  # Those of a forward pass, for its backward pass to repeat.
    warning: str | None = None  # Why a backward pass that has results did not update the expert.


class Piece(Message):
    data: memoryview


class Description(Message):
    """What a server says of an expert. Replicas of one `lineage` began with the same weights."""

    schemas: bytes
    lineage: Token
    updates: Count
    is_random: bool = False


CALL: Method[Any, Any] = Method("covey.moe.call", Request | Piece, Answer | Piece, bulk=True)  # type: ignore[arg-type]
DESCRIBE: Method[str, Description | None] = Method("covey.moe.describe", str, Description | None)  # type: ignore[arg-type]


def encode_tensor(tensor: torch.Tensor, codec: int = CompressionType.NONE) -> SerializedTensor:
    """It may share the tensor's memory. NaN and infinity travel exactly, so that the other side can refuse them."""
    tensor = tensor.detach()
    if codec and tensor.is_floating_point() and tensor.numel() and is_finite(tensor):
        return serialize_torch_tensor(tensor, codec)
    return SerializedTensor(to_bytes(tensor), tuple(tensor.shape), tensor.dtype)


def encode_tensors(tensors: Sequence[torch.Tensor], codecs: Sequence[int]) -> list[SerializedTensor]:
    """Like `encode_tensor` for each. A device runs the codecs itself, and is waited for once for them all."""
    if any(codecs) and not all(tensor.is_cpu for tensor in tensors):
        with unless_out_of_memory():  # The expert may have stepped already, so its caller should get an answer.
            if encoded := _encode_on_device(tensors, codecs):
                return encoded
    return [encode_tensor(tensor, codec) for tensor, codec in zip(fetch(tensors), codecs, strict=True)]


def _encode_on_device(tensors: Sequence[torch.Tensor], numbers: Sequence[int]) -> list[SerializedTensor] | None:
    """None if a value is not finite."""
    known = {codec.compression_type: on_device(codec) for codec in known_codecs()}
    codecs: list[DeviceCodec | None] = [
        known.get(number) if tensor.is_floating_point() else None
        for tensor, number in zip(tensors, numbers, strict=True)
    ]
    pairs = list(zip(tensors, codecs, strict=True))
    check = FiniteCheck(tensor for tensor, codec in pairs if codec)
    arrived = list(fetch(codec.encode(tensor) if codec else tensor for tensor, codec in pairs))
    if not check.get():
        return None
    return [
        SerializedTensor(to_bytes(own), tuple(tensor.shape), tensor.dtype, False, number)
        if codec
        else encode_tensor(own, number)
        for (tensor, codec), own, number in zip(pairs, arrived, numbers, strict=True)
    ]


def decode_tensor(encoded: SerializedTensor) -> torch.Tensor:
    if not encoded.compression:
        return from_bytes(encoded.buffer, encoded.dtype, encoded.numel()).view(encoded.size)
    try:
        return deserialize_torch_tensor(encoded)
    except (RuntimeError, ValueError, TypeError) as error:
        raise ProtocolError(f"a tensor cannot be decoded: {describe(error)}") from None


def forms_of(tensors: Sequence[SerializedTensor]) -> list[Form]:
    return [Form(str(t.dtype), t.size, int(t.compression), memoryview(t.buffer).nbytes) for t in tensors]


async def send_tensors(stream: Stream[Any, Any], tensors: Sequence[SerializedTensor]) -> None:
    for tensor in tensors:
        data = memoryview(tensor.buffer)
        for start in range(0, data.nbytes, _PIECE_BYTES):
            await stream.send(Piece(data.cast("B")[start : start + _PIECE_BYTES]))


async def receive_tensors(stream: Stream[Any, Any], forms: Sequence[Form]) -> list[SerializedTensor]:
    """The caller has made sure that they are not too large."""
    tensors = []
    for form in forms:
        buffer, filled = torch.empty(form.nbytes, dtype=torch.uint8, device="cpu").numpy().data, 0
        while filled < form.nbytes:
            data = (await expect(stream, Piece)).data
            if not 0 < len(data) <= form.nbytes - filled:
                raise ProtocolError("a tensor's pieces do not add up to its size")
            buffer[filled : (filled := filled + len(data))] = data
        tensors.append(SerializedTensor(buffer, *form.described(), False, form.codec))
    return tensors


async def expect(stream: Stream[Any, Any], kind: type[Any]) -> Any:
    if not isinstance(message := await stream.receive(), kind):
        raise ProtocolError(f"peer {stream.peer_id} sent {type(message).__name__} in place of {kind.__name__}")
    return message


def pack_schemas(inputs: Schema, outputs: Schema) -> bytes:
    trees = inputs.tree, outputs.tree
    leaves = [[leaf.instance_size, str(leaf.dtype), int(leaf.compression)] for leaf in leaves_of(trees)]
    return pack([map_leaves(lambda _: None, trees), leaves])


def unpack_schemas(data: bytes) -> tuple[Schema, Schema]:
    try:
        outline, leaves = unpack(data)
        listed = iter(msgspec.convert(leaves, list[tuple[tuple[Count | None, ...], str, Count]]))

        def descriptor(_: object) -> BatchTensorDescriptor:
            size, dtype, codec = next(listed)
            return BatchTensorDescriptor(size, dtype=parse_dtype(dtype), compression=codec)

        inputs, outputs = map_leaves(descriptor, outline)
        return Schema(inputs, "input"), Schema(outputs, "output")
    except (ValueError, TypeError, StopIteration, msgspec.ValidationError) as error:
        raise ProtocolError(f"an expert's schema is malformed: {printable(describe(error), 200)}") from None
