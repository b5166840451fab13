"""The simulated trainers themselves: they replay, and the ledger notices wrong arithmetic in the product."""

import asyncio
from unittest import mock

import pytest
import torch

from covey.optim.strategies import AverageGradients, DiLoCo, Replica
from covey.optim.training.gradients import Gradients
from tests.simulation.loop import BrokenPromise, current_machine
from tests.simulation.threads import in_thread, sleep
from tests.simulation.training import MODES, started
from tests.simulation.world import simulate


async def short_run(world, mode):
    run = await started(world, 2, step_seconds=1, **MODES[mode])
    await run.train(2, 30)
    return world.now(), [(trainer.version, trainer.learner.shared_state()) for trainer in run.live]


@pytest.mark.parametrize("mode", ["delayed_power_sgd", "sparse_loco"])
def test_a_seed_replays_bit_for_bit(mode):
    first, again, other = (simulate(short_run, seed, mode=mode) for seed in (0, 0, 1))
    assert first == again != other


def test_each_thread_has_its_own_machine_and_grad_mode():
    def without_grad():
        with torch.no_grad():
            sleep(2)
            return current_machine.get(), torch.is_grad_enabled()

    def with_grad():
        sleep(1)
        return current_machine.get(), torch.is_grad_enabled()

    async def scenario(world):
        one, other = world.network.add_machine(), world.network.add_machine()
        seen = await asyncio.gather(one.spawn(in_thread(without_grad)), other.spawn(in_thread(with_grad)))
        assert seen == [(one, False), (other, True)]

    simulate(scenario, 0)


def step_twice(strategy, turn, result):
    strategy._replica.step()
    strategy._replica.step()


def keep_own_progress(strategy, name):
    strategy._replica.shared_weights[name].copy_(strategy._replica.weights[name])


@pytest.mark.parametrize(
    ("mode", "mistake", "complaint"),
    [
        ("default", mock.patch.object(Gradients, "clear"), "mean of the counted batches"),
        ("delayed_update", mock.patch.object(AverageGradients, "update", step_twice), "did not step on the mean"),
        ("diloco", mock.patch.object(Replica, "rounded", return_value=torch.ones(())), "mean of the counted"),
        ("diloco", mock.patch.object(DiLoCo, "_take_outer_step", keep_own_progress), "but not their state"),
    ],
    ids=["old batches stay", "two steps", "a wrong offer", "an update of its own"],
)
def test_the_ledger_catches_wrong_arithmetic(mode, mistake, complaint):
    with mistake, pytest.raises(BrokenPromise, match=complaint):
        simulate(short_run, 0, mode=mode)
