import collections
import contextlib
import enum

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from covey.errors import LimitError, ProtocolError
from covey.utils.serialization import MAX_DEPTH, pack, unpack
from tests.utils.strategies import damaged

atoms = st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats() | st.text() | st.binary()
values = st.recursive(
    atoms,
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(atoms | st.tuples(atoms), inner),
    max_leaves=8,
)


@given(values)
def test_values_keep_their_types(value):
    assert repr(unpack(pack(value))) == repr(value)


def test_plain_data_is_standard_msgpack():
    assert pack({"a": [1, None, b"b"]}) == bytes.fromhex("81 a161 93 01 c0 c40162")


def test_relatives_of_plain_types_become_plain():
    relatives = [np.int64(1), np.float32(0.5), bytearray(b"x"), enum.StrEnum("E", ["a"]).a, collections.Counter("b")]
    assert repr(unpack(pack(relatives))) == "[1, 0.5, b'x', 'a', {'b': 1}]"


def test_what_cannot_be_sent():
    with pytest.raises(TypeError, match="cannot send a set"):
        pack([{1}])
    with pytest.raises(LimitError, match="64 bits"):
        pack(2**64)


@pytest.mark.parametrize("wrap", [lambda inner: [inner], lambda inner: (inner,), lambda inner: {0: inner}])
def test_nesting_is_bounded_in_both_directions(wrap):
    value = 0
    for _ in range(MAX_DEPTH):
        value = wrap(value)
    assert unpack(pack(value)) == value
    with pytest.raises(LimitError, match="nested"):
        pack([value])
    with pytest.raises(ProtocolError, match="nested"):
        unpack(b"\x91" + pack(value))


@pytest.mark.parametrize(
    "data",
    [b"\x91" * 100_000, b"\xdd\x7f\xff\xff\xff", b"\xd6\xff\0\0\0\0", b"\xd4\x09\0", b"\xc7\4\2\x91\x92\x90\0"],
    ids=["deep", "huge list", "timestamp", "unknown extension", "unhashable key"],
)
def test_bytes_that_pack_cannot_make(data):
    with pytest.raises(ProtocolError):
        unpack(data)


@settings(max_examples=300)
@given(damaged(pack({"a": (1, [2.5, None]), (1, (2,)): {b"b": True}}), pack([(), ("text",), {1: 2}])))
def test_fuzz(data):
    with contextlib.suppress(ProtocolError):
        value = unpack(data)
        assert repr(unpack(pack(value))) == repr(value)
