"""A stable group meets again without its leader, and gives way as soon as it is out of date."""

import pytest
import torch

from covey.errors import GroupingError
from tests.averaging.helpers import PATIENCE, averager, group_of, ids
from tests.support import eventually, together


def step(peers, **options):
    return together(lambda peer: peer.step(timeout=PATIENCE, **options), peers)


@pytest.fixture
def tensors():
    return [torch.full([1000], value) for value in (0.0, 3.0, 6.0)]


def test_only_the_first_round_asks_a_leader(swarm, tensors):
    peers = group_of(swarm, tensors)
    for turn in range(3):
        tensors[turn] += 3
        assert step(peers, gather="same") == [dict.fromkeys(ids(peers), "same")] * 3
        assert [peer.last_report.is_standing for peer in peers] == [turn > 0] * 3
        assert torch.stack(tensors).eq(4 + turn).all()


def test_what_is_gathered_is_never_stale(swarm, tensors):
    peers = group_of(swarm, tensors)
    for news in "aabbc":
        results = together(lambda peer, news=news: peer.step(gather=news if peer is peers[0] else ""), peers)
        assert [result[peers[0].peer_id] for result in results] == [news] * 3


def test_a_newcomer_is_in_the_next_round(swarm, tensors):
    peers = group_of(swarm, tensors[:2], target_group_size=None, min_matchmaking_time=0.5)
    for peer in peers:
        eventually(lambda peer=peer: peer._peer.matchmaker._pool.roster.members)
    step(peers)
    peers.append(averager(swarm(), tensors[2]))
    for peer in peers:
        eventually(lambda peer=peer: len(peer._peer.matchmaker._pool.roster.members) == 2)
    assert [set(result) for result in step(peers)] == [ids(peers)] * 3


def test_a_member_that_stays_away_costs_a_window_and_its_tensor_is_untouched(swarm, tensors):
    *peers, idle = everyone = group_of(swarm, tensors)
    step(everyone)
    tensors[0] += 2
    for peer in peers:
        object.__setattr__(peer._options.grouping, "window", 1.0)
    assert [set(result) for result in step(peers)] == [ids(peers)] * 2
    assert [tensor.unique().item() for tensor in tensors] == [4, 4, 3]
    with pytest.raises(GroupingError):
        idle.step(timeout=0.2)
