"""Each failure names its cause, and leaves the caller's tensors as they were."""

import socket

import pytest
import torch

import covey
from covey.averaging import AveragingStage
from covey.compression import CompressionInfo, Float16Compression, NoCompression
from covey.errors import (
    AveragingError,
    GroupingError,
    LimitError,
    MismatchError,
    NonFiniteError,
    NotRunningError,
    ZeroWeightError,
)
from tests.averaging.helpers import PATIENCE, assert_agree_on, averager, begin, group_of, ids, mean_of, randn, step_all
from tests.support import eventually

SHARED = torch.zeros(3)


@pytest.mark.parametrize(
    ("tensors", "options", "error", "cause"),
    [
        ([SHARED, torch.arange(3)], {}, ValueError, "tensor 1 is torch.int64"),
        ([torch.zeros(2, dtype=torch.complex64)], {}, ValueError, "complex64"),
        ([[1.0]], {}, TypeError, "tensor 0 is a list"),
        ([torch.eye(2).to_sparse()], {}, ValueError, "sparse"),
        ([torch.zeros(2, device="meta")], {}, ValueError, "meta"),
        ([torch.zeros(1).expand(3)], {}, ValueError, "expanded"),
        ([SHARED, SHARED.detach()], {"averaging_alpha": 0.5}, ValueError, "tensors 0 and 1 share memory"),
        (SHARED, {"averaging_alpha": 0}, ValueError, "averaging_alpha"),
        (SHARED, {"prefix": "a.b"}, ValueError, "without dots"),
        (SHARED, {"target_group_size": 1}, ValueError, "target_group_size"),
        (SHARED, {"initial_group_bits": "012"}, ValueError, "zeros and ones"),
        (SHARED, {"bandwidth": -1}, ValueError, "bandwidth"),
        (SHARED, {"compression": Float16Compression}, TypeError, "compression must be a codec"),
        (SHARED, {"auxiliary": True, "client_mode": True}, ValueError, "auxiliary"),
        (SHARED, {"allow_state_sharing": True, "client_mode": True}, ValueError, "cannot share"),
        (SHARED, {"tensor_infos": [CompressionInfo.from_tensor(torch.zeros(4))]}, ValueError, "tensor_infos"),
    ],
)
def test_bad_constructor_arguments(swarm, tensors, options, error, cause):
    with pytest.raises(error, match=cause):
        averager(swarm(), tensors, **options)


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"weight": -1}, ValueError, "weight.*-1"),
        ({"weight": float("nan")}, ValueError, "weight.*nan"),
        ({"weight": float("inf")}, ValueError, "weight.*inf"),
        ({"timeout": -1}, ValueError, "timeout"),
        ({"gather": bytes(1 << 17)}, LimitError, "gather"),
        ({"gather": object()}, TypeError, "object"),
        ({"require_trigger": True}, ValueError, "wait=False"),
    ],
)
def test_a_bad_step_does_not_spoil_the_next(swarm, options, error, cause):
    tensors = [torch.zeros(3), torch.ones(3)]
    peers = group_of(swarm, tensors)
    with pytest.raises(error, match=cause):
        peers[0].step(**options)
    assert not tensors[0].any()
    step_all(peers)
    assert tensors[0].eq(0.5).all()


def test_a_step_needs_a_start_and_the_original_shapes(swarm):
    tensor = torch.zeros(3)
    peer = averager(swarm(), tensor, start=False)
    with pytest.raises(NotRunningError, match="start=True"):
        peer.step()
    peer.run_in_background()
    tensor.resize_(4)
    with pytest.raises(ValueError, match=r"tensor 0 was float32\[3\] and has become float32\[4\]"):
        peer.step()


def test_a_total_weight_of_zero(swarm):
    tensors = [torch.zeros(3), torch.ones(3)]
    for control in begin(group_of(swarm, tensors), [0, 0]):
        with pytest.raises(ZeroWeightError, match="total weight"):
            control.result(PATIENCE)
    assert [tensor.tolist() for tensor in tensors] == [[0] * 3, [1] * 3]


@pytest.mark.parametrize("options", [{"timeout": 0.2}, {"allow_retries": False}])
def test_nobody_else_is_there(swarm, options):
    with pytest.raises(GroupingError, match="no other peer is there"):
        averager(swarm(), torch.ones(3), min_matchmaking_time=0.1).step(**options)


@pytest.mark.parametrize(
    ("theirs", "options", "cause"),
    [
        ([torch.zeros(3), torch.zeros(5, 2)], {}, r"tensor 1 is float32\[2, 5\] here and float32\[5, 2\] there"),
        ([torch.zeros(3).double(), torch.zeros(1)], {}, r"tensor 0 is float32\[3\] here and float64\[3\] there"),
        ([torch.zeros(3)], {}, r"tensor 1 is float32\[2, 5\] here and absent there"),
        (
            [torch.zeros(3), torch.zeros(2, 5)],
            {"compression": Float16Compression()},
            r"codec is NoCompression\(\) here and Float16Compression\(\) there",
        ),
    ],
)
def test_the_only_partner_differs(swarm, theirs, options, cause):
    ours = [torch.ones(3), torch.ones(2, 5)]
    peer, other = group_of(swarm, [ours, theirs], [{}, options], min_matchmaking_time=0.1)
    with pytest.raises(MismatchError, match=f"{other.peer_id}.*{cause}"):
        eventually(lambda: step_unless_alone(peer))
    assert all(tensor.eq(1).all() for tensor in ours)


def step_unless_alone(peer):
    """Step, but not before the peer has heard of another."""
    try:
        return peer.step(allow_retries=False)
    except GroupingError as error:
        if "no other peer is there" not in str(error):
            raise


def test_the_only_partner_speaks_another_protocol_version(swarm, monkeypatch):
    monkeypatch.setattr(
        "covey.averaging.membership.member.heard_from", lambda _, addresses: addresses
    )  # As if not loopback.
    swarm()
    other, tensor = swarm(), torch.ones(3)
    other.node.host._transport._version += 1  # Its link to the first peer stays, so it can still list itself.
    averager(other, torch.zeros(3))
    peer = averager(swarm(), tensor, min_matchmaking_time=0.1)
    with pytest.raises(GroupingError, match="version"):
        eventually(lambda: step_unless_alone(peer))
    assert tensor.eq(1).all()


def test_the_only_partner_is_unreachable(swarm):
    swarm()
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        port, tensor = deaf.getsockname()[1], torch.ones(3)
        averager(swarm(announce_maddrs=[f"127.0.0.1:{port}"]), torch.zeros(3))
        peer = averager(swarm(client_mode=True), tensor, min_matchmaking_time=0.1)
        with pytest.raises(GroupingError, match=str(port)):
            eventually(lambda: step_unless_alone(peer))
    assert tensor.eq(1).all()


def test_clients_alone_are_told_what_they_lack(swarm):
    swarm()
    peer, _ = group_of(swarm, [torch.ones(3), torch.ones(3)], [{"client_mode": True}] * 2)
    with pytest.raises(GroupingError, match="client mode"):
        peer.step(timeout=0.2)


@pytest.mark.parametrize("codec", [NoCompression(), Float16Compression()], ids=repr)
@pytest.mark.parametrize("poison", [float("nan"), float("inf"), -float("inf")])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_poisoned_member_is_left_out_and_told(swarm, codec, poison, dtype):
    inputs = [[torch.zeros(7), torch.full((50_000,), value, dtype=dtype)] for value in (1.0, 3.0, 50.0)]
    inputs[2][1][-1] = poison  # In the last chunk, when others may have been published with this member in them.
    before = inputs[2][1].clone()
    peers = group_of(swarm, inputs, compression=codec)
    *sound, poisoned = begin(peers)
    with pytest.raises(NonFiniteError, match="tensor 1 holds NaN or infinity"):
        poisoned.result(PATIENCE)
    assert [set(control.result(PATIENCE)) for control in sound] == [ids(peers[:2])] * 2
    assert all(tensors[1].eq(2).all() for tensors in inputs[:2])
    torch.testing.assert_close(inputs[2][1], before, rtol=0, atol=0, equal_nan=True)


def test_a_poisoned_member_of_weight_zero_is_repaired(swarm):
    tensors = [torch.ones(3), torch.full((3,), float("nan"))]
    step_all(group_of(swarm, tensors), [1, 0])
    assert tensors[1].tolist() == [1, 1, 1]


def test_too_few_are_left_to_apply_a_result(swarm):
    tensors = [torch.zeros(3), torch.ones(3), torch.ones(3)]
    peers = group_of(swarm, tensors, min_group_size=3)
    quitter, controls = peers[2].step(wait=False, require_trigger=True), begin(peers[:2], allow_retries=False)
    eventually(lambda: quitter.stage is AveragingStage.AWAITING_TRIGGER)
    quitter.cancel()
    for control in controls:
        with pytest.raises(GroupingError, match=f"{peers[2].peer_id}.*min_group_size=3"):
            control.result(PATIENCE)
    assert [tensor[0] for tensor in tensors] == [0, 1, 1]


class Faulty(NoCompression):
    def __init__(self, fault=None):
        self.fault = fault

    def compress(self, tensor, info, allow_inplace=False):
        if self.fault == "compress" and info.part_index == 3:
            raise RuntimeError("broken in compress")
        return super().compress(tensor, info, allow_inplace)

    def extract(self, serialized_tensor):
        values = super().extract(serialized_tensor)
        if self.fault == "extract" and len(values) < 256:  # Only the last chunk.
            raise RuntimeError("broken in extract")
        return {"short": values[1:], "nan": values * float("nan")}.get(self.fault, values)


@pytest.mark.parametrize("bandwidth", [0, None], ids=["owns nothing", "owns a slice"])
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("compress", "broken in compress"),
        ("extract", "broken in extract"),
        ("short", "values in place of"),
        ("nan", "NaN"),
    ],
)
def test_a_codec_that_fails_on_one_member(swarm, fault, cause, bandwidth):
    tensors = [randn(2000, seed=seed) for seed in range(3)]
    each = [
        {"compression": Faulty()},
        {"compression": Faulty()},
        {"compression": Faulty(fault), "bandwidth": bandwidth},
    ]
    peers = group_of(swarm, tensors, each, part_size_bytes=1024)
    before = {peer.peer_id: tensor.clone() for peer, tensor in zip(peers, tensors, strict=True)}
    first, second, faulty = begin(peers)
    with pytest.raises(AveragingError, match=cause):
        faulty.result(PATIENCE)
    assert torch.equal(tensors[2], before[peers[2].peer_id])
    assert first.result(PATIENCE) == second.result(PATIENCE)
    for tensor in tensors[:2]:
        assert_agree_on(mean_of([before[member] for member in first.result()]), [tensor])


def test_the_dht_must_be_one():
    with pytest.raises(TypeError, match=r"covey\.DHT"):
        covey.DecentralizedAverager(SHARED, "127.0.0.1:1", start=True, prefix="test")
