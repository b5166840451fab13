"""Which samples a swarm trains on."""

import collections

import pytest
import torch
from torch.utils.data import ChainDataset

from covey.data import Shards, SwarmLoader
from covey.errors import MismatchError
from covey.optim import DiLoCo
from tests.optim.readers import Reader, counted_in_order, numbers, one_pass_with_churn
from tests.support import eventually

MODES = {
    "default": {"target_batch_size": 40},
    "delayed": {"target_batch_size": 40, "delay_grad_averaging": True},
    "DiLoCo": {"strategy": DiLoCo(3)},
}


def shard(number):
    """Of unequal lengths, and one is empty."""
    return range(number * (number - 1) // 2, number * (number + 1) // 2)


STREAM, STREAM_SIZE = Shards(shard, 64), 64 * 63 // 2


@pytest.mark.parametrize("size", [1, 7, 1025, 5000])
def test_alone_each_pass_is_another_permutation(swarm, size):
    reader = Reader(swarm(), numbers(size), size, target_batch_size=1)
    reader.train_until(2)
    first, second = reader.counted[0], reader.counted[1]
    assert sorted(first) == sorted(second) == list(range(size))
    assert reader.loader.position.passes == 2
    if size > 1000:
        assert abs(torch.corrcoef(torch.tensor([first, second, list(range(size))])).triu(1)).max() < 0.2


@pytest.mark.parametrize("mode", MODES)
def test_peers_that_come_and_go_skip_nothing_and_hardly_repeat(swarm, mode):
    swarm()
    dataset = STREAM if mode == "DiLoCo" else numbers(STREAM_SIZE)
    counted = one_pass_with_churn(lambda: Reader(swarm(), dataset, **MODES[mode]))
    assert set(counted) == set(range(STREAM_SIZE))
    most = counted[: STREAM_SIZE * 3 // 4]  # Near the end, some peers are already in the next pass.
    assert len(set(most)) > 0.98 * len(most)


@pytest.mark.parametrize("dataset", [numbers(STREAM_SIZE), STREAM], ids=["indexed", "stream"])
def test_with_workers_the_position_survives_a_rollback_a_restart_and_a_wiped_disk(swarm, tmp_path, dataset):
    def join():
        return Reader(swarm(), dataset, 8, {"num_workers": 2}, target_batch_size=40)

    swarm()
    first = join()
    first.train_until(5)
    first.step()
    first.opt.save_checkpoint(tmp_path / "file")
    kept = counted_in_order([first])
    first.train_until(9)
    first.opt.roll_back(tmp_path / "file")
    first.counted.clear()
    first.train_until(8)
    first.opt.save_checkpoint(tmp_path / "file")
    first.opt.shutdown()

    second = join()
    second.opt.load_checkpoint(tmp_path / "file")
    second.train_until(12)
    third = join()
    third.opt.load_state_from_peers()
    second.opt.shutdown()
    eventually(lambda: third.opt.tracker.global_progress.num_peers == 1)
    while not third.loader.position.passes:
        third.step()
    times = collections.Counter(
        kept + [n for r in (first, second, third) for e, own in r.counted.items() if e >= 5 for n in own]
    )
    assert times.keys() == set(range(STREAM_SIZE))
    assert times.total() < STREAM_SIZE + 40 + 2 * 64  # The last epoch, and the other worker's shard, reach into pass 2.


def test_the_loop_ends_with_the_run(swarm):
    reader = Reader(swarm(), numbers(9), target_batch_size=8, max_epochs=3)
    batches = 0
    for _ in reader.loader:
        reader.model(torch.ones(4).double()).backward()
        reader.opt.step(batch_size=4)
        batches += 1
    assert (batches, reader.loader.passes) == (6, 1)


def test_bad_input(swarm, tmp_path, caplog):
    with pytest.raises(TypeError, match=r"ChainDataset cannot be indexed; .*Shards"):
        SwarmLoader(ChainDataset([]), 4)
    with pytest.raises(TypeError, match="takes no shuffle"):
        SwarmLoader([1], 4, shuffle=True)
    with pytest.raises(ValueError, match="data set is empty"):
        SwarmLoader([], 4)
    with pytest.raises(RuntimeError, match="as data="):
        next(iter(SwarmLoader([1], 4)))
    with pytest.raises(ValueError, match="every shard of the data is empty"):
        Reader(swarm(), Shards(lambda _: [], 3), run_id="empty", target_batch_size=4).step()

    reader = Reader(swarm(), numbers(100), target_batch_size=4)
    with pytest.raises(MismatchError, match=r"101 samples .* here and '100 samples"):
        Reader(swarm(), numbers(101), target_batch_size=4)
    reader.train_until(2)
    reader.opt.save_checkpoint(tmp_path / "file")
    other = Reader(swarm(), numbers(50), run_id="other", target_batch_size=4)
    other.opt.load_checkpoint(tmp_path / "file")
    assert "other data than 50 samples" in caplog.text
    assert not other.loader.position.shared.any()
