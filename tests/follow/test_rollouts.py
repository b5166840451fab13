"""The queue of rollouts, on loopback."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import covey
from covey.errors import LimitError
from covey.follow import follower as follower_module
from covey.follow.rollouts import Item
from covey.optim import DiLoCo
from tests.monitor.support import watched
from tests.optim.helpers import Peer, assert_identical, mlp, train, weights_of
from tests.support import eventually, together


def new_worker(dht, **options):
    worker = covey.Follower(dht, "run", mlp(), **{"shutdown_timeout": 0} | options)
    worker.sync()
    return worker


def await_copies(trainer, count):
    eventually(lambda: len(trainer.opt._intake.inbox._copies) == count)


def keep_training(trainer):
    """On a batch for each item. The future has the queue, once the run has ended."""

    def loop(queue):
        for _ in queue:
            trainer.step()
        return queue

    return ThreadPoolExecutor().submit(loop, trainer.opt.rollouts())


def are_idle(trainers, samples):
    """As each of them sees all, with this many in the run's state and in its open epoch."""
    views = [trainer.opt._peer.service.membership for trainer in trainers]
    return all(
        len(peers := [view.status, *view.others()]) == len(trainers)
        and all(peer.is_idle and peer.version.history == view.version.history for peer in peers)
        and view.version.samples + sum(peer.samples_accumulated for peer in peers) == samples
        for view in views
    )


def test_an_item_arrives_whole_with_its_epoch(swarm):
    trainer = Peer(swarm())
    trainer.train_until(2)
    queue, worker = trainer.opt.rollouts(), new_worker(swarm(client_mode=True))
    item = {"ids": torch.arange(6).view(2, 3), "more": [(torch.rand(2).bfloat16(), "é\n"), 1.5, None]}
    assert worker.put(item)
    ids, item["ids"] = item["ids"].clone(), item["ids"].zero_()
    data, epoch, source = queue.get()
    assert (epoch, source, queue.taken) == (2, worker.dht.peer_id, 1)
    assert torch.equal(data["ids"], ids)
    assert torch.equal(data["more"][0][0], item["more"][0][0])
    assert (data["more"][0][1], data["more"][1:]) == ("é\n", [1.5, None])
    with pytest.raises(TimeoutError):
        queue.get(timeout=0.05)


def test_each_item_goes_to_one_trainer(swarm):
    trainers, got = [Peer(swarm()) for _ in range(2)], []
    queues, workers = (
        [each.opt.rollouts() for each in trainers],
        [new_worker(swarm(), max_rollouts=5) for _ in range(3)],
    )

    def work(one):
        if one in workers:
            for number in range(100):
                one.put([workers.index(one), number])
        while one in queues and len(got) < 300:
            with contextlib.suppress(TimeoutError):
                got.append(one.get(timeout=0.05).data)

    together(work, queues + workers)
    assert sorted(got) == [[worker, number] for worker in range(3) for number in range(100)]


@pytest.mark.parametrize("dies", [False, True])
def test_what_a_dead_or_idle_trainer_has_fetched_goes_to_another(swarm, dies):
    trainer, other = Peer(swarm()), Peer(swarm())
    first, worker = other.opt.rollouts(), new_worker(swarm())
    for number in range(10):
        worker.put(number)
    await_copies(other, 10)
    got = [first.get().data for _ in range(3)]
    if dies:
        other.opt.dht.shutdown()
    second = trainer.opt.rollouts()
    assert sorted(got + [second.get().data for _ in range(7)]) == list(range(10))
    with pytest.raises(TimeoutError):
        (second if dies else first).get(timeout=0.1)


def test_old_items_are_dropped_and_counted_wherever_they_wait(swarm, tmp_path):
    trainer = Peer(swarm())
    queue, worker = trainer.opt.rollouts(max_age=1, capacity=2), new_worker(swarm())
    for _ in range(5):
        worker.put("of epoch 0")
    await_copies(trainer, 2)
    trainer.train_until(2)
    trainer.opt.save_checkpoint(tmp_path / "saved")
    worker.put("just fresh", epoch=1)
    assert queue.get()[:2] == ("just fresh", 1)
    eventually(lambda: queue.stale == 5)
    worker.sync()
    worker.put("rolled back")
    trainer.opt.roll_back(tmp_path / "saved")
    worker.sync()
    worker.put("new")
    assert queue.get().data == "new"
    eventually(lambda: queue.stale == 6)


def test_items_from_beyond_the_run_or_over_the_trainers_limit_hold_no_others_up(swarm, caplog):
    queue = Peer(swarm(limits=covey.Limits(message_bytes=4 << 20))).opt.rollouts()
    worker = new_worker(swarm())
    worker.put("of trainers that have since restarted", epoch=50)
    worker.put(torch.zeros(1 << 20))
    worker.put("small")
    assert queue.get(timeout=10).data == "small"
    eventually(lambda: (queue.stale, queue.malformed) == (1, 1))
    assert "takes at most 4,128,768 (Limits.message_bytes)" in caplog.text


def test_a_full_queue_holds_its_worker_back(swarm):
    trainer = Peer(swarm())
    queue, worker = trainer.opt.rollouts(), new_worker(swarm(), max_rollouts=2)
    assert [worker.put(0), worker.put(1)] == [True, True]
    with pytest.raises(TimeoutError, match="no trainer took a rollout"):
        worker.put("never", timeout=0.1)
    putting = ThreadPoolExecutor().submit(worker.put, 2)
    assert [queue.get().data for _ in range(3)] == [0, 1, 2]
    assert putting.result()


def test_a_worker_that_leaves_hands_its_items_over(swarm):
    queue, worker = Peer(swarm()).opt.rollouts(), new_worker(swarm(), shutdown_timeout=60)
    for number in range(5):
        worker.put(number)
    worker.dht.shutdown()
    assert sorted(queue.get().data for _ in range(5)) == list(range(5))


def test_bad_items_are_refused_or_dropped_and_the_rest_go_on(swarm, monkeypatch, caplog):
    trainer = Peer(swarm())
    queue, worker = trainer.opt.rollouts(), new_worker(swarm())
    with pytest.raises(TypeError, match=r"the item\['reward'\] is of type set"):
        worker.put({"reward": {1}})
    for item in (torch.zeros(5 << 20), "x" * (17 << 20)):
        with pytest.raises(LimitError, match=r"Limits\.message_bytes"):
            worker.put(item)
    with pytest.raises(ValueError, match=r"call sync\(\) first"):
        covey.Follower(worker.dht, "run", mlp()).put(1)
    with pytest.raises(RuntimeError, match="already has a queue"):
        trainer.opt.rollouts()
    with monkeypatch.context() as patch:
        patch.setattr(follower_module, "item_of", lambda *_: Item(0, 0, 0, b"junk", []))
        worker.put(1)
    worker.put(largest := torch.ones((4 << 20) - (17 << 10)))
    assert torch.equal(queue.get().data, largest)
    assert queue.malformed == 1
    assert f"Dropped a rollout of worker {worker.dht.peer_id}: malformed" in caplog.text


def test_a_trainer_that_waits_keeps_up_with_the_run_and_both_ends_hear_of_its_end(swarm):
    busy, idle = trainers = [Peer(swarm(), matchmaking_time=0.1, shutdown_timeout=60) for _ in range(2)]
    train(trainers, 1)
    worker, ending = new_worker(swarm()), ThreadPoolExecutor().submit(lambda: [busy.train_until(3), busy.opt.finish()])
    assert list(idle.opt.rollouts()) == []
    ending.result()
    assert (idle.opt.finished, idle.opt.local_epoch) == (True, 3)
    assert not worker.put("too late")


def test_a_delayed_round_ends_while_its_trainer_waits_for_the_next_epochs_items(swarm):
    trainer = Peer(swarm(), delay_grad_averaging=True, target_batch_size=4)
    queue, worker = trainer.opt.rollouts(), new_worker(swarm())
    trainer.step()
    ThreadPoolExecutor().submit(lambda: worker.put(worker.sync(1)))
    assert queue.get().data == 1


@pytest.mark.parametrize(
    "options", [{}, {"delay_grad_averaging": True}, {"strategy": DiLoCo(3), "target_batch_size": None}]
)
def test_a_trainer_that_waits_brings_what_it_has_taken_to_the_round(swarm, options):
    waiting, busy = trainers = [Peer(swarm(), **options) for _ in range(2)]
    ending, worker = keep_training(waiting), new_worker(swarm())
    worker.put(0)
    eventually(lambda: waiting.opt.local_progress.steps and waiting.opt.local_progress.is_idle)
    busy.train_until(1)
    assert busy.opt.last_round[waiting.opt.peer_id] == waiting.batch_size
    worker.shutdown()
    busy.opt.finish()
    assert ending.result().taken == 1
    assert_identical(*(weights_of(trainer.model) for trainer in trainers))


def test_trainers_that_are_faster_than_their_workers_fill_each_epoch_and_lose_no_item(swarm):
    trainers = [Peer(swarm(), mlp(seed), target_batch_size=8, max_epochs=3) for seed in range(3)]
    endings, worker = list(map(keep_training, trainers)), new_worker(swarm())
    for number in range(6):
        eventually(lambda number=number: are_idle(trainers, 4 * number))
        assert worker.sync(number // 2) == number // 2
        worker.put(number)
    assert sum(ending.result().taken for ending in endings) == 6
    assert {trainer.opt.local_progress.version.samples for trainer in trainers} == {24}


@pytest.mark.parametrize("is_open", [False, True])
def test_workers_get_the_weights_that_a_trainer_loads_before_its_first_step(swarm, is_open):
    trainer, worker = Peer(swarm()), new_worker(swarm())
    queue = trainer.opt.rollouts() if is_open else None
    trainer.model.load_state_dict(mlp(7).state_dict())
    if queue:
        with pytest.raises(TimeoutError):
            queue.get(timeout=0)
    else:
        trainer.opt.rollouts()
    worker.sync()
    assert_identical(weights_of(mlp(7)), weights_of(worker.model))


def test_taking_on_one_thread_and_stepping_on_another_is_refused(swarm):
    trainer, pool = Peer(swarm()), ThreadPoolExecutor()
    queue = trainer.opt.rollouts()
    new_worker(swarm()).put(1)
    assert pool.submit(queue.get).result().data == 1
    with pytest.raises(RuntimeError, match="on one thread"):
        trainer.step()
    pool.shutdown()
    trainer.step()


def test_the_monitor_shows_followers_their_lag_and_the_queue(swarm, monkeypatch):
    monkeypatch.setattr("covey.follow.publisher._LEAST_PERIOD", 0.5)
    trainer = Peer(swarm())
    queue, worker = trainer.opt.rollouts(), new_worker(swarm())
    for number in range(3):
        worker.put(number)
    assert queue.get().data == 0
    trainer.train_until(2)
    with watched(swarm()) as screen:
        screen.until(lambda run: run.queue and (run.queue.workers, run.queue.waiting) == (1, 2))
        run = screen.until(lambda run: run.followers[0].lag == 2)
    assert (run.queue.taken, run.follower_count, run.followers[0].epoch) == (1, 1, 0)
