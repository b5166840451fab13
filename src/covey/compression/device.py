"""Codecs that work where the tensor is, so that only encoded bytes cross to the host."""

import abc
import math
from collections.abc import Sequence

import torch

from covey.compression.base import CompressionBase, CompressionInfo, SerializedTensor
from covey.compression.raw import from_bytes
from covey.errors import ProtocolError

Size = int | Sequence[int]  # A shape, or the length of a flat tensor.

_ALIGNMENT = 8


class DeviceCodec(CompressionBase):
    """A lossy codec of floating-point tensors, whose encoded size follows from shape and dtype alone.

    A subclass writes `packed_bytes`, `pack` and `unpack`. This class checks lengths and dtypes, and handles empty and
    non-contiguous tensors. The built-in lossy codecs are all of this kind, and have these properties:

    - They refuse integer, boolean and complex tensors with `ValueError`.
    - They send a tensor exactly if they would not shrink it, such as a scalar in 8 bits or bf16 values in 16.
    - They decode finite input to finite output, and non-negative input to non-negative output. A NaN stays NaN. Except
      in the two plain casts, a NaN or an infinity also spoils the values that share its statistics.
    - They compute in fp32, or in fp64 for fp64 tensors, on the tensor's device, and read no value back from it.
    - They give equal bytes for equal tensors, on like hardware with the same number of torch threads.
    """

    @abc.abstractmethod
    def packed_bytes(self, size: tuple[int, ...], dtype: torch.dtype) -> int:
        """The length of what `pack` returns."""

    @abc.abstractmethod
    def pack(self, tensor: torch.Tensor) -> torch.Tensor:
        """Turn a contiguous tensor, which must not be changed, into a new flat uint8 tensor on its device."""

    @abc.abstractmethod
    def unpack(self, packed: torch.Tensor, size: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """Turn aligned bytes of the right length into new values, of any shape and floating-point dtype."""

    def encoded_bytes(self, size: Size, dtype: torch.dtype) -> int:
        """The exact length of what `encode` returns."""
        if not dtype.is_floating_point:
            raise ValueError(f"{type(self).__name__} is lossy, so it refuses a tensor of {dtype}")
        shape = _shape(size)
        count = math.prod(shape)
        return min(self.packed_bytes(shape, dtype), count * dtype.itemsize) if count else 0

    def encode(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return a new flat uint8 tensor on the tensor's device. Equal tensors give equal bytes there."""
        nbytes = self.encoded_bytes(tensor.shape, tensor.dtype)
        values = tensor.detach() if tensor.requires_grad else tensor
        if nbytes < tensor.nbytes:
            return self.pack(values.contiguous())
        return values.new_empty(values.numel()).copy_(values.reshape(-1)).view(torch.uint8)

    def decode(self, packed: torch.Tensor, size: Size, dtype: torch.dtype) -> torch.Tensor:
        """Return a new tensor on the device of `packed`."""
        if packed.dtype != torch.uint8 or packed.dim() != 1:
            raise ValueError(f"packed must be a flat tensor of torch.uint8, not {packed.dtype}{list(packed.shape)}")
        shape, nbytes = _shape(size), self.encoded_bytes(size, dtype)
        count = math.prod(shape)
        if packed.numel() != nbytes:
            raise ProtocolError(f"{count} values of {dtype} take {nbytes} bytes in {self!r}, not {packed.numel()}")
        if not count:
            return packed.new_empty(shape, dtype=dtype)
        is_exact = nbytes == count * dtype.itemsize
        if is_exact or packed.stride(0) != 1 or packed.data_ptr() % _ALIGNMENT or packed.storage_offset() % _ALIGNMENT:
            packed = packed.new_empty(nbytes).copy_(packed)
        values = packed.view(dtype) if is_exact else self.unpack(packed, shape, dtype)
        if values.dtype != dtype:
            values = values.to(dtype)
        return values if values.shape == shape else values.reshape(shape)

    def encode_rows(self, rows: torch.Tensor) -> torch.Tensor:
        """Encode each row of a matrix as a flat tensor of its own, and return the bytes as the rows of a new one."""
        return torch.stack([self.encode(row) for row in rows])

    def decode_rows(self, packed: torch.Tensor, count: int, dtype: torch.dtype) -> torch.Tensor:
        """Undo `encode_rows`, for rows of `count` values."""
        return torch.stack([self.decode(row, count, dtype) for row in packed])

    def encode_in_place(self, tensor: torch.Tensor) -> torch.Tensor:
        """Like `encode`, but it may overwrite the tensor. Clusters call it, so override it to spare them a copy."""
        return self.encode(tensor)

    def decode_into(self, packed: torch.Tensor, out: torch.Tensor) -> None:
        """Like `decode`, but into `out`. Clusters call it, so override it to spare them a copy."""
        out.copy_(self.decode(packed, out.shape, out.dtype))

    def compress(self, tensor: torch.Tensor, info: CompressionInfo, allow_inplace: bool = False) -> SerializedTensor:
        buffer = self.encode(tensor).numpy(force=True).data
        return SerializedTensor(buffer, tuple(tensor.shape), tensor.dtype, tensor.requires_grad, self.compression_type)

    def extract(self, serialized_tensor: SerializedTensor) -> torch.Tensor:
        buffer = memoryview(serialized_tensor.buffer)
        packed = from_bytes(buffer, torch.uint8, buffer.nbytes)
        values = self.decode(packed, serialized_tensor.size, serialized_tensor.dtype)
        return values.requires_grad_() if serialized_tensor.requires_grad else values

    def estimate_compression_ratio(self, info: CompressionInfo) -> float:
        tensor = info.descriptor
        nbytes = self.encoded_bytes(tensor.size, tensor.dtype)
        return nbytes / (tensor.numel() * tensor.dtype.itemsize) if nbytes else 1.0

    def is_verbatim(self, info: CompressionInfo) -> bool:
        if on_device(self) is None:  # A subclass expects its methods to be called.
            return False
        return not info.descriptor.dtype.is_floating_point or self.estimate_compression_ratio(info) >= 1


def on_device(codec: CompressionBase) -> DeviceCodec | None:
    """Return the codec if calling its `encode` and `decode` skips no `compress` or `extract` of a user's."""
    if (
        isinstance(codec, DeviceCodec)
        and getattr(codec.compress, "__func__", None) is DeviceCodec.compress
        and getattr(codec.extract, "__func__", None) is DeviceCodec.extract
    ):
        return codec
    return None


def _shape(size: Size) -> tuple[int, ...]:
    return (size,) if isinstance(size, int) else tuple(size)
