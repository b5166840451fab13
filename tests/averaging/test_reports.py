import logging

import pytest
import torch

import covey
from covey.averaging import AveragingStage
from covey.errors import NonFiniteError, TooSlowError
from tests.averaging.helpers import PATIENCE, assert_agree_on, begin, group_of, ids, mean_of, randn, step_all
from tests.support import eventually


@pytest.mark.parametrize(("codec", "size"), [(covey.NoCompression(), 4), (covey.Float16Compression(), 2)], ids=repr)
def test_a_report_counts_the_members_and_their_bytes(swarm, caplog, codec, size):
    caplog.set_level(logging.DEBUG, "covey.averaging.peer")
    count = 3 << 16
    peers = group_of(swarm, [randn(count, seed=seed) for seed in range(3)], compression=codec)
    assert peers[0].last_report is None
    controls = begin(peers, [1, 2, 3])
    for peer, control in zip(peers, controls, strict=True):
        control.result(PATIENCE)
        report = control.report
        assert report is peer.last_report
        assert [report.members[other.peer_id].weight for other in peers] == [1, 2, 3]
        assert [member.share for member in report.members.values()] == pytest.approx([1 / 3] * 3)
        assert report.bytes_sent == report.bytes_received == count * size * 4 // 3
        assert (report.attempts, report.error) == (1, None)
        assert report.last_to_ask in ids(peers)
        assert min(report.grouping_seconds, report.transfer_seconds, report.applying_seconds) > 0
        assert str(report) in caplog.text


def test_a_report_names_who_kept_the_others_waiting(swarm):
    early, late = group_of(swarm, [randn(10, seed=seed) for seed in range(2)])
    controls = [early.step(wait=False), late.step(wait=False, require_trigger=True)]
    eventually(lambda: controls[0].stage is AveragingStage.RUNNING_ALLREDUCE)
    controls[1].allow_allreduce()
    controls[0].result(PATIENCE)
    assert early.last_report.waited_for == late.peer_id


def test_a_failed_round_leaves_a_report_too(swarm):
    peers = group_of(swarm, [torch.ones(9), torch.ones(9), torch.full((9,), torch.nan)])
    controls = begin(peers)
    with pytest.raises(NonFiniteError):
        controls[2].result(PATIENCE)
    assert "NaN" in controls[2].report.error
    controls[0].result(PATIENCE)
    report = controls[0].report
    assert report.attempts == 2
    assert report.members[peers[2].peer_id].weight is None
    assert "NaN" in report.members[peers[2].peer_id].loss


def test_one_members_max_slowdown_leaves_out_a_declared_slow_link(swarm):
    tensors = [randn(100, seed=seed) for seed in range(3)]
    expected, untouched = mean_of(tensors[:2]), tensors[2].clone()
    each = [{"bandwidth": 100, "max_slowdown": 4}, {"bandwidth": 100}, {"bandwidth": 15}]
    *fast, slow = begin(peers := group_of(swarm, tensors, each))
    with pytest.raises(TooSlowError, match=r"5\.0 times as long"):
        slow.result(PATIENCE)
    assert [control.result(PATIENCE).keys() for control in fast] == [ids(peers[:2])] * 2
    assert_agree_on(expected, tensors[:2])
    assert torch.equal(tensors[2], untouched)


@pytest.mark.parametrize("limit", [1, 0, -2, float("nan"), "3x"])
def test_a_senseless_max_slowdown_is_refused(swarm, limit):
    with pytest.raises(ValueError, match="max_slowdown"):
        group_of(swarm, [torch.ones(1)] * 2, max_slowdown=limit)


def test_a_fixed_number_of_streams_carries_an_exact_round(swarm):
    tensors = [randn(1 << 21, seed=seed) for seed in range(2)]
    peers = [
        covey.DecentralizedAverager(tensor, swarm(parallel_streams=n), start=True, prefix="p", target_group_size=2)
        for tensor, n in zip(tensors, [4, 2], strict=True)
    ]

    def streams_after_a_round():
        for seed, tensor in enumerate(tensors):
            tensor.copy_(randn(1 << 21, seed=seed))
        expected = mean_of(tensors)
        step_all(peers)
        assert_agree_on(expected, tensors)
        return [peer.last_report.members[other.peer_id].streams for peer, other in (peers, peers[::-1])]

    eventually(lambda: streams_after_a_round() == [4, 2])
    link = peers[0].dht.node.host.link_to(peers[1].dht.peer_id)
    assert len(link.data_connections.channels) == 4


@pytest.mark.parametrize("count", [0, 17, 1.5])
def test_a_senseless_number_of_streams_is_refused(swarm, count):
    with pytest.raises(ValueError, match="parallel_streams"):
        swarm(parallel_streams=count)
