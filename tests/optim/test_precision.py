"""Loss scaling, 16-bit models, and peers that differ in both."""

import math
from functools import partial

import pytest
import torch
from torch import nn

import covey
from tests.accelerator.devices import on_any_device
from tests.optim.helpers import assert_identical, loss_of, weights_of
from tests.optim.references import values
from tests.optim.runs import METHODS, Member, assert_agree, assert_equals_reference, net, start, train

DEFAULT = METHODS["default"]


@on_any_device
@pytest.mark.parametrize("name", ["default", "reused buffers", "reused buffers, delayed", "DiLoCo, offloaded"])
def test_scaling_accumulation_and_clipping_equal_one_process(swarm, name, device):
    members = start(swarm, METHODS[name], (3, 4), device=device, max_grad_norm=0.1)
    for member, scale in zip(members, (4.0, 64.0), strict=True):
        member.scaler = covey.GradScaler(device, init_scale=scale, growth_interval=1)
    train(members, 3)
    assert members[0].scaler.get_scale() > 4
    assert_equals_reference(members, METHODS[name].reference, max_grad_norm=0.1)


@pytest.mark.parametrize(("reuses", "kept", "scales"), [(False, 8, [16, 32, 16]), (True, 0, [8, 8, 4])])
def test_an_overflow_lowers_the_scale_and_drops_what_it_has_spoilt(swarm, reuses, kept, scales):
    scaler = covey.GradScaler("cpu", init_scale=8.0, growth_interval=1)
    member = Member(swarm(), DEFAULT, scaler=scaler, reuse_grad_buffers=reuses)
    for factor, scale in zip((1, 1, math.inf), scales, strict=True):
        member.step(factor)
        assert scaler.get_scale() == scale
    assert member.opt.local_progress.samples_accumulated == kept
    del member.steps[kept // 4 :]
    member.train_until(2)
    assert_equals_reference([member], DEFAULT.reference)


def test_reused_buffers_are_dropped_if_the_scale_is_changed_under_them(swarm):
    member = Member(swarm(), METHODS["reused buffers"], scaler=covey.GradScaler("cpu", init_scale=8.0))
    member.step()
    member.scaler.update(2.0)
    member.step()
    member.steps.clear()
    member.train_until(1)
    assert_equals_reference([member], DEFAULT.reference)


def test_an_overflow_in_a_plain_optimizer_lowers_a_shared_scale(swarm):
    scaler, own = covey.GradScaler("cpu", init_scale=8.0), torch.ones(1, requires_grad=True)
    member = Member(swarm(), DEFAULT, scaler=scaler)
    scaler.scale(own.sum() * math.inf).backward()
    scaler.step(torch.optim.SGD([own], lr=1))
    member.step()
    assert (scaler.get_scale(), own.item(), member.opt.local_progress.steps) == (4, 1, 1)


def test_gradients_are_unscaled_once_even_if_the_user_asks(swarm):
    member, scaler = Member(swarm(), DEFAULT), covey.GradScaler("cpu")
    plain, batch = net(), torch.ones(24, 4)
    loss_of(plain, batch).backward()
    scaler.scale(loss_of(member.model, batch)).backward()
    scaler.unscale_(member.opt)
    with pytest.raises(RuntimeError, match="already been called"):
        scaler.unscale_(member.opt)
    scaler.step(member.opt, batch_size=24)
    torch.testing.assert_close(member.opt.state_dict()["state"][0]["exp_avg"], 0.1 * plain[0].weight.grad)


@pytest.mark.parametrize("name", ["offloaded", "reused buffers", "local"])
def test_fp16_parameters_keep_gradients_that_only_scaling_can_show(swarm, name):
    model = nn.Linear(1, 1, bias=False).half()
    nn.init.zeros_(model.weight)
    options = {"optimizer": partial(torch.optim.SGD, lr=2.0**20), "offload_optimizer": True, "batch_size": 24}
    member = Member(swarm(), METHODS[name], model, scaler=covey.GradScaler("cpu"), **options)
    member.loss_of = lambda model, batch: model.weight.float().sum() * 2.0**-30
    member.train_until(1)
    assert model.weight.item() == -(2.0**-10)


def test_peers_of_different_precision_and_buffers_share_a_run(swarm):
    def with_autocast(model, batch):
        with torch.autocast("cpu", torch.bfloat16):
            return loss_of(model, batch)

    members = wide, mixed, narrow = [
        Member(swarm(), DEFAULT, net(0, torch.bfloat16).float()),
        Member(swarm(), DEFAULT, net(0, torch.bfloat16).float(), seed=1, reuse_grad_buffers=True),
        Member(swarm(), DEFAULT, net(0, torch.bfloat16), seed=2, delay_optimizer_step=True),
    ]
    mixed.loss_of, mixed.scaler = with_autocast, covey.GradScaler("cpu")
    train(members, 4)
    assert [len(wide.rounds[epoch]) for epoch in range(1, 5)] == [3] * 4
    assert_agree(members)
    assert_identical(weights_of(wide.model), weights_of(mixed.model))
    assert_identical([weight.bfloat16() for weight in values(wide.model)], values(narrow.model))


@pytest.mark.parametrize("given", ["model", "generator", "groups"])
@pytest.mark.parametrize("name", ["offloaded", "local", "DiLoCo"])
def test_small_updates_add_up_in_a_bfloat16_model(swarm, name, given):
    """Near 1/64, bf16 has steps of 6e-5 or more, so each update of 1e-5 alone rounds to nothing."""
    models = [nn.Linear(1, 1, bias=False).to(dtype) for dtype in (torch.float32, torch.bfloat16)]
    dht, optimizer = swarm(), partial(torch.optim.SGD, lr=1e-5)
    for model in models:
        nn.init.constant_(model.weight, 1 / 64)
        params = {"model": None, "generator": model.parameters(), "groups": [{"params": model.parameters()}]}[given]
        options = {"run_id": str(model.weight.itemsize), "optimizer": optimizer, "params": params, "batch_size": 24}
        member = Member(dht, METHODS[name], model, **options)
        member.loss_of = lambda model, batch: model.weight.sum()
        member.train_until(8)
    assert member.opt.opt.param_groups[0]["params"][0].dtype == torch.float32
    assert models[1].weight == models[0].weight.bfloat16() != 1 / 64


def test_small_outer_steps_add_up_without_offloading(swarm):
    model = nn.Linear(1, 1, bias=False).bfloat16()
    nn.init.ones_(model.weight)
    strategy = covey.optim.DiLoCo(1, outer_lr=2.0**-6, outer_momentum=0)
    options = {"strategy": strategy, "optimizer": partial(torch.optim.SGD, lr=2.0**-5), "offload_optimizer": False}
    member = Member(swarm(), METHODS["DiLoCo"], model, **options)
    member.loss_of = lambda model, batch: model.weight.sum()
    member.train_until(8)
    assert model.weight.item() == 1 - 8 * 2.0**-11


def test_a_peer_whose_weights_overflow_every_scaled_batch_loads_anothers(swarm):
    healthy, broken = members = start(swarm, METHODS["default"], sizes=(3, 4))
    train(members, 1)
    broken.scaler = covey.GradScaler("cpu")
    next(broken.model.parameters()).detach().fill_(torch.nan)
    broken.step()
    assert_identical(weights_of(healthy.model), weights_of(broken.model))
