"""What every codec must do, and then what each promises for itself."""

import dataclasses

import pytest
import torch

from covey.compression import CompressionInfo, Float16Compression, NoCompression
from covey.compression.raw import parse_dtype, to_bytes
from covey.errors import ProtocolError

FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2]
LAYOUTS = {
    "plain": lambda values: values.view(4, 6),
    "transposed": lambda values: values.view(4, 6).t(),
    "strided": lambda values: values[1::3],
    "one strided value": lambda values: values[::30],
    "expanded": lambda values: values[3].expand(2, 5),
    "scalar": lambda values: values[5],
    "empty": lambda values: values[:0].view(3, 0),
}


@pytest.fixture(params=[NoCompression(), Float16Compression()], ids=repr)
def codec(request):
    return request.param


def compress(codec, tensor):
    return codec.compress(tensor, CompressionInfo.from_tensor(tensor))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_shape_dtype_and_small_integers_survive(codec, dtype, layout):
    tensor = LAYOUTS[layout]((torch.arange(24.0) % 7).to(dtype))
    message = compress(codec, tensor)
    restored = codec.extract(message)
    assert (restored.shape, restored.dtype) == (tensor.shape, dtype)
    assert torch.equal(restored.double(), tensor.double())
    ratio = codec.estimate_compression_ratio(CompressionInfo.from_tensor(tensor))
    assert len(message.buffer) == ratio * tensor.numel() * dtype.itemsize


@pytest.mark.parametrize("requires_grad", [False, True])
def test_requires_grad_survives(codec, requires_grad):
    assert codec.extract(compress(codec, torch.ones(3, requires_grad=requires_grad))).requires_grad == requires_grad


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_message_does_not_follow_its_tensor(codec, dtype):
    tensor = torch.ones(5).to(dtype)
    message = compress(codec, tensor)
    tensor.zero_()
    assert codec.extract(message).tolist() == [1.0] * 5


def test_bfloat16_takes_two_bytes_a_value_and_keeps_its_range(codec):
    tensor = torch.tensor([1e30, -1e-30, 3.14], dtype=torch.bfloat16)
    assert bytes(compress(codec, tensor).buffer) == bytes(to_bytes(tensor))
    assert len(to_bytes(tensor)) == 6


@pytest.mark.parametrize("nbytes", [0, 7, 64])
def test_a_buffer_of_the_wrong_length_is_refused(codec, nbytes):
    with pytest.raises(ProtocolError, match=f"not {nbytes}"):
        codec.extract(dataclasses.replace(compress(codec, torch.ones(4)), buffer=bytes(nbytes)))


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64, torch.complex64], ids=str)
def test_only_the_exact_codec_takes_other_dtypes(dtype):
    tensor = torch.arange(5).to(dtype)
    assert torch.equal(NoCompression().extract(compress(NoCompression(), tensor)), tensor)
    with pytest.raises(ValueError, match=str(dtype)):
        compress(Float16Compression(), tensor)


def test_float16_error_on_unit_normals():
    tensor, codec = torch.randn(100_000, generator=torch.Generator().manual_seed(0)), Float16Compression()
    assert 0 < (codec.extract(compress(codec, tensor)) - tensor).square().mean() < 5e-8


def test_float16_clamps_a_copy():
    tensor, codec = torch.tensor([2.0**20, -(2.0**20)]), Float16Compression()
    assert codec.extract(compress(codec, tensor)).tolist() == [65504, -65504]
    assert tensor.tolist() == [2**20, -(2**20)]


@pytest.mark.parametrize("name", ["", "float32", "torch.load", "torch.qint8"])
def test_only_dtypes_parse(name):
    with pytest.raises(ProtocolError, match="not a dtype"):
        parse_dtype(name)
