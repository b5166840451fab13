import pytest

from covey.pipeline import plan, reports, worker
from tests.simulation import pipelines
from tests.simulation.loop import BrokenPromise
from tests.simulation.world import simulate


@pytest.mark.parametrize("seed", [0, 1, 2, 3, 40])
def test_every_version_is_one_processs_under_faults(seed):
    assert simulate(pipelines.random_pipeline_faults, seed) == "finished"


@pytest.mark.parametrize(("how", "most_seconds"), [("kill", 1.2), ("vanish", 3)])
def test_a_lost_replica_costs_at_most_one_attempt_and_no_batch(how, most_seconds):
    seconds, repeated = simulate(pipelines.replica_lost, 1, how=how)
    assert seconds < most_seconds
    assert repeated <= 1


@pytest.mark.parametrize("seed", range(3))
def test_a_source_that_has_missed_epochs_sends_just_the_batches_that_did_not_count(seed):
    simulate(pipelines.source_misses_epochs, seed)


@pytest.mark.parametrize("seed", range(3))
def test_a_replica_with_a_wrong_scale_never_counts_and_is_the_only_one_to_raise(seed):
    assert simulate(pipelines.wrong_scale, seed) <= 8


def test_a_replica_that_was_too_slow_for_any_work_is_tried_again_at_little_cost(monkeypatch):
    monkeypatch.setattr(worker, "_MICROBATCHES_BETWEEN_TRIALS", 5)
    simulate(pipelines.slow_replica, 0)


def test_a_lost_stage_comes_back_from_a_folder_that_another_stage_has():
    simulate(pipelines.stage_comes_back_from_a_spare_copy, 0)


def test_a_replica_that_misses_the_end_takes_the_final_weights():
    assert simulate(pipelines.replica_misses_the_end, 0) == [5, 5, 5]


def test_peers_move_when_half_of_a_stage_leaves():
    assert simulate(pipelines.half_of_a_stage_leaves, 0) >= 0.9


def test_the_ledger_notices_stages_that_step_on_different_batches(monkeypatch):
    """Without the tallies, a replica that dies with its gradient goes unnoticed."""
    monkeypatch.setattr(reports.Tally, "__add__", lambda *_: reports.Tally(0, 16))
    monkeypatch.setattr(plan, "is_staged_in", lambda commit, staged: staged is not None)
    with pytest.raises(BrokenPromise, match=r"wrong samples|from one process"):
        simulate(pipelines.replica_lost, 1, how="kill")
