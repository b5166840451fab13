"""A round gives the weighted mean, whatever the tensors look like."""

import sys

import pytest
import torch

import covey
from covey.averaging import AveragingMode
from covey.averaging.tensors.layout import Rule, segment_of, views_of
from covey.compression import Float16Compression, NoCompression
from tests.accelerator.devices import on_any_device
from tests.averaging.helpers import assert_agree_on, begin, group_of, ids, mean_of, randn, step_all
from tests.support import eventually

FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2]
CODECS = pytest.mark.parametrize("codec", [NoCompression(), Float16Compression()], ids=repr)


@pytest.mark.parametrize("weights", [None, [1, 2.5, 40], [0, 1, 3], [0, 0, 2], [1e300, 1e300, 1], [1e-300] * 3])
@pytest.mark.parametrize("size", [5, 700_001])
def test_every_member_gets_the_weighted_mean(swarm, weights, size):
    tensors = [randn(size, seed=seed) for seed in range(3)]
    expected, peers = mean_of(tensors, weights), group_of(swarm, tensors)
    assert [set(result) for result in step_all(peers, weights)] == [ids(peers)] * 3
    assert_agree_on(expected, tensors)


def test_gather_reaches_every_member(swarm):
    peers = group_of(swarm, [torch.zeros(1) for _ in range(3)])
    values = {peer.peer_id: value for peer, value in zip(peers, [None, {"n": (1, b"x")}, [2.5]], strict=True)}
    controls = [peer.step(gather=values[peer.peer_id], wait=False) for peer in peers]
    assert [control.result() for control in controls] == [values] * 3


@CODECS
def test_alpha_moves_each_member_part_of_the_way(swarm, codec):
    tensors, alphas = [torch.full((9,), 0.0), torch.full((9,), 8.0)], [0.25, 0.5]
    step_all(group_of(swarm, tensors, [{"averaging_alpha": alpha} for alpha in alphas], compression=codec))
    assert [tensor.tolist() for tensor in tensors] == [[1.0] * 9, [6.0] * 9]


@on_any_device
def test_every_floating_dtype_is_rounded_once(swarm, device):
    inputs = [[randn(3001, seed=seed).to(device, dtype) for dtype in FLOATS] for seed in range(3)]
    expected = [mean_of(column, [1, 2, 4]) for column in zip(*inputs, strict=True)]
    step_all(group_of(swarm, inputs, part_size_bytes=1024), [1, 2, 4])
    for dtype, mean, column in zip(FLOATS, expected, zip(*inputs, strict=True), strict=True):
        assert column[0].dtype == dtype
        assert_agree_on(mean, column, torch.finfo(dtype).eps * (0.51 if dtype.itemsize <= 2 else 2))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_the_largest_values_do_not_overflow(swarm, dtype):
    top = torch.finfo(dtype).max
    tensors = [torch.tensor([top, -top, value], dtype=torch.float64).to(dtype) for value in (0, 1, 2, 1, 1)]
    step_all(group_of(swarm, tensors), [3, 1, 3, 2, 1])
    assert_agree_on(torch.tensor([top, -top, 1], dtype=torch.float64), tensors)


def awkward_tensors(seed, device):
    def make(*shape):
        return randn(*shape, seed=seed).to(device)

    with torch.inference_mode():
        inference = make(4).clone()
    return [
        make(37, 23).t() if seed else make(23, 37),  # Members need not share a memory layout.
        make(3, 5, 7, 11).contiguous(memory_format=torch.channels_last),
        make(900)[5::7],
        make(),
        make(0, 3),
        make(50).requires_grad_(),
        torch.nn.Parameter(make(9, 9).t()),
        inference,
        *make(1500).split(3),
    ]


@on_any_device
@pytest.mark.parametrize("part_size_bytes", [64, 1 << 20])
def test_awkward_and_many_small_tensors(swarm, device, part_size_bytes):
    inputs = [awkward_tensors(seed, device) for seed in range(3)]
    expected = [mean_of(column) for column in zip(*inputs, strict=True)]
    step_all(group_of(swarm, inputs, part_size_bytes=part_size_bytes))
    for mean, column in zip(expected, zip(*inputs, strict=True), strict=True):
        assert_agree_on(mean, column)
    assert inputs[0][5].requires_grad
    assert inputs[0][5].is_leaf


def test_autograd_notices_that_a_round_changed_a_saved_tensor(swarm):
    tensors = [randn(9, seed=seed).requires_grad_() for seed in range(2)]
    loss = tensors[0].square().sum()
    step_all(group_of(swarm, tensors))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_memory_between_the_values_of_a_view_is_left_alone(swarm):
    bases = [torch.full((10, 10), value) for value in (1.0, 3.0)]
    step_all(group_of(swarm, [base[:, ::2] for base in bases]))
    assert bases[0].tolist() == [[2.0, 1.0] * 5] * 10


def test_views_cover_every_range_of_a_permuted_tensor():
    tensor = torch.arange(24).view(2, 3, 4).permute(2, 0, 1)
    flat = tensor.reshape(-1).tolist()
    for start in range(24):
        for stop in range(start + 1, 25):
            assert [x for view in views_of(tensor, start, stop) for x in view.reshape(-1).tolist()] == flat[start:stop]


@pytest.mark.parametrize("tensors", [[], [torch.zeros(0)]])
def test_a_round_without_values_still_gathers(swarm, tensors):
    peers = group_of(swarm, [tensors, tensors])
    assert step_all(peers, gather="hello") == [dict.fromkeys(ids(peers), "hello")] * 2


@pytest.mark.parametrize("clients", [1, 2])
def test_clients_average_through_one_reachable_peer(swarm, clients):
    tensors = [randn(100_000, seed=seed) for seed in range(1 + clients)]
    expected, peers = mean_of(tensors), group_of(swarm, tensors, [{}] + [{"client_mode": True}] * clients)
    assert [peer.mode for peer in peers] == [AveragingMode.NODE] + [AveragingMode.CLIENT] * clients
    assert [set(result) for result in step_all(peers)] == [ids(peers)] * len(peers)
    assert_agree_on(expected, tensors)


@pytest.mark.parametrize("others", [{}, {"client_mode": True}])
def test_an_auxiliary_is_listed_but_neither_counts_nor_changes(swarm, others):
    tensors = [torch.full((100_000,), 99.0), randn(100_000, seed=1), randn(100_000, seed=2)]
    expected, peers = mean_of(tensors[1:]), group_of(swarm, tensors, [{"auxiliary": True}, others, others])
    assert [set(result) for result in step_all(peers)] == [ids(peers)] * 3
    assert_agree_on(expected, tensors[1:])
    assert tensors[0].eq(99).all()


class Counting(NoCompression):
    """Counts the values that it encodes: a peer's own, and then those of the slice that it owns."""

    def compress(self, tensor, info, allow_inplace=False):
        self.sizes.append(tensor.numel())
        return super().compress(tensor, info, allow_inplace)

    def __init__(self):
        self.sizes = []


@pytest.mark.parametrize(
    ("bandwidths", "shares"),
    [([300, 100], [0.75, 0.25]), ([0, 50], [0, 1]), ([100, 100, 10], [0.5, 0.5, 0]), ([None, 7], [0.5, 0.5])],
)
def test_slices_follow_the_declared_bandwidth(swarm, bandwidths, shares):
    size, codecs = 25_600, [Counting() for _ in bandwidths]
    tensors = [randn(size, seed=seed) for seed in range(len(codecs))]
    expected = mean_of(tensors)
    each = [{"bandwidth": b, "compression": codec} for b, codec in zip(bandwidths, codecs, strict=True)]
    step_all(group_of(swarm, tensors, each, part_size_bytes=1024))
    # Each peer encodes its whole input, and the mean of its own slice.
    assert [sum(codec.sizes) / size - 1 for codec in codecs] == pytest.approx(shares, abs=0.011)
    torch.testing.assert_close(tensors[0].double(), expected, rtol=0, atol=1e-6)


@on_any_device
def test_float16_stays_within_its_rounding(swarm, device):
    tensors = [randn(200_000, seed=seed).to(device) for seed in range(3)]
    expected, largest = mean_of(tensors, [1, 2, 0]), max(float(tensor.abs().max()) for tensor in tensors)
    step_all(group_of(swarm, tensors, compression=Float16Compression()), [1, 2, 0])
    for tensor in tensors:  # Three roundings: of the inputs, of the mean, and the member's own residual.
        assert 1e-5 < (tensor.cpu() - expected).abs().max() <= 3 * largest * 2**-11


@CODECS
def test_equal_tensors_are_unchanged_by_100_rounds(swarm, codec):
    original = randn(1000, seed=0) * torch.logspace(-10, 10, 1000)
    tensors = [original.clone() for _ in range(3)]
    peers = group_of(swarm, tensors, compression=codec)
    for _ in range(100):
        step_all(peers, [1, 2, 4])
    assert all(torch.equal(tensor, original) for tensor in tensors)


def test_maximum_and_all_gather_segments_ride_with_the_mean(swarm):
    class Mixed(covey.DecentralizedAverager):
        def __init__(self, seed):
            self.mean, self.shown = randn(500, seed=seed), randn(700, seed=seed + 10)
            self.peak = (randn(300, seed=seed + 20) * 1000).long() + 2**60
            super().__init__(self.mean, swarm(), start=True, prefix="mixed", target_group_size=3, part_size_bytes=512)

        def _segments(self, alpha):
            return [
                *super()._segments(alpha),
                segment_of("peak", {"p": self.peak}, rule=Rule.MAXIMUM),
                segment_of("shown", {"s": self.shown}, rule=Rule.GATHER),
            ]

    peers = sorted((Mixed(seed) for seed in range(3)), key=lambda peer: peer.peer_id)
    mean, peak = mean_of([peer.mean for peer in peers]), torch.stack([peer.peak for peer in peers]).amax(0)
    shown = torch.stack([peer.shown for peer in peers])
    step_all(peers)
    assert_agree_on(mean, [peer.mean for peer in peers])
    for peer, own in zip(peers, shown, strict=True):
        assert torch.equal(peer.peak, peak)
        assert torch.equal(torch.stack(peer._source.gathered["shown"]), shown)
        assert torch.equal(peer.shown, own)


def test_the_switch_interval_is_short_only_during_a_round(swarm):
    peers = group_of(swarm, [torch.zeros(3), torch.ones(3)])
    usual = sys.getswitchinterval()
    controls = begin(peers, require_trigger=True)
    eventually(lambda: sys.getswitchinterval() < usual)
    for control in controls:
        control.allow_allreduce()
    assert all(len(control.result()) == 2 for control in controls)
    eventually(lambda: sys.getswitchinterval() == usual)
