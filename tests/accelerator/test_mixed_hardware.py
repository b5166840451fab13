"""Peers whose arithmetic differs in the last bit stay close, at little cost, and are not taken for damaged."""

import pytest
import torch

from covey.run.foreground.drift import DriftRepair
from tests.accelerator import standin
from tests.accelerator.devices import accelerator, on_standin
from tests.optim.runs import METHODS, Member, net, train
from tests.support import together

pytestmark = on_standin


@pytest.fixture
def repairs(monkeypatch):
    """The epoch of each peer's each round of averaging weights."""
    epochs, start = [], DriftRepair.start

    def counted(repair, *arguments, **options):
        epochs.append(repair._membership.version.epoch)
        start(repair, *arguments, **options)

    monkeypatch.setattr(DriftRepair, "start", counted)
    return epochs


def unlike_peers(swarm, name, **options):
    standin.state(accelerator()).rounds_up = True
    models = [net(dtype=torch.float32).to(device) for device in (accelerator(), "cpu", "cpu")]
    return [Member(swarm(), METHODS[name], m, seed=n, batch_size=24, **options) for n, m in enumerate(models)]


def distance(one, other):
    first, second = (torch.nn.utils.parameters_to_vector(m.model.parameters()).detach().cpu() for m in (one, other))
    return ((first - second).norm() / second.norm()).item()


@pytest.mark.parametrize(("name", "epochs"), [("default", 110), ("PowerSGD", 30)])
def test_drift_is_seldom_repaired_and_the_run_ends_on_one_model(swarm, repairs, caplog, abandoned, name, epochs):
    members = unlike_peers(swarm, name, max_epochs=epochs)
    train(members, epochs - 1)
    assert 0 < distance(*members[:2]) < 2e-5
    assert members[0].opt._peer.learner.comparable_fingerprint == b"", "a monitor would mark it as differing"

    def finish(member):
        while not member.opt.finished:
            member.step()

    together(finish, members)
    assert sorted(repairs) == sorted([2, 100][: 1 + (epochs > 100)] * 3)
    assert distance(*members[:2]) == 0
    warnings = [record.getMessage() for record in caplog.get_records("call") if record.levelname == "WARNING"]
    assert [warning for warning in warnings if "weights differ" not in warning] == []
    assert not abandoned.exists()


@pytest.mark.parametrize("noise", [0.004, 0.05])
def test_more_than_rounding_is_found_at_once_however_long_ago_the_last_repair(swarm, repairs, caplog, noise):
    members = _, sound, damaged = unlike_peers(swarm, "default")
    train(members, 40)

    def spoil(*_):
        for weight in damaged.model.parameters():
            weight.detach().mul_(1 + noise * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0)))

    with damaged.opt.opt.register_step_post_hook(spoil):
        train(members, 41)
    train(members, 42)
    assert repairs.count(42) == 3
    assert noise < 0.01 or "further from the others' than rounding explains" in caplog.text
    assert distance(damaged, sound) == 0
