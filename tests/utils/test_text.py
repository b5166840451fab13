import gzip
import random
import string

import pytest

from covey.utils.text import decode_text, detect_encoding

ALPHABETS = [
    string.digits,
    string.hexdigits,
    string.punctuation,
    string.ascii_letters + string.digits + "+/=-",
    string.ascii_letters + string.digits + string.punctuation + " \t\n",
    string.ascii_letters + "ï",
    string.ascii_letters + "éüßñ€",
    "бгджзий ",
    "日本語の秘密🔑abc",
]
# Starts that could pass for a binary format, for a 7-bit encoding, or for the declaration of one.
MISLEADING = [
    "MZ",
    "BM",
    "ID3",
    "GIF89a",
    "%PDF-",
    "+/v8",
    "+AGE-",
    "~{<:~}",
    "# coding: cp1252\n",
    "<meta charset=utf-16>",
]
PROSE = "Der Bär aß „Crème brûlée“ für 3 €.\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_short_texts_such_as_secrets_are_never_misread(encoding):
    rng = random.Random(0)
    for _ in range(1500):
        body = "".join(rng.choices(rng.choice(ALPHABETS), k=rng.choice([0, 1, 2, 3, 8, 16, 17, 32, 43, 200])))
        text = rng.choice(["", rng.choice(MISLEADING)]) + body + rng.choice(["", "\n", "\r\n"])
        assert decode_text(text.encode(encoding)) == text


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "cp1252"])
def test_prose_needs_no_mark(encoding):
    assert decode_text(PROSE.encode(encoding)) == PROSE


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_an_accent_far_into_a_file_counts(encoding):
    text = "plain words " * 100_000 + PROSE
    assert decode_text(text.encode(encoding)).endswith(PROSE)


@pytest.mark.parametrize("start", [b"only ASCII so far", "cut inside é".encode()[:-1]])
def test_the_start_of_a_utf8_file_names_utf8(start):
    assert PROSE.encode().decode(detect_encoding(start)) == PROSE


@pytest.mark.parametrize("data", [bytes(100), gzip.compress(PROSE.encode(), mtime=0)], ids=["zeros", "gzip"])
def test_what_is_no_text_is_refused(data):
    with pytest.raises(ValueError, match="not plain text"):
        decode_text(data)
