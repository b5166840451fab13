"""Who is grouped with whom, over real sockets."""

import pytest
import torch

from tests.averaging.helpers import assert_agree_on, averager, group_of, ids, mean_of, randn, step_all
from tests.support import together


@pytest.mark.parametrize(("count", "size", "bits"), [(8, 4, "000"), (16, 2, "")])
def test_averagers_on_one_dht_split_into_full_groups(swarm, count, size, bits):
    dht, tensors = swarm(), [randn(20, seed=seed) for seed in range(count)]
    peers = [averager(dht, tensor, target_group_size=size, initial_group_bits=bits) for tensor in tensors]
    assert peers[0].peer_id == dht.peer_id
    assert len(ids(peers)) == count
    before = {peer.peer_id: tensor.clone() for peer, tensor in zip(peers, tensors, strict=True)}
    results = step_all(peers)
    assert len({frozenset(result) for result in results}) == count // size
    for peer, tensor, result in zip(peers, tensors, results, strict=True):
        assert len(result) == size
        assert peer.peer_id in result
        assert_agree_on(mean_of([before[member] for member in result]), [tensor])


def test_sixteen_peers_pair_up_again_and_again(swarm):
    dht = swarm()
    peers = [averager(dht, torch.zeros(3), target_group_size=2) for _ in range(16)]
    for _ in range(5):
        assert [len(result) for result in step_all(peers)] == [2] * 16


def test_rotation_reaches_the_global_mean(swarm):
    tensors = [randn(50, seed=seed) for seed in range(8)]
    expected = mean_of(tensors)
    peers = group_of(swarm, tensors, [{"initial_group_bits": f"{i // 2:02b}"} for i in range(8)], target_group_size=2)
    for distinct in (4, 2, 1):
        assert [len(result) for result in step_all(peers)] == [2] * 8
        if distinct > 1:
            assert not torch.allclose(tensors[0].double(), expected, atol=1e-3)
    for tensor in tensors:
        assert_agree_on(expected, [tensor])


def test_lonely_peers_drop_bits_until_they_meet(swarm):
    tensors = [torch.zeros(3), torch.ones(3)]
    peers = group_of(swarm, tensors, [{"initial_group_bits": b} for b in ("000", "011")], min_matchmaking_time=0.1)
    assert [set(result) for result in step_all(peers)] == [ids(peers)] * 2
    assert tensors[0].tolist() == [0.5] * 3
    assert [len(peer.get_group_bits()) for peer in peers] == [3, 3]


def test_four_peers_that_start_at_once_form_one_group(swarm):
    dhts = [swarm() for _ in range(4)]
    for attempt in range(50):

        def start_and_step(dht, prefix=f"attempt{attempt}"):
            with averager(dht, torch.zeros(3), prefix=prefix, target_group_size=4, min_matchmaking_time=5) as peer:
                return set(peer.step(timeout=60))

        assert together(start_and_step, dhts) == [{dht.peer_id for dht in dhts}] * 4


def test_without_a_target_size_everyone_present_is_grouped(swarm):
    peers = group_of(swarm, [torch.zeros(3) for _ in range(3)], target_group_size=None)
    for _ in range(3):
        assert [set(result) for result in step_all(peers)] == [ids(peers)] * 3


def test_a_short_group_starts_when_the_window_ends(swarm):
    peers = group_of(swarm, [torch.zeros(3), torch.ones(3)], target_group_size=8, min_matchmaking_time=0.2)
    assert [set(result) for result in step_all(peers)] == [ids(peers)] * 2


def test_prefixes_do_not_mix(swarm):
    dht, tensors = swarm(), [torch.full((2,), value) for value in (0.0, 10.0, 2.0, 30.0)]
    step_all([averager(dht, t, prefix=p, target_group_size=2) for t, p in zip(tensors, "abab", strict=True)])
    assert [tensor[0] for tensor in tensors] == [1, 20, 1, 20]


def test_set_group_bits_moves_a_peer_to_another_pool(swarm):
    peers = group_of(swarm, [torch.zeros(3), torch.ones(3)], [{}, {"initial_group_bits": "00101011101010"}])
    peers[0].set_group_bits("00101011101010")
    assert peers[0].get_group_bits() == "00101011101010"
    assert set(step_all(peers)[0]) == ids(peers)
