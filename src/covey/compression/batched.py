"""Codecs that work along the last axis, so that the same code encodes one flat tensor or all rows of a matrix."""

import abc
from collections.abc import Callable

import torch

from covey.compression.device import DeviceCodec, aligned, dense_copy, inherits

# A CPU takes this many values at a time, so that the temporaries stay in its cache.
_CPU_BATCH = 1 << 17


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of a codec's arithmetic, and of its header."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def read_header(packed: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The floats in these bytes. A matrix is copied, since only its first row is sure to be aligned."""
    return (packed if packed.dim() == 1 else dense_copy(packed)).view(working_dtype(dtype))


class BatchedCodec(DeviceCodec):
    _has_temporaries = True

    @abc.abstractmethod
    def _pack(self, values: torch.Tensor, size: tuple[int, ...]) -> torch.Tensor:
        """As `pack`. The last axis holds a tensor of shape `size`, and becomes its bytes."""

    @abc.abstractmethod
    def _unpack(self, packed: torch.Tensor, size: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """Undo `_pack`, into any floating-point dtype."""

    def pack(self, tensor: torch.Tensor) -> torch.Tensor:
        # Even a call into torch that does nothing shows in the time of a small chunk, hence the condition.
        return self._pack(tensor if tensor.dim() == 1 else tensor.view(-1), tensor.shape)

    def unpack(self, packed: torch.Tensor, size: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return self._unpack(packed, size, dtype)

    def _encode_rows(self, rows: torch.Tensor) -> torch.Tensor:
        if not inherits(self, BatchedCodec, "encode", "pack"):
            return super()._encode_rows(rows)
        count = rows.shape[1]
        if self._is_exact(count, rows.dtype):
            return dense_copy(rows).view(torch.uint8)
        nbytes = self.encoded_bytes(count, rows.dtype)
        return self._in_batches(lambda batch: self._pack(batch.contiguous(), (count,)), rows, nbytes, torch.uint8)

    def _decode_rows(self, packed: torch.Tensor, count: int, dtype: torch.dtype) -> torch.Tensor:
        if not inherits(self, BatchedCodec, "decode", "unpack"):
            return super()._decode_rows(packed, count, dtype)
        if self._is_exact(count, dtype):
            return dense_copy(packed).view(dtype)
        return self._in_batches(lambda batch: self._unpack(batch, (count,), dtype), aligned(packed), count, dtype)

    def _is_exact(self, count: int, dtype: torch.dtype) -> bool:
        return self.encoded_bytes(count, dtype) == count * dtype.itemsize

    def _in_batches(
        self, convert: Callable[[torch.Tensor], torch.Tensor], rows: torch.Tensor, width: int, dtype: torch.dtype
    ) -> torch.Tensor:
        """Convert rows to `width` elements of `dtype` each. An accelerator takes them all at once."""
        step = max(_CPU_BATCH // max(width, rows.shape[1]), 1)
        if not (rows.is_cpu and self._has_temporaries) or len(rows) <= step:
            return convert(rows).to(dtype).contiguous()
        result = rows.new_empty((len(rows), width), dtype=dtype)
        for part, batch in zip(torch.split(result, step), torch.split(rows, step), strict=True):
            part.copy_(convert(batch))
        return result
