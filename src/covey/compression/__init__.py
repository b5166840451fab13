"""Tensors to bytes and back."""

from covey.compression.base import (
    CompressionBase,
    CompressionInfo,
    CompressionType,
    SerializedTensor,
    TensorDescriptor,
    TensorRole,
)
from covey.compression.device import DeviceCodec
from covey.compression.floating import BFloat16Compression, Float16Compression, NoCompression

__all__ = [
    "BFloat16Compression",
    "CompressionBase",
    "CompressionInfo",
    "CompressionType",
    "DeviceCodec",
    "Float16Compression",
    "NoCompression",
    "SerializedTensor",
    "TensorDescriptor",
    "TensorRole",
]
