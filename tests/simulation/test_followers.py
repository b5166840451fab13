import pytest

from covey.follow import blocks, outbox
from tests.simulation import followers
from tests.simulation.loop import BrokenPromise
from tests.simulation.world import simulate


@pytest.mark.parametrize("seed", [0, 1, 27, 47])
def test_followers_have_only_the_runs_states_and_get_its_end(seed):
    simulate(followers.followers_under_faults, seed)


@pytest.mark.parametrize(("slow", "most_time"), [(0, 1.7), (2, 3.2)])
def test_the_trainer_sends_one_copy_and_slow_followers_hold_nobody_up(slow, most_time):
    """A slow one alone would take 20 times as long as one copy."""
    time, copies = simulate(followers.spreading, 0, slow=slow)
    assert time < most_time
    assert copies < 1.3


def test_a_follower_that_is_slower_than_the_run_still_gets_whole_epochs():
    epochs, lag = simulate(followers.a_follower_slower_than_the_run, 0)
    assert len(epochs) >= 2
    assert lag <= 1


@pytest.mark.parametrize(
    ("prefetches", "start", "epoch"),
    [
        (True, {"epoch": 0}, 50),
        (False, {"epoch": 1, "origin": b"other"}, 50),
        (True, {"epoch": 80, "origin": b"other"}, 50),
        (True, {"epoch": 40}, 40),
    ],
)
def test_a_follower_keeps_its_weights_until_restarted_trainers_have_the_runs(prefetches, start, epoch):
    assert simulate(followers.a_restart, 0, prefetches=prefetches, seconds=20, **start) == [50, epoch, 51]


@pytest.mark.parametrize("prefetches", [False, True])
def test_a_follower_is_told_if_they_never_get_them(prefetches):
    with pytest.raises(BrokenPromise, match="OriginError: the trainers have started afresh, at epoch 0"):
        simulate(followers.a_restart, 0, prefetches=prefetches, seconds=120, epoch=0)


def test_followers_keep_up_while_a_tenth_is_replaced_in_each_epoch():
    assert simulate(followers.many_followers, 0, size=30, epochs=3)[0] == 1


@pytest.mark.parametrize("seed", range(3))
def test_no_rollout_is_taken_twice(seed):
    simulate(followers.rollouts_under_faults, seed)


def test_the_checks_notice_unverified_blocks_and_claims_that_are_granted_twice(monkeypatch):
    async def grant(outbox, serial, caller):
        outbox._items.pop(serial, None)
        return True

    monkeypatch.setattr(outbox.Outbox, "_grant", grant)
    with pytest.raises(BrokenPromise, match="taken twice"):
        simulate(followers.rollouts_under_faults, 0)
    monkeypatch.setattr(blocks.Blocks, "take", lambda own, index, digest, piece: own._advance(index, digest, (), 0))
    with pytest.raises(BrokenPromise, match="weights that the run never had"):
        simulate(followers.followers_under_faults, 0)
