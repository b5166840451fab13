"""The Optimizer as a torch optimizer, and as a guest in the user's process."""

import copy
import gc
import logging
import re
import weakref

import pytest
import torch

import covey
from covey.errors import NotRunningError
from tests.optim.helpers import Peer, adam, assert_equals_plain_torch, loss_of, mlp, sgd, train, warm_up
from tests.support import eventually


def test_instances_a_closure_and_a_fixed_batch_size(swarm):
    model, plain, batch = mlp(), mlp(), torch.ones(2, 4)
    inner = sgd(model.parameters())
    options = {"optimizer": inner, "scheduler": warm_up(inner), "batch_size_per_step": 2}

    def closure():
        opt.zero_grad()
        loss = loss_of(model, batch)
        loss.backward()
        return loss

    with covey.Optimizer(dht=swarm(), run_id="run", target_batch_size=4, **options) as opt, torch.no_grad():
        losses = [opt.step(closure).item() for _ in range(3)]
        assert (opt.local_epoch, opt.local_progress.samples_accumulated) == (1, 2)
        assert opt.opt is inner
        assert opt.param_groups[0]["lr"] == pytest.approx(0.05 * 2 / 20)
    assert losses[0] == losses[1] == loss_of(plain, batch).item() > losses[2]
    with pytest.raises(NotRunningError, match="shut down"):
        opt.step()


@pytest.mark.parametrize("verbose", [False, True])
def test_verbose_logs_progress(swarm, caplog, verbose):
    caplog.set_level(logging.INFO, "covey")
    Peer(swarm(), verbose=verbose).step()
    pattern = r"run: epoch 0, 4/16 samples, 1 peers?, [\d.]+ samples/s, next epoch in [\d.]+ s"
    assert bool(re.search(pattern, caplog.text)) == verbose


def used_scheduler(optimizer):
    scheduler = warm_up(optimizer)
    optimizer.step()
    scheduler.step()
    return scheduler


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"target_batch_size": 0}, ValueError, "target_batch_size"),
        ({"run_id": "a.b"}, ValueError, "run_id"),
        ({"optimizer": "adam"}, TypeError, "optimizer must be"),
        ({"optimizer": list}, TypeError, "returned a list"),
        ({"optimizer": torch.optim.LBFGS}, ValueError, "LBFGS"),
        ({"optimizer": adam(mlp().parameters()), "params": []}, ValueError, "params goes with"),
        ({"optimizer": adam(mlp().requires_grad_(False).parameters())}, ValueError, "nothing to train"),
        ({"scheduler": warm_up(adam(mlp().parameters()))}, ValueError, "another optimizer"),
        ({"scheduler": used_scheduler}, ValueError, "already taken steps"),
    ],
)
def test_bad_arguments(swarm, options, error, cause):
    with pytest.raises(error, match=cause):
        Peer(swarm(), **options)


def test_misuse_is_refused_and_costs_nothing(swarm):
    peer = Peer(swarm())
    for call, error, cause in [
        (peer.opt.step, ValueError, "batch_size_per_step"),
        (lambda: peer.opt.step(batch_size=-1), ValueError, "batch_size"),
        (lambda: peer.opt.step(batch_size=1, grad_scaler=object()), TypeError, "grad_scaler"),
        (lambda: peer.opt.add_param_group({"params": [torch.zeros(1)]}), ValueError, "in model="),
        (lambda: copy.deepcopy(peer.opt), TypeError, "state_dict"),
    ]:
        with pytest.raises(error, match=cause):
            call()
    peer.train_until(1)
    assert_equals_plain_torch([peer], mlp())


def test_two_optimizers_share_a_dht(swarm):
    dht = swarm()
    peers = [Peer(dht), Peer(dht)]
    train(peers, 2)
    assert len(peers[0].rounds[2]) == 2
    assert_equals_plain_torch(peers, mlp())


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.posix("fork")
def test_forked_data_loader_workers_leave_the_run_alone(swarm):
    peers = [Peer(swarm()), Peer(swarm())]
    loader = torch.utils.data.DataLoader(range(2), num_workers=2, multiprocessing_context="fork")
    for _ in range(2):  # Workers start and exit on each pass.
        for _ in loader:
            train(peers, peers[0].opt.local_epoch + 1)
    assert [len(counts) for counts in peers[0].rounds.values()] == [2] * 4
    assert_equals_plain_torch(peers, mlp())


def test_a_model_is_freed_once_its_dht_has_shut_down(swarm):
    peer = Peer(dht := swarm())
    peer.train_until(1)
    model = weakref.ref(peer.model)
    dht.shutdown()
    del peer
    eventually(lambda: (gc.collect(), model())[1] is None)
