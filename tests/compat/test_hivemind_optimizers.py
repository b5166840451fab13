"""Each of Hivemind's optimizers trains, beside plain PyTorch where its mathematics allows."""

import functools
import threading

import pytest
import torch
from torch import nn

from tests.optim.helpers import PATIENCE
from tests.support import eventually, together

INPUTS = torch.randn(2, 8, 3, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


def line(seed=0):
    torch.manual_seed(seed)
    return nn.Linear(3, 1).double()


def backward(model, inputs):
    model.zero_grad()
    loss = (model(inputs) - inputs.sum(-1, keepdim=True)).square().mean()
    loss.backward()
    return loss.item()


@pytest.mark.parametrize("kind", ["CollaborativeOptimizer", "CollaborativeAdaptiveOptimizer"])
def test_collaborative_optimizers_equal_one_machine_with_an_auxiliary(hivemind, old_swarm, kind):
    def join(model, **options):
        statistics = [["exp_avg_sq"]] if "Adaptive" in kind else []
        options |= {"prefix": "old", "target_batch_size": 16, "averaging_expiration": PATIENCE, "step_tolerance": 1}
        adam = torch.optim.Adam(model.parameters(), 0.1)
        return getattr(hivemind, kind)(
            adam, *statistics, dht=old_swarm(), start=True, averaging_timeout=None, **options
        )

    models, helper = [line(), line()], join(line(), auxiliary=True)
    peers = [join(model, batch_size_per_step=8) for model in models]
    eventually(lambda: all(peer.collaboration_state.num_peers == 3 for peer in peers))
    helper.step_aux()
    alone = line()
    adam = torch.optim.Adam(alone.parameters(), 0.1)

    def train(index):
        while True:
            backward(models[index], INPUTS[index])
            if group := peers[index].step():
                return group

    for _ in range(3):
        group, _ = together(train, range(2))
        backward(alone, torch.cat([INPUTS[n].repeat(group[peer.peer_id] // 8, 1) for n, peer in enumerate(peers)]))
        adam.step()
    torch.testing.assert_close([model.state_dict() for model in models], 2 * [alone.state_dict()])
    assert group[helper.peer_id] == 0

    saved, resumed = peers[0].state_dict(), join(line(), batch_size_per_step=8)
    resumed.load_state_dict(saved)
    assert saved["state"]["collaborative_step"] == resumed.local_step == 3
    with pytest.raises(ValueError, match="auxiliary=True"):
        resumed.step_aux()


def test_the_training_averager_takes_means_and_keeps_what_moved_meanwhile(hivemind, old_swarm):
    models, extras, lock = [line(0), line(1)], [torch.zeros(2), torch.ones(2)], threading.Lock()
    adams, averagers = [torch.optim.Adam(model.parameters(), 0.1) for model in models], []
    for model, adam, extra, inputs in zip(models, adams, extras, INPUTS, strict=True):
        options = {"average_opt_statistics": ["exp_avg_sq"], "extra_tensors": [extra], "target_group_size": 2}
        options |= {"dht": old_swarm(), "prefix": "old", "averaging_expiration": PATIENCE, "start": True}
        averagers.append(hivemind.TrainingAverager(adam, average_parameters=True, average_gradients=True, **options))
        backward(model, inputs)
        adam.step()

    def tensors(index):
        weight = models[index].weight
        return [
            t.detach().clone() for t in (weight, weight.grad, adams[index].state[weight]["exp_avg_sq"], extras[index])
        ]

    means = [(one + other) / 2 for one, other in zip(tensors(0), tensors(1), strict=True)]
    first = averagers[0].step(lock, wait=False)
    eventually(lambda: averagers[0]._running_peer._queue)
    with lock:
        models[0].weight.data += 5
    assert averagers[1].step().keys() == first.result().keys() == {averager.endpoint for averager in averagers}
    torch.testing.assert_close([tensors(0), tensors(1)], [[means[0] + 5, *means[1:]], means])

    averagers[0].local_step = 9
    eventually(lambda: averagers[1].load_state_from_peers())
    torch.testing.assert_close(adams[1].state_dict()["state"], adams[0].state_dict()["state"])
    assert torch.equal(models[1].weight, models[0].weight)
    assert averagers[1].local_step == 9


@pytest.mark.parametrize("kind", ["DecentralizedSGD", "DecentralizedAdam", "DecentralizedOptimizer"])
def test_a_decentralized_peer_without_gradients_learns_from_one_with_them(hivemind, old_swarm, kind):
    def join(model):
        options = {"dht": old_swarm(), "prefix": "old", "target_group_size": 2, "averaging_steps_period": 2}
        if kind != "DecentralizedOptimizer":
            return getattr(hivemind, kind)(model.parameters(), lr=0.05, **options)
        sgd = torch.optim.SGD(model.parameters(), 0.05)
        return hivemind.DecentralizedOptimizer(sgd, average_parameters=True, average_gradients=False, **options)

    teacher, pupil = line(0), line(1)
    teaching, learning, first_loss = join(teacher), join(pupil), backward(pupil, INPUTS)

    def has_learnt():
        backward(teacher, INPUTS)
        teaching.step()
        before = pupil.weight.clone()
        loss = backward(pupil, INPUTS)
        learning.zero_grad()
        assert torch.equal(pupil.weight, before)
        learning.step()
        return loss < first_loss / 100

    eventually(has_learnt)
    late = join(model := line(2))
    assert late.averager.load_state_from_peers()
    assert backward(model, INPUTS) < first_loss / 10
    assert late.state is late.opt.state


def test_the_optimizer_takes_hivemind_s_own_parts(hivemind, old_swarm):
    from hivemind.optim.power_sgd_averager import PowerSGDGradientAverager

    model = line()
    optimizer = hivemind.Optimizer(
        dht=old_swarm(),
        run_id="old",
        params=model.parameters(),
        optimizer=functools.partial(torch.optim.SGD, lr=0.1),
        target_batch_size=8,
        batch_size_per_step=8,
        grad_averager_factory=functools.partial(PowerSGDGradientAverager, averager_rank=1, warn=False),
        averager_opts={"request_timeout": 1.0, "throughput": 5},
        tracker_opts={"private_key": hivemind.utils.crypto.RSAPrivateKey.process_wide(), "max_refresh_period": 1},
    )
    optimizer.load_state_from_peers(timeout=1)
    losses = [(backward(model, INPUTS), optimizer.step())[0] for _ in range(30)]
    assert losses[-1] < losses[0] / 100


def test_the_parts_alone(hivemind, old_swarm):
    model, dht = line(), old_swarm()
    options = {"dht": dht, "start": True, "min_group_size": 1, "target_group_size": 1}
    state = hivemind.optim.state_averager.TrainingStateAverager(
        prefix="state",
        params=model.parameters(),
        optimizer=functools.partial(torch.optim.SGD, lr=1),
        initialize_optimizer=True,
        custom_gradients=True,
        **options,
    )
    gradients = hivemind.optim.grad_averager.GradientAverager(model.parameters(), prefix="grads", warn=False, **options)
    tracker = hivemind.optim.progress_tracker.ProgressTracker(dht, "run", 8, start=True, status_loglevel=10)
    backward(model, INPUTS)
    expected = model.weight - model.weight.grad
    gradients.accumulate_grads_(8)
    tracker.report_local_progress(0, 8, update_global_samples=False)
    assert tracker.ready_to_update_epoch
    gradients.step()
    with gradients.use_averaged_gradients():
        state.step(optimizer_step=True, set_to_none=True)
    tracker.shutdown(timeout=1)
    torch.testing.assert_close(model.weight, expected)
    with pytest.raises(ValueError, match="cannot be honoured"):
        state.step(apply_delayed_updates=False)
