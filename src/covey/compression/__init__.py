"""Tensors to bytes and back."""

from covey.compression.base import (
    CompressionBase,
    CompressionInfo,
    CompressionType,
    SerializedTensor,
    TensorDescriptor,
    TensorRole,
)
from covey.compression.floating import Float16Compression, NoCompression

__all__ = [
    "CompressionBase",
    "CompressionInfo",
    "CompressionType",
    "Float16Compression",
    "NoCompression",
    "SerializedTensor",
    "TensorDescriptor",
    "TensorRole",
]
