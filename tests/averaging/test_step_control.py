"""Steering a step that runs in the background, and the limits on members that hold one up."""

import asyncio
import threading

import pytest
import torch

import covey
from covey.averaging import AveragingStage
from covey.errors import AveragingError, NotRunningError
from tests.averaging.helpers import PATIENCE, begin, group_of, ids, step_all
from tests.support import eventually


def reach(control, stage):
    eventually(lambda: control.stage is stage)


@pytest.fixture
def tensors():
    return [torch.full((1000,), 0.0), torch.full((1000,), 8.0)]


def values(tensors):
    return [tensor.unique().item() for tensor in tensors]


def test_a_trigger_holds_the_data_until_weight_and_values_are_ready(swarm, tensors):
    first, second = group_of(swarm, tensors)
    held = first.step(wait=False, require_trigger=True)
    reach(held, AveragingStage.LOOKING_FOR_GROUP)
    eager = second.step(wait=False)
    reach(held, AveragingStage.AWAITING_TRIGGER)
    reach(eager, AveragingStage.RUNNING_ALLREDUCE)
    assert (held.triggered, held.began_allreduce, eager.triggered, eager.began_allreduce) == (False, False, True, True)
    with pytest.raises(RuntimeError, match="weight cannot change"):
        eager.weight = 5
    with first.get_tensors() as (tensor,):
        tensor.fill_(4)
    held.weight = 3
    held.allow_allreduce()
    held.allow_allreduce()
    assert held.result() == eager.result()
    assert held.stage is AveragingStage.FINISHED
    assert not held.cancel()
    assert values(tensors) == [5, 5]


def test_moving_the_scheduled_time_ends_the_window(swarm, tensors):
    peers = group_of(swarm, tensors, target_group_size=4, min_matchmaking_time=PATIENCE * 2)
    later = covey.get_dht_time() + 1000
    controls = begin(peers, scheduled_time=later, timeout=2000)
    for control in controls:
        reach(control, AveragingStage.LOOKING_FOR_GROUP)
        assert control.scheduled_time == pytest.approx(later, abs=0.01)
        assert control.deadline > later
    for peer in peers:  # A window that ends before they have met would only be followed by another.
        eventually(lambda peer=peer: peer._peer.matchmaker._pool.roster.members)
    for control in controls:
        control.scheduled_time = covey.get_dht_time()
    assert [set(control.result(PATIENCE)) for control in controls] == [ids(peers)] * 2


def test_a_cancelled_search_leaves_no_trace(swarm, tensors):
    peers = group_of(swarm, tensors)
    control = peers[0].step(wait=False, gather="cancelled")
    reach(control, AveragingStage.LOOKING_FOR_GROUP)
    assert control.cancel()
    assert control.stage is AveragingStage.FINISHED
    assert values(tensors) == [0, 8]
    assert step_all(peers, gather="next") == [dict.fromkeys(ids(peers), "next")] * 2


@pytest.mark.parametrize("stage", [AveragingStage.AWAITING_TRIGGER, AveragingStage.RUNNING_ALLREDUCE])
def test_the_others_finish_without_a_member_that_cancels(swarm, tensors, stage):
    tensors.append(torch.full((1000,), 100.0))
    peers = group_of(swarm, tensors)
    *others, quitter = begin(peers, require_trigger=True)
    for control in (*others, quitter):
        reach(control, AveragingStage.AWAITING_TRIGGER)
    if stage is AveragingStage.RUNNING_ALLREDUCE:
        quitter.allow_allreduce()
        reach(quitter, stage)
    assert quitter.cancel()
    with peers[2].get_tensors():  # The round gives the lock back once it has left.
        for control in others:
            control.allow_allreduce()
    assert [set(control.result(PATIENCE)) for control in others] == [ids(peers[:2])] * 2
    assert values(tensors) == [4, 4, 100]


async def test_a_control_can_be_awaited(swarm, tensors):
    peers = group_of(swarm, tensors)
    assert [set(result) for result in await asyncio.gather(*begin(peers))] == [ids(peers)] * 2
    assert values(tensors) == [4, 4]


def test_a_trigger_that_never_comes_times_out(swarm, tensors):
    (peer,) = group_of(swarm, tensors[:1], min_group_size=1)
    step_all([peer])
    with pytest.raises(AveragingError, match="allow_allreduce"):
        peer.step(wait=False, require_trigger=True, timeout=1).result(PATIENCE)


def test_a_round_waits_for_get_tensors(swarm, tensors):
    peers = group_of(swarm, tensors)
    with peers[0].get_tensors() as (tensor,):
        controls = begin(peers)
        reach(controls[1], AveragingStage.RUNNING_ALLREDUCE)
        for wait in (peers[0].step, controls[0].result):
            with pytest.raises(RuntimeError, match="inside get_tensors"):
                wait()
        tensor.fill_(2)
    assert controls[0].result() == controls[1].result()
    assert values(tensors) == [5, 5]


def test_shutdown_ends_a_step_and_refuses_the_next(swarm, tensors):
    peer, _ = group_of(swarm, tensors)
    control = peer.step(wait=False)
    reach(control, AveragingStage.LOOKING_FOR_GROUP)
    peer.shutdown()
    for call in (control.result, peer.step):
        with pytest.raises(NotRunningError, match="shut down"):
            call()


@pytest.mark.parametrize("option", ["sender_timeout", "next_chunk_timeout"])
def test_a_silent_sender_is_left_out(swarm, tensors, option):
    tensors.append(torch.full((1000,), 100.0))
    each = [{option: 1, "reducer_timeout": PATIENCE}, {"bandwidth": 0}, {"bandwidth": 0}]
    peers = group_of(swarm, tensors, each)
    with peers[2].get_tensors():
        controls = begin(peers, allow_retries=False)
        assert [set(control.result(PATIENCE)) for control in controls[:2]] == [ids(peers[:2])] * 2
    assert isinstance(controls[2].exception(PATIENCE), AveragingError)
    assert values(tensors) == [4, 4, 100]


@pytest.mark.parametrize(
    ("options", "sender", "reducer"),
    [
        ({"next_chunk_timeout": 3}, 3, 6),
        ({"next_chunk_timeout": 3, "sender_timeout": float("inf")}, None, None),
        ({"sender_timeout": 3, "reducer_timeout": float("inf")}, 3, None),
    ],
)
def test_an_infinite_timeout_takes_no_default(swarm, options, sender, reducer):
    [peer] = group_of(swarm, [torch.zeros(3)], min_group_size=1, start=False, **options)
    assert (peer._options.timeouts.sender, peer._options.timeouts.reducer) == (sender, reducer)


def test_a_deadline_can_be_lifted(swarm, tensors):
    control = group_of(swarm, tensors)[0].step(wait=False, timeout=PATIENCE)
    assert 0 < control.get_timeout() <= PATIENCE
    control.deadline = float("inf")
    assert control.deadline == control.get_timeout() == float("inf")
    assert control.cancel()
    control.deadline = covey.get_dht_time() - 1
    assert control.get_timeout() == 0


def test_a_silent_reducer_is_left_out(swarm, tensors):
    released = threading.Event()

    class Stuck(covey.NoCompression):
        def extract(self, serialized_tensor):
            if self is stuck:
                released.wait(PATIENCE)
            return super().extract(serialized_tensor)

    stuck = Stuck()
    each = [{"compression": Stuck(), "bandwidth": 0, "reducer_timeout": 1}, {"compression": stuck, "auxiliary": True}]
    peers = group_of(swarm, [tensors[0], torch.ones(1000), tensors[1]], [*each, each[0] | {"reducer_timeout": None}])
    try:
        controls = begin(peers)
        assert set(controls[0].result(PATIENCE)) == set(controls[2].result(PATIENCE)) == ids(peers[::2])
    finally:
        released.set()
    assert values(tensors) == [4, 4]


def test_allreduce_timeout_names_who_was_late(swarm, tensors):
    peers = group_of(swarm, tensors, [{"allreduce_timeout": 0.2}, {}])
    peers[1].step(wait=False, require_trigger=True)
    with pytest.raises(AveragingError, match=f"allreduce_timeout.*{peers[1].peer_id}"):
        peers[0].step()
    assert values(tensors) == [0, 8]
