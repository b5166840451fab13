"""The interface of a codec."""

import abc
import dataclasses
import enum
import math
from typing import Self

import torch


class CompressionType(enum.IntEnum):
    """The number by which a `SerializedTensor` names its built-in codec."""

    NONE = 0
    MEANSTD_16BIT = 1
    FLOAT16 = 2
    QUANTILE_8BIT = 3
    UNIFORM_8BIT = 4
    BLOCKWISE_8BIT = 5
    BFLOAT16 = 6
    MINMAX_8BIT = 7
    BLOCKWISE_4BIT = 8


class TensorRole(enum.Enum):
    """What a tensor is for, by which `RoleAdaptiveCompression` chooses its codec."""

    ACTIVATION = enum.auto()
    PARAMETER = enum.auto()
    GRADIENT = enum.auto()
    OPTIMIZER = enum.auto()
    UNSPECIFIED = enum.auto()


@dataclasses.dataclass(frozen=True)
class TensorDescriptor:
    """A tensor without its values."""

    size: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool = False

    @classmethod
    def from_tensor(cls, tensor: torch.Tensor) -> Self:
        return cls(tuple(tensor.shape), tensor.dtype, tensor.requires_grad)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.size

    def numel(self) -> int:
        return math.prod(self.size)


@dataclasses.dataclass(frozen=True)
class CompressionInfo:
    """What a codec may know about a whole tensor, even while it is given one part of it."""

    key: int | str | None
    descriptor: TensorDescriptor
    role: TensorRole = TensorRole.UNSPECIFIED
    part_index: int = 0
    part_size: int | None = None

    @classmethod
    def from_tensor(
        cls, tensor: torch.Tensor, key: int | str | None = None, role: TensorRole = TensorRole.UNSPECIFIED
    ) -> Self:
        return cls(key, TensorDescriptor.from_tensor(tensor), role)

    def get_part(self, part_index: int, part_size: int | None) -> Self:
        return dataclasses.replace(self, part_index=part_index, part_size=part_size)


@dataclasses.dataclass(frozen=True)
class SerializedTensor:
    """An encoded tensor. In a round only `buffer` travels, since every member knows the rest."""

    buffer: bytes | memoryview
    size: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool = False
    compression: int = CompressionType.NONE

    def numel(self) -> int:
        return math.prod(self.size)


class CompressionBase(abc.ABC):
    """A codec, which turns a tensor into bytes and back.

    A subclass writes `compress`, `extract` and `estimate_compression_ratio`. They may be called from several threads at
    once. Peers compare the codec's `repr`, so that must show every setting.
    """

    compression_type: int = CompressionType.NONE

    @abc.abstractmethod
    def compress(self, tensor: torch.Tensor, info: CompressionInfo, allow_inplace: bool = False) -> SerializedTensor:
        """Encode `tensor`, which may be overwritten only if `allow_inplace`."""

    @abc.abstractmethod
    def extract(self, serialized_tensor: SerializedTensor) -> torch.Tensor:
        """Decode to a CPU tensor of the original shape and dtype."""

    @abc.abstractmethod
    def estimate_compression_ratio(self, info: CompressionInfo) -> float:
        """The encoded size over the original size."""

    def is_verbatim(self, info: CompressionInfo) -> bool:
        """Whether this tensor's encoding is its own memory, so that rounds may skip the codec and its copies."""
        return False

    def resolve(self, info: CompressionInfo) -> "CompressionBase":
        """The codec that encodes this tensor: this one, unless it only chooses among others."""
        return self

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"
