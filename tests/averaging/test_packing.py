"""On slow links, floats travel in fewer bytes and arrive with the same bits."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from covey.averaging.tensors import packing
from covey.averaging.tensors.pool import BufferPool
from covey.compression.raw import to_bytes
from covey.errors import ProtocolError
from tests.averaging.helpers import assert_agree_on, group_of, mean_of, randn, step_all

DTYPES = [torch.bfloat16, torch.float32, torch.float64]


def dirty(nbytes):
    """As a pool's buffers are."""
    return memoryview(bytearray(b"\xa5" * nbytes))


def with_top_bytes(tops, itemsize, seed=0):
    """Any bits at all, NaN among them."""
    values = torch.randint(256, (len(tops), itemsize), dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))
    values[:, -1] = tops
    return to_bytes(values)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.sampled_from(DTYPES),
    st.integers(4096, 4200),
    st.lists(st.integers(0, 255), min_size=1, max_size=15),
    st.lists(st.integers(0, 255), max_size=100),
    st.integers(0, 1000),
)
def test_every_bit_survives_and_the_size_tells_nothing(dtype, count, common, rare, seed):
    generator = torch.Generator().manual_seed(seed)
    tops = torch.tensor(common)[torch.randint(len(common), [count], generator=generator)]
    tops[torch.randperm(count, generator=generator)[: len(rare)]] = torch.tensor(rare, dtype=torch.int64)
    data = with_top_bytes(tops, dtype.itemsize, seed)
    packed = packing.pack(data, dtype.itemsize, dirty)
    if packed is data:  # The sample took many of one rare byte for a common one.
        assert len(rare) > len(set(rare))
        return
    assert len(packed) == packing.packed_bytes(count, dtype) < len(data) - 0.46 * count
    assert packing.unpack(packed, count, dtype.itemsize, dirty) == data
    assert packed == packing.pack(data, dtype.itemsize, lambda nbytes: memoryview(bytearray(nbytes)))


@pytest.mark.parametrize(("exceptions", "is_packed"), [(128, True), (129, False)])
def test_a_chunk_with_too_many_magnitudes_travels_as_it_is(exceptions, is_packed):
    tops = torch.arange(4096) % 15
    tops[:exceptions] = 20 + torch.arange(exceptions)
    packed = packing.pack(data := with_top_bytes(tops, 4), 4, dirty)
    assert (packed is not data) == is_packed
    assert (packing.unpack(packed, 4096, 4, dirty) if is_packed else packed) == data


def test_a_chunk_that_lacks_its_exceptions_is_refused():
    with pytest.raises(ProtocolError, match="lacks some of its values"):
        packing.unpack(memoryview(b"\xff" * packing.packed_bytes(4096, torch.float32)), 4096, 4, BufferPool(0).allocate)


@pytest.mark.parametrize(
    ("dtype", "share"), [(torch.float32, 0.885), (torch.bfloat16, 0.77), (torch.float16, 1)], ids=str
)
def test_one_slow_link_makes_a_round_send_less_for_the_right_mean(swarm, dtype, share):
    inputs, sent = [randn(1 << 17, seed=seed).to(dtype) for seed in range(3)], []
    for speed in (1000, 100):
        tensors = [values.clone() for values in inputs]
        speeds = [{"bandwidth": own} for own in (1000, 1000, speed)]
        step_all(group := group_of(swarm, [[values] for values in tensors], speeds, prefix=f"at {speed}"))
        assert_agree_on(mean_of(inputs), tensors, 4 * torch.finfo(dtype).eps)
        sent.append(sum(peer.last_report.bytes_sent for peer in group))
    assert sent[1] / sent[0] == pytest.approx(share, abs=0.005)
