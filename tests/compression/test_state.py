"""Codecs in snapshots of state."""

import pytest
import torch

from covey.averaging.state.snapshots import decode_state, encode_state
from covey.compression import (
    BFloat16Compression,
    BlockwiseQuantization,
    CompressionInfo,
    NoCompression,
    PerTensorCompression,
    RoleAdaptiveCompression,
    SizeAdaptiveCompression,
    TensorRole,
    register_compression,
)
from covey.errors import ProtocolError
from tests.compression.helpers import BUILT_IN, Negated, randn, round_trip


def download(state, codec, own_codec=None):
    return decode_state(encode_state(state, codec), own_codec or NoCompression(), max_bytes=1 << 24)[1]


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("codec", BUILT_IN, ids=repr)
def test_any_downloader_decodes_a_built_in_codec(codec):
    weights, mask = randn(2**18 + 3), randn(2000).index_fill(0, torch.tensor(0), -torch.inf)
    exact = [torch.arange(2000) + 2**40, torch.tensor(100_001.0), torch.empty(0, 3), mask]
    expected = torch.cat([round_trip(codec, part) for part in weights.split(2**18)])
    assert_same(download((None, [*exact, weights]), codec), [*exact, expected])


def test_each_tensor_is_decoded_by_the_codec_chosen_for_it():
    byte, half = BlockwiseQuantization(), BFloat16Compression()
    selector = RoleAdaptiveCompression(parameter=SizeAdaptiveCompression(100, NoCompression(), byte), optimizer=half)
    tensors = [randn(99), randn(500), randn(500).square(), randn(500, seed=1)]
    roles = [TensorRole.PARAMETER, TensorRole.PARAMETER, TensorRole.OPTIMIZER, TensorRole.PARAMETER]
    infos = [CompressionInfo.from_tensor(tensor, role=role) for tensor, role in zip(tensors, roles, strict=True)]
    expected = list(map(round_trip, [NoCompression(), byte, half, byte], tensors))
    assert_same(download((None, tensors, infos), selector), expected)


def test_a_users_codec_is_found_in_the_downloaders_selector_or_the_registry():
    state, selector = (None, [randn(500), randn(5)]), PerTensorCompression([BlockwiseQuantization(), Negated()])
    with pytest.raises(ProtocolError, match=r"uses Negated\(\); pass that as state_compression"):
        download(state, selector)
    assert_same(download(state, selector, selector)[1], state[1][1])
    register_compression(Negated())
    assert_same(download(state, selector)[1], state[1][1])
