"""`CompressionType` as protobuf presents it."""

from covey import compression
from covey.compression.registry import known_codecs


class _CompressionType:
    def __getattr__(self, name: str) -> compression.CompressionType:
        member: compression.CompressionType = getattr(compression.CompressionType, name)
        return member

    def Value(self, name: str) -> compression.CompressionType:
        if name not in self.keys():
            raise ValueError(f"{name!r} is not a CompressionType; choose from {', '.join(self.keys())}")
        return compression.CompressionType[name]

    def Name(self, number: int) -> str:
        return compression.CompressionType(number).name

    def keys(self) -> list[str]:
        return list(compression.CompressionType.__members__)

    def values(self) -> list[compression.CompressionType]:
        return list(compression.CompressionType)

    def items(self) -> list[tuple[str, compression.CompressionType]]:
        return list(compression.CompressionType.__members__.items())


CompressionType = _CompressionType()


def codec_of(compression_type: int) -> compression.CompressionBase:
    for codec in known_codecs():
        if codec.compression_type == compression_type:
            return codec
    raise ValueError(f"compression_type must be a CompressionType, not {compression_type!r}")
