"""Choosing a codec for each tensor, and codecs of the user's own."""

import dataclasses

import pytest
import torch

from covey.compression import (
    AdaptiveCompressionBase,
    BlockwiseQuantization,
    CompressionInfo,
    Float16Compression,
    NoCompression,
    PerTensorCompression,
    RoleAdaptiveCompression,
    SizeAdaptiveCompression,
    TensorRole,
    deserialize_torch_tensor,
    register_compression,
    serialize_torch_tensor,
)
from covey.compression.device import on_device
from covey.errors import ProtocolError
from tests.compression.helpers import Negated, compress, randn, round_trip

EXACT, HALF, BYTE, OWN = NoCompression(), Float16Compression(), BlockwiseQuantization(), Negated()
NESTED = RoleAdaptiveCompression(
    gradient=SizeAdaptiveCompression(100, less=HALF, greater_equal=BYTE),
    parameter=PerTensorCompression({"bias": OWN, "weight": PerTensorCompression({"weight": HALF})}),
)


@pytest.mark.parametrize(
    ("count", "key", "role", "expected"),
    [
        (99, None, TensorRole.GRADIENT, HALF),
        (100, None, TensorRole.GRADIENT, BYTE),
        (100, "bias", TensorRole.PARAMETER, OWN),
        (100, "weight", TensorRole.PARAMETER, HALF),
        (100, None, TensorRole.OPTIMIZER, NESTED.default),
    ],
)
def test_nested_selectors_act_as_the_codec_that_they_choose(count, key, role, expected):
    tensor = randn(count)
    info = CompressionInfo.from_tensor(tensor, key, role)
    assert NESTED.resolve(info) is NESTED.resolve(info.get_part(3, 10)) is expected
    assert NESTED.is_verbatim(info) == expected.is_verbatim(info)
    assert NESTED.estimate_compression_ratio(info) == expected.estimate_compression_ratio(info)
    assert torch.equal(round_trip(NESTED, tensor, key=key, role=role), round_trip(expected, tensor))


def test_a_repr_tells_every_setting_and_nothing_else():
    assert repr(NESTED) == (
        "RoleAdaptiveCompression(parameter=PerTensorCompression({'bias': Negated(), "
        "'weight': PerTensorCompression({'weight': Float16Compression()})}), "
        "gradient=SizeAdaptiveCompression(100, less=Float16Compression(), greater_equal=BlockwiseQuantization()), "
        "default=NoCompression())"
    )
    assert repr(PerTensorCompression([HALF, BYTE])) == repr(PerTensorCompression({1: BYTE, 0: HALF}))
    assert repr(SizeAdaptiveCompression(1e3, HALF, BYTE)) == repr(SizeAdaptiveCompression(1000, HALF, BYTE))


@pytest.mark.parametrize("key", [2, -1, "bias", None])
def test_a_missing_key_is_named(key):
    with pytest.raises(ValueError, match=rf"no codec for the key {key!r}; its keys are \[0, 1\]"):
        compress(PerTensorCompression([HALF, BYTE]), randn(3), key)


@pytest.mark.parametrize(
    ("make", "error", "cause"),
    [
        (lambda: SizeAdaptiveCompression(-1, HALF, BYTE), ValueError, "threshold"),
        (lambda: SizeAdaptiveCompression(HALF, BYTE, 5), TypeError, "threshold"),
        (lambda: SizeAdaptiveCompression(5, Float16Compression, BYTE), TypeError, "less must be a codec"),
        (lambda: RoleAdaptiveCompression(gradient="fp16"), TypeError, "gradient must be a codec"),
        (lambda: PerTensorCompression(HALF), TypeError, "sequence or mapping"),
        (lambda: PerTensorCompression([HALF, None]), TypeError, r"tensor_compressions\[1\] must be a codec"),
        (lambda: register_compression(Negated), TypeError, "must be a codec"),
        (lambda: register_compression(HALF), ValueError, "128 or more"),
        (lambda: serialize_torch_tensor(randn(1), 99), ValueError, "not 99"),
        (lambda: HALF.decode(randn(2), 1, torch.float32), ValueError, "flat tensor of torch.uint8"),
    ],
)
def test_bad_arguments_are_named(make, error, cause):
    with pytest.raises(error, match=cause):
        make()


def test_a_selector_refuses_to_make_what_it_would_decode_wrongly():
    class Unnumbered(Negated):
        compression_type = EXACT.compression_type

    class Secretive(AdaptiveCompressionBase):
        def choose_compression(self, info):
            return OWN

    tensor = randn(3)
    with pytest.raises(ValueError, match="share compression_type 0"):
        compress(SizeAdaptiveCompression(5, Unnumbered(), EXACT), tensor)
    with pytest.raises(ValueError, match="register_compression"):
        compress(Secretive(), tensor)
    register_compression(OWN)
    assert torch.equal(round_trip(Secretive(), tensor), tensor)


def test_a_registered_codec_serialises_and_keeps_its_number():
    class Rival(Negated):
        pass

    tensor = randn(5)
    with pytest.raises(ProtocolError, match="compression_type 200"):
        deserialize_torch_tensor(compress(OWN, tensor))
    register_compression(OWN)
    register_compression(Negated())  # As when a notebook's cell runs again.
    with pytest.raises(ValueError, match=r"Negated\(\) is registered as 200"):
        register_compression(Rival())
    message = serialize_torch_tensor(tensor, 200)
    assert torch.equal(deserialize_torch_tensor(message), tensor)
    assert torch.equal(deserialize_torch_tensor(dataclasses.replace(message, compression=0)), -tensor)


@pytest.mark.parametrize("method", ["compress", "extract"])
def test_an_overridden_method_is_never_skipped(method):
    def override(self, *arguments):
        return getattr(Float16Compression, method)(self, *arguments)

    codec, info = type("Own", (Float16Compression,), {method: override})(), CompressionInfo.from_tensor(randn(3).half())
    assert (on_device(HALF), on_device(EXACT), on_device(codec)) == (HALF, None, None)
    assert (HALF.is_verbatim(info), codec.is_verbatim(info)) == (True, False)
