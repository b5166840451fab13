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
        return dense_copy(values.reshape(-1)).view(torch.uint8)

    def decode(self, packed: torch.Tensor, size: Size, dtype: torch.dtype) -> torch.Tensor:
        """Return a new tensor on the device of `packed`."""
        shape = _shape(size)
        count, nbytes = math.prod(shape), self._check_packed(packed, 1, shape, dtype)
        if not count:
            return packed.new_empty(shape, dtype=dtype)
        if nbytes == count * dtype.itemsize:
            values = dense_copy(packed).view(dtype)
        else:
            values = self.unpack(aligned(packed), shape, dtype)
        if values.dtype != dtype:
            values = values.to(dtype)
        return values if values.shape == shape else values.reshape(shape)

    def encode_rows(self, rows: torch.Tensor) -> torch.Tensor:
        """Encode each row of a matrix as a flat tensor of its own, and return the bytes as the rows of a new one.

        The built-in codecs take all rows at once, which is much faster for short ones. Others get one after another.
        """
        if rows.dim() != 2:
            raise ValueError(f"rows must be a matrix, not of shape {list(rows.shape)}")
        nbytes = self.encoded_bytes(rows.shape[1], rows.dtype)
        if not rows.numel():
            return rows.new_empty((len(rows), nbytes), dtype=torch.uint8)
        return self.encode(rows[0]).unsqueeze(0) if len(rows) == 1 else self._encode_rows(rows.detach())

    def decode_rows(self, packed: torch.Tensor, count: int, dtype: torch.dtype) -> torch.Tensor:
        """Undo `encode_rows`, for rows of `count` values. Each row of the result is what `decode` gives."""
        self._check_packed(packed, 2, (count,), dtype)
        if not len(packed) * count:
            return packed.new_empty((len(packed), count), dtype=dtype)
        if len(packed) == 1:
            return self.decode(packed[0], count, dtype).unsqueeze(0)
        return self._decode_rows(packed, count, dtype)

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

    def _encode_rows(self, rows: torch.Tensor) -> torch.Tensor:
        return torch.stack([self.encode(row) for row in rows])

    def _decode_rows(self, packed: torch.Tensor, count: int, dtype: torch.dtype) -> torch.Tensor:
        return torch.stack([self.decode(row, count, dtype) for row in packed])

    def _check_packed(self, packed: torch.Tensor, dims: int, shape: tuple[int, ...], dtype: torch.dtype) -> int:
        """Return the length of one tensor's bytes."""
        if packed.dtype != torch.uint8 or packed.dim() != dims:
            kind = "flat tensor" if dims == 1 else "matrix"
            raise ValueError(f"packed must be a {kind} of torch.uint8, not {packed.dtype}{list(packed.shape)}")
        nbytes, given = self.encoded_bytes(shape, dtype), packed.shape[-1]
        if given != nbytes:
            raise ProtocolError(f"{math.prod(shape)} values of {dtype} take {nbytes} bytes in {self!r}, not {given}")
        return nbytes


def on_device(codec: CompressionBase) -> DeviceCodec | None:
    """Return the codec if calling its `encode` and `decode` skips no `compress` or `extract` of a user's."""
    return codec if isinstance(codec, DeviceCodec) and inherits(codec, DeviceCodec, "compress", "extract") else None


def inherits(codec: DeviceCodec, base: type, *methods: str) -> bool:
    """Whether it has overridden none of these methods."""
    return all(getattr(getattr(codec, name), "__func__", None) is getattr(base, name) for name in methods)


def dense_copy(tensor: torch.Tensor) -> torch.Tensor:
    """Its bytes can be viewed as any dtype."""
    return tensor.clone(memory_format=torch.contiguous_format)


def aligned(packed: torch.Tensor) -> torch.Tensor:
    is_dense = packed.is_contiguous() and packed.stride(-1) == 1
    is_aligned = not (packed.data_ptr() % _ALIGNMENT or packed.storage_offset() % _ALIGNMENT)
    return packed if is_dense and is_aligned else dense_copy(packed)


def _shape(size: Size) -> tuple[int, ...]:
    return (size,) if isinstance(size, int) else tuple(size)
