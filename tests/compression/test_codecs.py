"""What each codec promises beyond the conformance suite."""

import struct

import pytest
import torch

import covey
from covey.compression.raw import parse_dtype, to_bytes
from covey.errors import ProtocolError
from tests.compression.helpers import LOSSY, compress, randn, round_trip

SIXTEEN_BITS = [covey.Float16Compression(), covey.BFloat16Compression(), covey.ScaledFloat16Compression()]


@pytest.mark.parametrize(
    ("codec", "number", "bits", "limit"),
    [
        (covey.ScaledFloat16Compression(), 1, 16, 5e-8),
        (covey.Float16Compression(), 2, 16, 5e-8),
        (covey.Quantile8BitQuantization(), 3, 8, 6e-5),
        (covey.Uniform8BitQuantization(), 4, 8, 1e-4),
        (covey.BlockwiseQuantization(), 5, 8, 7e-5),
        (covey.BFloat16Compression(), 6, 16, 3e-6),
        (covey.MinMax8BitQuantization(), 7, 8, 1.5e-4),
        (covey.Blockwise4BitQuantization(), 8, 4.25, 1.2e-2),
    ],
    ids=repr,
)
def test_number_size_and_error_on_unit_normals(codec, number, bits, limit):
    tensor = randn(100_000)
    message = compress(codec, tensor)
    assert message.compression == number
    assert 8 * len(message.buffer) / len(tensor) == pytest.approx(bits, abs=0.1)
    assert 0 < (codec.extract(message) - tensor).square().mean() < limit


@pytest.mark.parametrize("codec", [covey.NoCompression(), *SIXTEEN_BITS], ids=repr)
def test_bfloat16_takes_two_bytes_a_value_and_keeps_its_range(codec):
    tensor = torch.tensor([1e30, -1e-30, 3.14], dtype=torch.bfloat16)
    assert bytes(compress(codec, tensor).buffer) == bytes(to_bytes(tensor))
    assert len(to_bytes(tensor)) == 6


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64, torch.complex64], ids=str)
def test_the_exact_codec_takes_any_dtype(dtype):
    tensor = torch.arange(5).to(dtype)
    assert torch.equal(round_trip(covey.NoCompression(), tensor), tensor)


def test_float16_clamps():
    assert round_trip(covey.Float16Compression(), torch.tensor([2.0**20, -(2.0**20)])).tolist() == [65504, -65504]


def test_scaled_float16_scales_each_row_by_itself():
    scales = torch.tensor([[1e-20], [1.0], [1e20]])
    tensor = (randn(3, 64) + 100) * scales
    assert ((round_trip(covey.ScaledFloat16Compression(), tensor) - tensor) / scales).abs().max() < 2e-3


@pytest.mark.parametrize("codec", [c for c in LOSSY if not isinstance(c, covey.ScaledFloat16Compression)], ids=repr)
def test_the_zeros_of_a_sparse_gradient_stay_zero(codec):
    tensor = (randn(5000) + 0.3) * (randn(5000, seed=1) > 1)
    assert not round_trip(codec, tensor)[tensor == 0].any()


def test_uniform_tails_decode_to_their_means():
    tensor = torch.cat([torch.tensor([-90.0, -70, 50, 60, 100]), randn(10_000)])
    assert round_trip(covey.Uniform8BitQuantization(), tensor)[:5].tolist() == pytest.approx([-80, -80, 70, 70, 70])


def test_quantile_bins_are_all_used_and_decode_to_their_means():
    tensor = randn(200_000)
    levels, bins, sizes = round_trip(covey.Quantile8BitQuantization(), tensor).unique(True, True, True)
    assert len(levels) == 256
    assert sizes.max() < len(tensor) / 100
    torch.testing.assert_close(torch.bincount(bins, tensor) / sizes, levels, rtol=2**-8, atol=1e-3)


@pytest.mark.parametrize(
    ("codec", "values", "payload"),
    [
        (covey.BlockwiseQuantization(), [2, -2, 0, 2 / 127**2], struct.pack("<f4b", 2, 127, -127, 0, 1)),
        (covey.Blockwise4BitQuantization(), [6, -6, -1], struct.pack("<f2B", 6, 0xE7, 0x09)),
        (covey.MinMax8BitQuantization(), [0, 2, 510] * 2, struct.pack("<4f6b", 2, 128, 0, 510, *[-128, -127, 127] * 2)),
    ],
    ids=["blockwise", "4-bit", "min-max"],
)
def test_bytes_are_laid_out_as_documented(codec, values, payload):
    assert bytes(compress(codec, torch.tensor(values, dtype=torch.float32)).buffer) == payload


@pytest.mark.parametrize("name", ["", "float32", "torch.load", "torch.qint8"])
def test_only_dtypes_parse(name):
    with pytest.raises(ProtocolError, match="not a dtype"):
        parse_dtype(name)
