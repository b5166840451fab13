from unittest import mock

import pytest

from covey.run.progress import Fault
from covey.run.timing import Timing
from covey.run.version import Ancestry, Version
from tests.simulation import accidents, training
from tests.simulation.loop import BrokenPromise
from tests.simulation.world import simulate


def test_random_accidents_break_no_promise():
    for seed in range(40):
        simulate(accidents.random_accidents, seed)


def test_a_peer_that_has_trained_alone_can_apply_the_result_of_another_that_has():
    simulate(accidents.random_accidents, 90)


def test_a_peer_that_leaves_a_round_for_nan_is_not_called_late():
    with mock.patch.object(Timing, "note_absent", autospec=True, side_effect=Timing.note_absent) as noted:
        assert simulate(accidents.batches_with_nan, 0) > 0
    assert not any(absent for (_, absent), _ in noted.call_args_list)


@pytest.mark.parametrize("seed", range(3))
def test_peers_that_restart_together_wait_for_each_other_to_load(seed):
    assert simulate(accidents.restart_from_checkpoints, seed) == [0, 0, 0]


def by_epochs(version):
    return version.generation, version.epoch, version.is_final, version.phase, version.samples, (), version.history


def test_the_ledger_catches_a_fork_that_epochs_decide():
    with mock.patch.object(Version, "rank", property(by_epochs)), pytest.raises(BrokenPromise, match="gave up a state"):
        simulate(accidents.small_side_with_more_epochs, 0)


@pytest.mark.parametrize(
    ("shortcut", "complaint", "first_seed"),
    [
        (mock.patch.object(Version, "is_rival_of", return_value=False), "another start replaced", 6),
        (mock.patch.object(Ancestry, "has_training_beyond", return_value=False), "threw away|is nowhere", 0),
    ],
    ids=["any start may replace", "nothing is saved"],
)
def test_the_ledger_catches_each_shortcut(shortcut, complaint, first_seed):
    def complaints():
        for seed in range(first_seed, 300):
            try:
                simulate(accidents.random_accidents, seed)
            except BrokenPromise as error:
                yield str(error)

    with shortcut:
        assert any(any(part in found for part in complaint.split("|")) for found in complaints())


def test_the_side_with_more_samples_wins_and_the_other_is_saved():
    ((lone_epochs, lone_samples), (epochs, samples)), _, loner = simulate(accidents.small_side_with_more_epochs, 0)
    assert lone_epochs > epochs
    assert lone_samples < samples
    assert [version.epoch >= lone_epochs for version in loner.saved] == [True]


def test_a_small_side_that_reaches_the_last_epoch_ends_nobody_elses_training():
    (_, (epochs, _)), final, _ = simulate(accidents.small_side_with_more_epochs, 0, max_epochs=20)
    assert epochs < final.epoch == 20


def test_a_stop_on_the_small_side_ends_the_run_with_the_larger_sides_state():
    (_, (epochs, samples)), final, loner = simulate(accidents.small_side_with_more_epochs, 0, stops=True)
    assert final.epoch <= epochs + 2
    assert final.samples >= samples
    assert loner.version.history == final.history


@pytest.mark.parametrize("how", ["trained apart", "run", "another run", "released checkpoint"])
def test_a_state_of_another_start_gets_an_error_and_replaces_nobody(how):
    stray, members = simulate(accidents.foreign_state, 0, how=how)
    assert "roll_back" in str(stray.error)
    assert [member.version.epoch < 20 for member in members] == [True] * 3


@pytest.mark.parametrize(("how", "swarm_epochs"), [("imposed", 10), ("run", 1), ("released checkpoint", 1)])
def test_it_replaces_fresh_peers_and_those_on_whom_it_is_imposed(how, swarm_epochs):
    stray, members = simulate(accidents.foreign_state, 0, how=how, swarm_epochs=swarm_epochs)
    assert stray.error is None
    assert [member.version.epoch >= 60 for member in members] == [True] * 3
    assert [bool(member.saved) for member in members] == [how == "imposed"] * 3


@pytest.mark.parametrize("mistake", ["scale", "batch"])
@pytest.mark.parametrize("mode", training.MODES)
def test_a_broken_peer_is_left_out_in_every_mode(mode, mistake):
    seed = list(training.MODES).index(mode)
    options = {"size": 2 + seed % 2, "from_the_start": seed % 4 < 2}
    assert simulate(accidents.broken_peer, seed, mistake=mistake, mode=mode, **options) < 1


@pytest.mark.parametrize("size", [2, 3])
def test_rounding_is_averaged_and_damage_is_reloaded(size):
    share, downloads = simulate(accidents.damaged_weights, 0, error=1e-7, size=size)
    assert (share, downloads) == (pytest.approx(1 / size, rel=1e-3), 0)
    assert simulate(accidents.damaged_weights, 0, error=5.0, size=size) == (pytest.approx(0, abs=1e-12), 1)


@pytest.mark.parametrize(
    ("paces", "target"),
    [((30, 30), 8), ((30, 30), 64), ((28, 28, 28, 28), 16), ((120, 120), 16)],
    ids=str,
)
def test_batches_that_outlast_the_window_count_in_every_epoch(paces, target):
    counted, *_ = simulate(accidents.slow_batches, target, paces=paces, target_batch_size=target, epochs=4)
    assert counted == [list(range(len(paces)))] * 4


def test_a_slower_peer_is_awaited_where_that_gains_more_than_it_costs():
    counted, *_ = simulate(accidents.slow_batches, 0, paces=(20, 35), target_batch_size=8, epochs=5)
    assert counted[1:] == [[0, 1]] * 4  # Its pace is unknown until its first batch has ended.


def test_a_peer_that_was_awaited_past_the_window_counts_though_its_status_outruns_its_request():
    options = {"target_batch_size": 8, "matchmaking_time": 3, "jitter": 1, "delay": 0.25}
    counted, *_ = simulate(accidents.slow_batches, 1, paces=(15, 15, 20), epochs=3, **options)
    assert counted == [[0, 1, 2]] * 3


def test_a_slow_peer_is_told_and_not_awaited_where_waiting_would_cost_more():
    counted, seconds, trainers = simulate(accidents.slow_batches, 0, paces=(0.5, 0.5, 20), epochs=20)
    assert counted == [[0, 1]] * 20
    assert seconds < 2.6
    assert trainers[2].roster.status.fault is Fault.PACE


def test_local_steps_go_on_while_a_slow_peer_finishes_its_batch():
    counted, _, trainers = simulate(
        accidents.slow_batches, 0, paces=(1, 1, 30), mode="diloco", inner_steps=40, epochs=4
    )
    assert counted == [[0, 1, 2]] * 4
    assert trainers[0].computing_seconds > 0.9 * trainers[2].computing_seconds
