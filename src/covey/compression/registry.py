"""The codecs that a receiver can find by itself, and serialising with them."""

import threading

import torch

from covey.compression.base import CompressionBase, CompressionInfo, CompressionType, SerializedTensor
from covey.compression.blockwise import Blockwise4BitQuantization, BlockwiseQuantization
from covey.compression.floating import BFloat16Compression, Float16Compression, NoCompression, ScaledFloat16Compression
from covey.compression.linear import MinMax8BitQuantization, Uniform8BitQuantization
from covey.compression.quantile import Quantile8BitQuantization
from covey.errors import ProtocolError

_FIRST_USER_TYPE = 128

_lock = threading.Lock()
_codecs: dict[int, CompressionBase] = {
    codec.compression_type: codec
    for codec in (
        NoCompression(),
        ScaledFloat16Compression(),
        Float16Compression(),
        Quantile8BitQuantization(),
        Uniform8BitQuantization(),
        BlockwiseQuantization(),
        BFloat16Compression(),
        MinMax8BitQuantization(),
        Blockwise4BitQuantization(),
    )
}


def register_compression(codec: CompressionBase) -> None:
    """Let this process decode what `codec` encodes. Its `compression_type` and its `repr` must be its own.

    Numbers from 128 are free for your codecs. Rounds need no registration. `serialize_torch_tensor` does, and so does a
    peer that downloads a state whose codec is not part of its own `state_compression`.
    """
    number = check_is_codec("codec", codec).compression_type
    if not isinstance(number, int) or number < _FIRST_USER_TYPE:
        raise ValueError(f"{codec!r} needs a compression_type of its own, {_FIRST_USER_TYPE} or more, not {number!r}")
    with _lock:
        for taken, other in _codecs.items():
            if (taken == number) != (repr(other) == repr(codec)):
                raise ValueError(f"{codec!r} cannot be compression_type {number}: {other!r} is registered as {taken}")
        _codecs[number] = codec


def known_codecs() -> list[CompressionBase]:
    with _lock:
        return list(_codecs.values())


def check_is_codec(name: str, codec: object) -> CompressionBase:
    if not isinstance(codec, CompressionBase):
        raise TypeError(f"{name} must be a codec such as Float16Compression(), not {codec!r}")
    return codec


def serialize_torch_tensor(
    tensor: torch.Tensor,
    compression_type: int = CompressionType.NONE,
    info: CompressionInfo | None = None,
    allow_inplace: bool = False,
) -> SerializedTensor:
    """Encode with a built-in or registered codec. If `allow_inplace`, the result may change or share the tensor."""
    if compression_type not in _codecs:
        raise ValueError(f"compression_type must be a CompressionType or a registered number, not {compression_type!r}")
    return _codecs[compression_type].compress(tensor, info or CompressionInfo.from_tensor(tensor), allow_inplace)


def deserialize_torch_tensor(serialized_tensor: SerializedTensor) -> torch.Tensor:
    """Decode to a CPU tensor with the original's shape, dtype and `requires_grad`.

    There is no checksum, so a buffer of the right length always decodes, possibly to NaN.

    Raises:
        ProtocolError: The buffer has the wrong length, or its codec is unknown.
    """
    number = serialized_tensor.compression
    if number not in _codecs:
        raise ProtocolError(f"no codec here has compression_type {number!r}; pass the sender's to register_compression")
    return _codecs[number].extract(serialized_tensor)
