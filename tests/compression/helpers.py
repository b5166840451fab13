"""The codecs under test, and ways to call them."""

import torch

from covey.compression import CompressionInfo, DeviceCodec, NoCompression, TensorRole
from covey.compression.registry import known_codecs

BUILT_IN = known_codecs()
LOSSY = [codec for codec in BUILT_IN if isinstance(codec, DeviceCodec)]


def compress(codec, tensor, key=None, role=TensorRole.UNSPECIFIED):
    return codec.compress(tensor, CompressionInfo.from_tensor(tensor, key, role))


def round_trip(codec, tensor, **info):
    return codec.extract(compress(codec, tensor, **info))


def randn(*size, dtype=torch.float32, seed=0):
    return torch.randn(size, dtype=torch.float64, generator=torch.Generator().manual_seed(seed)).to(dtype)


class Negated(NoCompression):
    """A user's codec, whose bytes no other codec decodes properly."""

    compression_type = 200

    def compress(self, tensor, info, allow_inplace=False):
        return super().compress(-tensor, info)

    def extract(self, serialized_tensor):
        return -super().extract(serialized_tensor)
