"""What every codec must do."""

import dataclasses

import numpy as np
import pytest
import torch

from covey.compression import CompressionInfo, deserialize_torch_tensor, serialize_torch_tensor
from covey.compression.raw import to_bytes
from covey.compression.spans import SPAN
from covey.errors import ProtocolError
from tests.accelerator import standin
from tests.accelerator.devices import accelerator, on_any_device, on_standin, without_float64
from tests.compression.bounds import BOUNDS, DEPEND_ON_SCALE
from tests.compression.helpers import BUILT_IN, LOSSY, compress, randn, round_trip

every_codec = pytest.mark.parametrize("codec", BUILT_IN, ids=repr)
lossy_codecs = pytest.mark.parametrize("codec", LOSSY, ids=repr)
every_float = pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16], ids=str)

COUNT = 8219  # Two large blocks and an odd remainder.
DATA = {
    "normal": lambda random: random.standard_normal(COUNT),
    "heavy tails": lambda random: random.standard_t(2, COUNT),
    "far from zero": lambda random: random.standard_normal(COUNT) - 1000,
    "sparse": lambda random: random.standard_normal(COUNT) * (random.random(COUNT) < 0.05),
    "second moments": lambda random: np.append(np.exp(3 * random.standard_normal(COUNT) - 8), 0),
    "from -1 to 1": lambda random: np.linspace(-1, 1, COUNT),
    "one outlier": lambda random: np.append(random.standard_normal(COUNT), 3e4),
}
LAYOUTS = {
    "plain": lambda values: values.view(40, 60),
    "transposed": lambda values: values.view(40, 60).t(),
    "short rows": lambda values: values.view(20, 40, 3),
    "strided": lambda values: values[1::3],
    "offset": lambda values: values[1:],
    "one strided value": lambda values: values[::3000],
    "expanded": lambda values: values[3].expand(30, 50),
    "scalar": lambda values: values[5],
    "empty": lambda values: values[:0].view(3, 0),
}


def check_bound(codec, tensor, device="cpu"):
    """Return the decoded values. The device's own decoding must fit too."""
    restored = round_trip(codec, tensor.to(device))
    check_close(codec, tensor, restored)
    if device != "cpu" and codec in LOSSY:
        check_close(codec, tensor, codec.decode(codec.encode(tensor.to(device)), tensor.shape, tensor.dtype).cpu())
    return restored


def check_close(codec, tensor, restored):
    """Beyond its bound, a codec may lose only the rounding of its arithmetic."""
    assert (restored.shape, restored.dtype) == (tensor.shape, tensor.dtype)
    before, after = tensor.double().numpy(), restored.double().numpy()
    working = torch.finfo(torch.promote_types(tensor.dtype, torch.float32))
    largest, own = max(np.abs(before).max(), working.tiny), torch.finfo(tensor.dtype)
    unit = 1 if repr(codec) in DEPEND_ON_SCALE else largest  # Or the oracle would overflow.
    rounding = 4 * working.eps * largest + own.eps * (np.abs(after) + own.tiny) + working.tiny
    errors, bounds = np.abs(after / unit - before / unit), BOUNDS[repr(codec)](before / unit)
    assert np.isfinite(after).all()
    assert (errors / 1.001 - rounding / unit <= bounds).all()


@every_codec
@every_float
@on_any_device
def test_errors_stay_within_the_bound(codec, dtype, device):
    for make in DATA.values():
        tensor = torch.from_numpy(make(np.random.default_rng(0))).to(dtype)
        restored = check_bound(codec, tensor, device)
        assert tensor.min() < 0 or restored.min() >= 0


@every_codec
@every_float
@on_any_device
def test_huge_and_tiny_values_stay_finite_and_within_the_bound(codec, dtype, device):
    limits, ramp = torch.finfo(dtype), torch.linspace(-1, 1, 1501, dtype=torch.float64)
    for scale in (limits.max, limits.tiny * 1e4, limits.tiny, limits.tiny * limits.eps):
        for shape in (ramp, ramp.abs(), -ramp.abs(), ramp.sign(), ramp**101, torch.ones_like(ramp)):
            check_bound(codec, (shape * scale).to(dtype), device)


@every_codec
@every_float
@on_any_device
def test_constants_are_exact(codec, dtype, device):
    for value in (0.0, 1.0, -0.375, 49152.0):
        tensor = torch.full((1500,), value, dtype=dtype)
        assert torch.equal(round_trip(codec, tensor.to(device)), tensor)


@every_codec
@every_float
def test_any_size_takes_the_bytes_foretold_and_never_grows(codec, dtype):
    for count in (1, 2, 3, 5, 9, 17, 33, 127, 128, 129, 341, 342, 1025, 4095, 4096, 4097):
        tensor = randn(count, dtype=dtype)
        info, nbytes = CompressionInfo.from_tensor(tensor), len(compress(codec, tensor).buffer)
        assert nbytes == round(codec.estimate_compression_ratio(info) * tensor.nbytes) <= tensor.nbytes
        assert codec.is_verbatim(info) == (nbytes == tensor.nbytes)
        assert not codec.is_verbatim(info) or bytes(compress(codec, tensor).buffer) == bytes(to_bytes(tensor))
        check_bound(codec, tensor)


@lossy_codecs
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
def test_a_tensor_of_several_spans_keeps_its_order(codec, dtype):
    tensor = randn(SPAN + 3, dtype=dtype)
    errors = (round_trip(codec, tensor) - tensor).abs()
    assert errors.mean() < 0.1
    assert errors[-3:].max() < 0.3


@every_codec
@pytest.mark.parametrize("layout", LAYOUTS)
def test_only_values_and_shape_matter(codec, layout):
    for dtype in (torch.float64, torch.float32, torch.bfloat16, torch.float8_e4m3fn):
        tensor = LAYOUTS[layout](randn(2400, dtype=dtype))
        message, plain = compress(codec, tensor), torch.empty(tensor.shape, dtype=dtype).copy_(tensor)
        assert bytes(message.buffer) == bytes(compress(codec, plain).buffer)
        restored = codec.extract(message)
        assert restored.dtype == dtype
        torch.testing.assert_close(restored.double(), tensor.double(), rtol=0.2, atol=0.2)


@every_codec
@pytest.mark.parametrize("requires_grad", [False, True])
def test_serialising_keeps_shape_dtype_and_requires_grad(codec, requires_grad):
    for size in [(), (0, 2), (30, 50)]:
        tensor = randn(*size).requires_grad_(requires_grad)
        message = serialize_torch_tensor(tensor, codec.compression_type)
        restored = deserialize_torch_tensor(dataclasses.replace(message, buffer=bytes(message.buffer)))
        assert (restored.requires_grad, restored.is_leaf) == (requires_grad, True)
        torch.testing.assert_close(restored, round_trip(codec, tensor), rtol=0, atol=0)


@every_codec
@every_float
@pytest.mark.parametrize("count", [1, 1024])
def test_a_message_neither_changes_nor_follows_its_tensor(codec, dtype, count):
    tensor = randn(count, dtype=dtype)
    message = compress(codec, tensor)
    assert torch.equal(tensor, randn(count, dtype=dtype))
    sent = bytes(message.buffer)
    tensor.zero_()
    codec.extract(message).zero_()
    assert bytes(message.buffer) == sent


@every_codec
def test_the_callers_modes_change_nothing(codec):
    tensor = randn(COUNT)
    expected = round_trip(codec, tensor)
    for mode in (torch.autocast("cpu"), torch.inference_mode(), torch.device("meta")):
        with mode:
            restored = round_trip(codec, tensor)
        assert torch.equal(restored, expected)


@every_codec
@pytest.mark.parametrize("count", [0, 4, 1500])
def test_a_payload_of_the_wrong_length_is_refused(codec, count):
    message = compress(codec, randn(count))
    sound = bytes(message.buffer)
    for payload in {b"", sound[:-1], sound[: len(sound) // 2], sound + b"\0"} - {sound}:
        with pytest.raises(ProtocolError, match=f"not {len(payload)}"):
            codec.extract(dataclasses.replace(message, buffer=payload))
    with pytest.raises(ProtocolError):
        codec.extract(dataclasses.replace(message, size=(1 << 60,)))


@every_codec
@every_float
def test_any_payload_of_the_right_length_gives_the_shape_asked_for(codec, dtype):
    message, random = compress(codec, randn(3, 501, dtype=dtype)), np.random.default_rng(0)
    nbytes = len(message.buffer)
    for payload in (bytes(nbytes), b"\xff" * nbytes, b"\x80" * nbytes, *(random.bytes(nbytes) for _ in range(10))):
        restored = codec.extract(dataclasses.replace(message, buffer=payload))
        assert (restored.shape, restored.dtype) == ((3, 501), dtype)


@every_codec
@on_any_device
def test_nan_is_never_hidden_and_infinity_never_raises(codec, device):
    tensor = randn(1500).to(device)
    tensor[7] = torch.nan
    assert round_trip(codec, tensor)[7].isnan()
    tensor[7] = torch.inf
    assert not round_trip(codec, tensor)[7].abs() < 65504


@lossy_codecs
@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64, torch.complex64], ids=str)
def test_lossy_codecs_refuse_other_dtypes(codec, dtype):
    with pytest.raises(ValueError, match=f"lossy, so it refuses a tensor of {dtype}"):
        compress(codec, torch.arange(5).to(dtype))


@lossy_codecs
@every_float
@on_any_device
def test_decode_takes_unaligned_or_strided_bytes_and_stays_on_their_device(codec, dtype, device):
    tensor = randn(1501, dtype=dtype).to(device)
    packed = codec.encode(tensor)
    assert (packed.shape, packed.dtype) == ((codec.encoded_bytes(1501, dtype),), torch.uint8)
    assert torch.equal(packed, codec.encode(tensor))
    expected = codec.decode(packed, 1501, dtype)
    assert packed.device == expected.device == tensor.device
    shifted = torch.frombuffer(bytearray(b"\0" + bytes(to_bytes(packed))), dtype=torch.uint8, offset=1).to(device)
    for awkward in (shifted, torch.cat([packed[:1], packed])[1:], packed.repeat_interleave(2)[::2]):
        assert torch.equal(codec.decode(awkward, 1501, dtype), expected)


def unlike_rows(rows, count, dtype=torch.float32):
    """Rows that shared statistics would ruin."""
    scales = torch.tensor([1, 1e-3, 1e3, 0, 7]).repeat(rows)[:rows, None]
    return ((randn(rows, count, dtype=torch.float64) + torch.arange(rows)[:, None] % 3) * scales).to(dtype)


def check_rows(codec, rows, device):
    count, dtype, given = rows.shape[1], rows.dtype, rows.to(device, copy=True)
    packed = codec.encode_rows(given)
    restored = codec.decode_rows(packed, count, dtype)
    assert (packed.shape, packed.dtype) == ((len(rows), codec.encoded_bytes(count, dtype)), torch.uint8)
    assert (restored.shape, restored.dtype) == (rows.shape, dtype)
    assert all(result.device == given.device and result.is_contiguous() for result in (packed, restored))
    for row, own, result in zip(rows, packed, restored.cpu(), strict=True):
        assert torch.equal(codec.decode(own, count, dtype).cpu(), result)
        check_close(codec, row, result)
    sent = packed.to("cpu", copy=True)
    restored.zero_()
    assert torch.equal(packed.cpu(), sent)
    packed.zero_()
    assert torch.equal(given.cpu(), rows)


@lossy_codecs
@every_float
@on_any_device
def test_each_row_is_coded_as_a_tensor_of_its_own(codec, dtype, device):
    for rows, count in [(1, 343), (3, 2), (3, 37), (5, 401), (3, COUNT)]:
        check_rows(codec, unlike_rows(rows, count, dtype), device)


@lossy_codecs
@pytest.mark.parametrize("shape", [(70, 4097), (2, SPAN + 3)], ids=str)
def test_many_rows_and_long_rows_keep_their_order(codec, shape):
    rows = unlike_rows(*shape)
    packed = codec.encode_rows(rows)
    restored = codec.decode_rows(packed, shape[1], rows.dtype)
    assert torch.equal(restored[-1], codec.decode(packed[-1], shape[1], rows.dtype))
    assert ((restored - rows).abs().mean(1) <= 0.15 * rows.abs().mean(1)).all()


@lossy_codecs
@on_any_device
def test_a_broken_row_spoils_no_other(codec, device):
    rows = randn(4, 1501)
    expected = codec.decode_rows(codec.encode_rows(rows.to(device)), 1501, rows.dtype).cpu()
    rows[1, 7], rows[2, 7] = torch.nan, torch.inf
    restored = codec.decode_rows(codec.encode_rows(rows.to(device)), 1501, rows.dtype).cpu()
    assert restored[1, 7].isnan()
    assert not restored[2, 7].abs() < 65504
    assert torch.equal(restored[::3], expected[::3])


@lossy_codecs
@pytest.mark.parametrize("count", [3, 1501])
@on_any_device
def test_rows_and_their_bytes_may_have_any_layout(codec, count, device):
    rows = randn(3, count).to(device)
    packed = codec.encode_rows(rows)
    for awkward in (rows.t().contiguous().t(), rows.repeat(1, 2)[:, count:], rows.clone().requires_grad_()):
        assert torch.equal(codec.encode_rows(awkward), packed)
    expected = codec.decode_rows(packed, count, rows.dtype)
    shifted = torch.cat([packed[0, :1], packed.view(-1)])[1:].view(3, -1)
    for awkward in (shifted, torch.cat([packed, packed[:, :1]], 1)[:, :-1], packed.t().contiguous().t()):
        assert torch.equal(codec.decode_rows(awkward, count, rows.dtype), expected)


@lossy_codecs
def test_rows_may_be_empty_but_not_of_the_wrong_form(codec):
    for shape in [(0, 500), (3, 0)]:
        assert codec.decode_rows(codec.encode_rows(torch.zeros(shape)), shape[1], torch.float32).shape == shape
    packed = codec.encode_rows(randn(3, 500))
    with pytest.raises(ProtocolError, match=f"not {packed.shape[1] - 1}"):
        codec.decode_rows(packed[:, 1:], 500, torch.float32)
    with pytest.raises(ValueError, match="must be a matrix"):
        codec.decode_rows(packed[0], 500, torch.float32)
    with pytest.raises(ValueError, match="must be a matrix"):
        codec.encode_rows(randn(500))
    with pytest.raises(ValueError, match="lossy, so it refuses"):
        codec.encode_rows(torch.zeros(3, 500, dtype=torch.int32))


@lossy_codecs
@pytest.mark.parametrize("method", ["encode", "decode", "pack", "unpack"])
def test_a_subclass_gets_each_row(codec, method):
    calls = []

    def override(self, tensor, *arguments):
        calls.append(tensor.dim())
        return getattr(type(codec), method)(self, tensor, *arguments)

    subclassed, rows = type("Counted", (type(codec),), {method: override})(), randn(3, 500)
    restored = subclassed.decode_rows(subclassed.encode_rows(rows), 500, rows.dtype)
    assert calls == [1, 1, 1]
    for row, result in zip(rows, restored, strict=True):
        check_close(codec, row, result)


@lossy_codecs
@pytest.mark.parametrize("count", [5, 401, COUNT])
@on_standin
def test_a_device_does_all_rows_at_once_and_alone(codec, count):
    device, kernels = without_float64(accelerator()), {}
    for number in (1, 2, 40):
        rows = randn(number, count).to(device)
        with standin.counting(device) as counts:
            codec.decode_rows(codec.encode_rows(rows), count, rows.dtype)
        assert (counts.synchronizations, counts.bytes_to_host, counts.bytes_to_device) == (0, 0, 0)
        kernels[number] = counts.kernels
    assert kernels[2] == kernels[40]
    assert counts.peak_bytes < 24 * rows.nbytes
