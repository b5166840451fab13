"""The text to learn: read, made plain UTF-8, and split for training and evaluation."""

import hashlib
import unicodedata
from pathlib import Path

import msgspec

from covey.cli.demo.errors import DemoError
from covey.utils.text import decode_text, reason_for

MIN_BYTES = 10_000
MAX_BYTES = 50_000_000

_PIECES = 40
_HELD_OUT_EVERY = 10


class Corpus(msgspec.Struct, frozen=True):
    file_name: str | None  # None for the built-in text.
    training: bytes
    held_out: bytes

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.training + self.held_out).hexdigest()


def load_corpus(path: Path | None) -> Corpus:
    """Read `path`, or Python's help topics. Held-out pieces come from all over the text."""
    text = _help_topics() if path is None else _read_text(path)
    training: list[bytes] = []
    held_out: list[bytes] = []
    for index in range(_PIECES):
        piece = text[len(text) * index // _PIECES : len(text) * (index + 1) // _PIECES]
        (training if (index + 1) % _HELD_OUT_EVERY else held_out).append(piece)
    return Corpus(None if path is None else path.name, b"".join(training), b"".join(held_out))


def _help_topics() -> bytes:
    try:
        from pydoc_data.topics import topics
    except ImportError:
        raise DemoError("this Python comes without its help topics; pass a text file with --data") from None
    paragraphs = [" ".join(paragraph.split()) for topic in topics.values() for paragraph in topic.split("\n\n")]
    # Only prose, or the model would write mostly margins and table borders.
    prose = [paragraph for paragraph in paragraphs if paragraph.endswith(".")]
    # Topics quote each other, and a repeated paragraph would leak into the held-out text.
    return "\n".join(dict.fromkeys(prose)).encode()


def _read_text(path: Path) -> bytes:
    if not path.name:
        raise DemoError(f"--data {path} is a directory; name a text file")
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)  # A pipe or a device has no size to ask for.
    except OSError as error:
        raise DemoError(f"cannot read --data {path}: {reason_for(error)}. Name a readable text file") from None
    if len(raw) > MAX_BYTES:
        raise DemoError(f"--data {path} is larger than {MAX_BYTES:,} bytes; pass a part of it")
    try:
        text = decode_text(raw)
    except ValueError:
        raise DemoError(f"--data {path} is not plain text; unpack it, or save it as UTF-8") from None
    text = text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n")
    if not text.strip():
        raise DemoError(f"--data {path} is empty; pass at least {MIN_BYTES:,} bytes of text")
    encoded = unicodedata.normalize("NFC", text).encode()
    if len(encoded) < MIN_BYTES:
        raise DemoError(f"--data {path} is too small: it has {len(encoded):,} bytes of text, and needs {MIN_BYTES:,}")
    return encoded
