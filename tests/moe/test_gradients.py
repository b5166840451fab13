"""Experts that draw random numbers, and gradients that would ruin an expert."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import covey
from covey.errors import RemoteError
from covey.moe import BatchTensorDescriptor, ModuleBackend, get_experts
from tests.moe.support import WIDTH, Expert, Turnstile, queued, rows
from tests.support import eventually

SCHEMA = [BatchTensorDescriptor(WIDTH, dtype=torch.float64)]
NOISES = {
    "torch": nn.functional.dropout,
    "numpy": lambda x: x * torch.from_numpy(np.random.rand(*x.shape)),
    "python": lambda x: x * random.random(),
    "for some inputs": lambda x: nn.functional.dropout(x) if (x < 0).any() else x,
}


class Noisy(nn.Module):
    """Its output is the input times its weight times some noise, so the output shows what the gradients must be."""

    def __init__(self, noise):
        super().__init__()
        self.weight, self.noise, self.hook = nn.Parameter(torch.ones(WIDTH).double()), noise, lambda _: None

    def forward(self, x):
        self.hook(x)
        return self.noise(x) * self.weight


def find(dht):
    return get_experts(dht, ["expert.0"])[0]


def queue_up(server, module, jobs):
    """All but the first wait together."""
    module.hook = turnstile = Turnstile()
    with ThreadPoolExecutor(len(jobs)) as pool:
        futures = []
        for number, job in enumerate(jobs):
            futures.append(pool.submit(job))
            eventually(lambda number=number: turnstile.is_reached.is_set() and queued(server) == number)
        turnstile.is_open.set()
    return [future.result() for future in futures]


@pytest.mark.parametrize("noise", NOISES)
def test_backward_repeats_the_noise_of_requests_that_waited_together(swarm, serve, noise):
    module = Noisy(NOISES[noise])
    server, remote = serve({"expert.0": module}), find(swarm())
    inputs = [rows(count, count).requires_grad_() for count in (0, 5, 5, 9)]
    _, *outputs = queue_up(server, module, [lambda x=x: remote(x) for x in inputs])
    queue_up(server, module, [y.sum().backward for y in reversed(outputs)])
    torch.testing.assert_close([x.grad for x in inputs[1:]], [y / x for x, y in zip(inputs[1:], outputs, strict=True)])
    assert not torch.equal(outputs[0], outputs[1])


@pytest.mark.parametrize("form", ["plain", "checkpointed", "mixture"])
def test_an_expert_steps_on_the_mask_of_its_forward_pass(swarm, serve, form):
    module, x = Noisy(nn.Dropout()), rows(16).requires_grad_()
    serve({"expert.0": module}, rate=1.0)
    if form == "mixture":
        options = {"in_features": WIDTH, "grid_size": (1,), "uid_prefix": "expert.", "k_best": 1}
        y = covey.RemoteMixtureOfExperts(dht=swarm(), **options).double()(x)
    else:
        y = find(swarm())(x) if form == "plain" else checkpoint(find(swarm()), x, use_reentrant=True)
    before = torch.get_rng_state()
    y.sum().backward()
    torch.testing.assert_close([x.grad, module.weight], [y / x, 1 - y.sum(0)])
    assert torch.equal(torch.get_rng_state(), before)


def test_looking_for_randomness_leaves_statistics_alone():
    module = nn.Sequential(nn.BatchNorm1d(WIDTH), nn.Dropout()).double()
    assert ModuleBackend("expert.0", module, args_schema=SCHEMA).is_random
    assert not ModuleBackend("expert.0", module.eval(), args_schema=SCHEMA).is_random
    torch.testing.assert_close(module[0].state_dict(), nn.BatchNorm1d(WIDTH).double().state_dict())


def test_noise_that_cannot_be_repeated_is_refused(swarm, serve):
    own = torch.Generator()
    with pytest.raises(ValueError, match=r"cannot serve expert expert\.0: it gives two results"):
        ModuleBackend("expert.0", Noisy(lambda x: x * torch.rand(x.shape, generator=own)), args_schema=SCHEMA)
    module = Noisy(nn.Dropout())
    serve({"expert.0": module}, rate=1.0)
    y, module.hook = find(swarm())(rows(3)), lambda _: torch.rand(1)
    with pytest.raises(RemoteError, match="drew other random numbers"):
        y.sum().backward()
    assert module.weight.eq(1).all()


def test_a_scaled_gradient_is_answered_but_only_the_others_are_stepped_on(swarm, serve, monkeypatch):
    warnings = []
    monkeypatch.setattr("covey.moe.client.calls.logger.warning", lambda text, *words: warnings.append(text % words))
    module = Noisy(lambda x: x)
    server, remote = serve({"expert.0": module}, rate=1e-9), find(swarm())
    inputs, scales = [rows(3, seed).requires_grad_() for seed in range(4)], [1, 1, 65536, 20]
    queue_up(server, module, [(remote(x).sum() * scale).backward for x, scale in zip(inputs, scales, strict=True)])
    torch.testing.assert_close(
        (1 - module.weight) * 1e9, (inputs[0] + inputs[1] + 20 * inputs[3]).sum(0), atol=1e-5, rtol=0
    )
    torch.testing.assert_close(inputs[2].grad, torch.full_like(rows(3), 65536))
    assert ["was not updated" in warning for warning in warnings] == [True]


def test_the_scale_outlives_a_restart_and_does_not_hold_back_a_converged_expert():
    def backend():
        module = Expert()
        return ModuleBackend("expert.0", module, optimizer=torch.optim.SGD(module.parameters()), args_schema=SCHEMA)

    first, second = backend(), backend()
    first.backward(rows(3), rows(3) * 1e-9)
    second.load_state_dict(first.state_dict())
    with pytest.raises(ValueError, match="1000 times as large"):
        second.backward(rows(3), rows(3) * 65536)
    second.backward(rows(3), rows(3) * 1e-2)
    assert second.update_count == 2
