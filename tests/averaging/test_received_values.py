"""NaN or infinity that passes its sender's own check is never applied."""

import math

import numpy as np
import pytest
import torch

from covey.averaging.round.workload import Outcome
from covey.averaging.tensors.layout import Layout, Rule, segment_of
from covey.averaging.tensors.pool import BufferPool
from covey.averaging.tensors.reduction import weighted_mean
from covey.averaging.tensors.workload import TensorWorkload
from covey.compression import Float16Compression
from covey.errors import AveragingError
from covey.tensors.norms import is_finite
from tests.averaging.helpers import PATIENCE, begin, group_of, ids


def workload_of(tensor, **options):
    layout, gathered = Layout([segment_of("test", {"x": tensor}, **options)], 1 << 15, 2), {}
    return TensorWorkload(layout, BufferPool(0), gathered), gathered


def spoilt(data, dtype, value):
    copy = bytearray(data)
    torch.frombuffer(copy, dtype=dtype)[-1] = value
    return memoryview(copy)


@pytest.mark.parametrize("rule", list(Rule))
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("value", [math.nan, math.inf])
async def test_a_result_that_was_published_fetched_or_replayed_is_checked(rule, dtype, value):
    tensor = torch.ones(100, dtype=dtype)
    workload, gathered = workload_of(tensor, rule=rule)
    own = workload.read(0, 1.0)
    published = workload.reduce(0, [own, spoilt(own, dtype, value)], [1.0, 2.0])
    with pytest.raises(AveragingError, match="a member sent NaN or infinity"):
        await workload.apply(Outcome(None, (0, 1), (1.0, 2.0), [published]), lambda: pytest.fail("it committed"))
    assert (tensor.tolist(), gathered) == ([1] * 100, {})


def test_no_clamping_hides_a_bad_input():
    workload, _ = workload_of(torch.ones(100), codec=Float16Compression())
    own = workload.read(0, 1.0)
    with pytest.raises(ValueError, match="NaN or infinity"):
        workload.reduce(0, [own, spoilt(own, torch.float16, math.inf)], [1.0, 1.0])

    arrays = [np.full(2, np.finfo(np.float32).max) for _ in range(10)]  # Ten tenths of it overflow.
    arrays[0][1] = math.nan
    weighted_mean(arrays, [1.0] * 10, mean := np.empty(2, np.float32), False)
    assert math.isnan(mean[1])


def test_values_whose_sum_overflows_are_finite():
    assert is_finite(torch.full([3, 50], torch.finfo(torch.float32).max).T)
    assert not is_finite(torch.tensor([math.inf, 1, -math.inf]))


@pytest.fixture
def careless(monkeypatch):
    """A member of weight 2 sends NaN, as if its tensor had changed between the check and the wire."""
    read = TensorWorkload.read

    def read_and_spoil(self, index, weight):
        data = read(self, index, weight)
        return spoilt(data, torch.float32, math.nan) if weight == 2 else data

    monkeypatch.setattr(TensorWorkload, "read", read_and_spoil)


def test_the_others_finish_without_a_member_that_sends_nan(swarm, careless):
    tensors = [torch.full([50_000], value) for value in (1.0, 3.0, 100.0)]
    averagers = group_of(swarm, [[tensor] for tensor in tensors])
    *healthy, sender = begin(averagers, [1, 1, 2], allow_retries=False)
    assert [set(control.result(PATIENCE)) for control in healthy] == [ids(averagers[:2])] * 2
    assert isinstance(sender.exception(PATIENCE), AveragingError)
    assert [tensor.unique().tolist() for tensor in tensors] == [[2], [2], [100]]
