"""Selectors: codecs that only choose another codec for each tensor."""

import abc
from collections.abc import Iterable, Mapping, Sequence

import torch

from covey.compression.base import CompressionBase, CompressionInfo, SerializedTensor, TensorRole
from covey.compression.floating import NoCompression
from covey.compression.registry import check_is_codec, deserialize_torch_tensor, known_codecs


class AdaptiveCompressionBase(CompressionBase):
    """A selector, which chooses a codec for each tensor from its `CompressionInfo`.

    A subclass writes `choose_compression`, and a `__repr__` if it has settings. Its choice must be the same on every
    peer, and for every part of a tensor. Rounds call the chosen codec directly, and `resolve` returns it.
    """

    @abc.abstractmethod
    def choose_compression(self, info: CompressionInfo) -> CompressionBase:
        """The codec, or another selector, for this tensor."""

    def choices(self) -> Iterable[CompressionBase]:
        """What may be chosen. Only codecs that are neither built in nor registered need be listed."""
        return ()

    def resolve(self, info: CompressionInfo) -> CompressionBase:
        return check_is_codec(f"the choice of {type(self).__name__}", self.choose_compression(info)).resolve(info)

    def compress(self, tensor: torch.Tensor, info: CompressionInfo, allow_inplace: bool = False) -> SerializedTensor:
        codec = self.resolve(info)
        if repr(self._decoder(codec.compression_type)) != repr(codec):
            raise ValueError(f"{type(self).__name__} could not decode {codec!r}; pass that to register_compression")
        return codec.compress(tensor, info, allow_inplace)

    def extract(self, serialized_tensor: SerializedTensor) -> torch.Tensor:
        codec = self._decoder(serialized_tensor.compression)
        return deserialize_torch_tensor(serialized_tensor) if codec is None else codec.extract(serialized_tensor)

    def estimate_compression_ratio(self, info: CompressionInfo) -> float:
        return self.resolve(info).estimate_compression_ratio(info)

    def is_verbatim(self, info: CompressionInfo) -> bool:
        return self.resolve(info).is_verbatim(info)

    def _decoder(self, number: int) -> CompressionBase | None:
        """A message names its codec only by number."""
        own = {repr(codec): codec for codec in concrete_codecs(self) if codec.compression_type == number}
        if len(own) > 1:
            raise ValueError(f"{' and '.join(own)} share compression_type {number}; give each a number of its own")
        return next((codec for codec in [*own.values(), *known_codecs()] if codec.compression_type == number), None)


class SizeAdaptiveCompression(AdaptiveCompressionBase):
    """`less` for tensors of fewer than `threshold` values, and `greater_equal` for the others."""

    def __init__(self, threshold: float, less: CompressionBase, greater_equal: CompressionBase) -> None:
        if not isinstance(threshold, int | float):
            raise TypeError(f"threshold must be a number of values, not {threshold!r}")
        if not threshold >= 0:
            raise ValueError(f"threshold must be at least 0, not {threshold!r}")
        self.threshold = int(threshold) if threshold % 1 == 0 else threshold  # So that 1e3 and 1000 have one repr.
        self.less = check_is_codec("less", less)
        self.greater_equal = check_is_codec("greater_equal", greater_equal)

    def choose_compression(self, info: CompressionInfo) -> CompressionBase:
        return self.less if info.descriptor.numel() < self.threshold else self.greater_equal

    def choices(self) -> Iterable[CompressionBase]:
        return self.less, self.greater_equal

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.threshold}, less={self.less!r}, greater_equal={self.greater_equal!r})"


class RoleAdaptiveCompression(AdaptiveCompressionBase):
    """A codec for each `TensorRole`. Roles without one get `default`, which is exact unless given."""

    def __init__(
        self,
        *,
        activation: CompressionBase | None = None,
        parameter: CompressionBase | None = None,
        gradient: CompressionBase | None = None,
        optimizer: CompressionBase | None = None,
        default: CompressionBase | None = None,
    ) -> None:
        self.default = NoCompression() if default is None else check_is_codec("default", default)
        given = {"activation": activation, "parameter": parameter, "gradient": gradient, "optimizer": optimizer}
        self.role_compressions = {
            TensorRole[name.upper()]: check_is_codec(name, codec) for name, codec in given.items() if codec is not None
        }

    def choose_compression(self, info: CompressionInfo) -> CompressionBase:
        return self.role_compressions.get(info.role, self.default)

    def choices(self) -> Iterable[CompressionBase]:
        return *self.role_compressions.values(), self.default

    def __repr__(self) -> str:
        roles = "".join(f"{role.name.lower()}={codec!r}, " for role, codec in self.role_compressions.items())
        return f"{type(self).__name__}({roles}default={self.default!r})"


class PerTensorCompression(AdaptiveCompressionBase):
    """Takes each tensor's codec from a sequence or a mapping, by `info.key`. A missing key raises `ValueError`."""

    def __init__(
        self,
        tensor_compressions: Sequence[CompressionBase] | Mapping[str, CompressionBase] | Mapping[int, CompressionBase],
    ) -> None:
        pairs: Iterable[tuple[int | str, CompressionBase]]
        if isinstance(tensor_compressions, Mapping):
            pairs = tensor_compressions.items()
        elif isinstance(tensor_compressions, Sequence):
            pairs = enumerate(tensor_compressions)
        else:
            raise TypeError(f"tensor_compressions must be a sequence or mapping of codecs, not {tensor_compressions!r}")
        self.tensor_compressions = {key: check_is_codec(f"tensor_compressions[{key!r}]", codec) for key, codec in pairs}

    def choose_compression(self, info: CompressionInfo) -> CompressionBase:
        if info.key is None or info.key not in self.tensor_compressions:
            keys = [repr(key) for key in self.tensor_compressions]
            shown = ", ".join(keys if len(keys) <= 6 else [*keys[:5], "...", keys[-1]])
            raise ValueError(f"{type(self).__name__} has no codec for the key {info.key!r}; its keys are [{shown}]")
        return self.tensor_compressions[info.key]

    def choices(self) -> Iterable[CompressionBase]:
        return self.tensor_compressions.values()

    def __repr__(self) -> str:
        pairs = sorted(self.tensor_compressions.items(), key=lambda pair: (isinstance(pair[0], str), pair[0]))
        return f"{type(self).__name__}({dict(pairs)!r})"


def concrete_codecs(codec: CompressionBase) -> list[CompressionBase]:
    """The codec itself, or all that a selector lists, however deeply nested."""
    if isinstance(codec, AdaptiveCompressionBase):
        return [concrete for choice in codec.choices() for concrete in concrete_codecs(choice)]
    return [codec]
