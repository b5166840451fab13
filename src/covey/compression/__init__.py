"""Tensors to bytes and back."""

from covey.compression.adaptive import (
    AdaptiveCompressionBase,
    PerTensorCompression,
    RoleAdaptiveCompression,
    SizeAdaptiveCompression,
)
from covey.compression.base import (
    CompressionBase,
    CompressionInfo,
    CompressionType,
    SerializedTensor,
    TensorDescriptor,
    TensorRole,
)
from covey.compression.blockwise import Blockwise4BitQuantization, BlockwiseQuantization
from covey.compression.device import DeviceCodec
from covey.compression.floating import BFloat16Compression, Float16Compression, NoCompression, ScaledFloat16Compression
from covey.compression.linear import MinMax8BitQuantization, Uniform8BitQuantization
from covey.compression.quantile import Quantile8BitQuantization
from covey.compression.registry import deserialize_torch_tensor, register_compression, serialize_torch_tensor

__all__ = [
    "AdaptiveCompressionBase",
    "BFloat16Compression",
    "Blockwise4BitQuantization",
    "BlockwiseQuantization",
    "CompressionBase",
    "CompressionInfo",
    "CompressionType",
    "DeviceCodec",
    "Float16Compression",
    "MinMax8BitQuantization",
    "NoCompression",
    "PerTensorCompression",
    "Quantile8BitQuantization",
    "RoleAdaptiveCompression",
    "ScaledFloat16Compression",
    "SerializedTensor",
    "SizeAdaptiveCompression",
    "TensorDescriptor",
    "TensorRole",
    "Uniform8BitQuantization",
    "deserialize_torch_tensor",
    "register_compression",
    "serialize_torch_tensor",
]
