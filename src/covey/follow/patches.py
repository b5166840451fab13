"""Lossless patches between two blocks of bytes, of which few 16-bit words differ.

A patch has the gaps between the changed words, and how far each has moved as a whole number. Those are mostly small,
so their bytes are compressed in planes: first all the lowest, and then all the next.
"""

import zlib

import numpy as np

from covey.errors import ProtocolError

_WORD, _GAP = np.dtype("<u2"), np.dtype("<u4")
_BYTES_FOR_A_WORD = _WORD.itemsize + _GAP.itemsize
_DENSEST = 4  # With more than one word in this many, a patch would save too little for its time.


def make_patch(old: memoryview, new: memoryview) -> bytes | None:
    """It is empty if they are equal, and None if they differ too much."""
    before, after = np.frombuffer(old, _WORD), np.frombuffer(new, _WORD)
    has_changed = before != after
    if not (count := np.count_nonzero(has_changed)):
        return b""
    if count * _DENSEST > len(before):
        return None
    places = np.flatnonzero(has_changed)
    steps = (after[places] - before[places]).view("<i2")
    folded = ((steps << 1) ^ (steps >> 15)).astype(_WORD)  # 0, -1, 1, -2 become 0, 1, 2, 3.
    compressor, parts = zlib.compressobj(1, strategy=zlib.Z_RLE), []
    for numbers in (np.diff(places, prepend=0).astype(_GAP), folded):
        for plane in numbers.view(np.uint8).reshape(count, -1).T:
            parts += [compressor.compress(plane.tobytes()), compressor.flush(zlib.Z_BLOCK)]
    return b"".join([*parts, compressor.flush()])


def apply_patch(patch: bytes, block: bytearray) -> None:
    """Raise `ProtocolError` if it is no patch for a block of this size."""
    words = np.frombuffer(block, _WORD)
    try:
        data = zlib.decompressobj().decompress(patch, _BYTES_FOR_A_WORD * len(words))
        planes = np.frombuffer(data, np.uint8).reshape(_BYTES_FOR_A_WORD, -1)
        gaps, folded = (np.ascontiguousarray(own.T) for own in np.split(planes, [_GAP.itemsize]))
        steps = folded.view(_WORD).ravel()
        words[np.cumsum(gaps.view(_GAP), dtype=np.int64)] += (steps >> 1) ^ -(steps & 1)
    except (zlib.error, ValueError, IndexError):
        raise ProtocolError("its patch is damaged") from None
