"""Fused steps against plain ones."""

import copy
import functools
import math

import pytest
import torch
from torch import nn, optim

from covey import cluster
from covey.cluster import fuse_optimizer
from tests.accelerator.devices import ACCELERATOR, on_accelerator
from tests.cluster.models import close, loss_of, net, train, weights
from tests.cluster.ranks import on_ranks
from tests.cluster.test_algorithms import wrapped

OPTIMIZERS = {
    **{
        name: getattr(optim, name)
        for name in ["Adadelta", "Adagrad", "Adamax", "AdamW", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop", "SGD"]
    },
    "momentum": functools.partial(optim.SGD, momentum=0.9, nesterov=True, weight_decay=0.1),
    "amsgrad": functools.partial(optim.Adam, amsgrad=True, foreach=True),
    "torch's fused": functools.partial(optim.Adam, fused=True),
    "QAdam": functools.partial(cluster.QAdamOptimizer, warmup_steps=3, weight_decay=0.1),
}


def parameters(device="cpu"):
    torch.manual_seed(0)
    tensors = [torch.randn(shape) for shape in [(3, 2), (4,), (), (1,), (0,), (2, 2), (5,), (2,)]]
    tensors += [torch.randn(3).double(), torch.randn(2, 3, 2, 2).to(memory_format=torch.channels_last)]
    return [nn.Parameter(tensor.to(device)) for tensor in tensors]


def pair(make, device="cpu", **options):
    plain, fused = (
        make([{"params": own[:6]}, {"params": own[6:], "lr": 0.3}], 0.1) for own in map(parameters, [device] * 2)
    )
    return plain, fuse_optimizer(fused, **options)


def owned(optimizer):
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def step_both(plain, fused, step, method="fuse_step"):
    for optimizer in (plain, fused):
        torch.manual_seed(step)
        for index, parameter in enumerate(owned(optimizer)):
            parameter.grad = None if (index, step % 4) in [(1, 0), (5, 2)] else torch.randn_like(parameter)
    plain.step()
    getattr(fused, method)()
    close((owned(fused), fused.state_dict()["state"]), (owned(plain), plain.state_dict()["state"]))


@pytest.mark.parametrize(
    ("name", "device"),
    [(name, "cpu") for name in OPTIMIZERS]
    + [pytest.param(name, ACCELERATOR, marks=on_accelerator) for name in ("AdamW", "torch's fused", "QAdam")],
)
@pytest.mark.parametrize("do_flatten", [True, False])
def test_it_equals_the_plain_step_with_which_it_alternates(name, do_flatten, device):
    plain, fused = pair(OPTIMIZERS[name], device, do_flatten=do_flatten)
    for step in range(9):
        step_both(plain, fused, step, "step" if step == 5 else "fuse_step")


def test_it_follows_a_loaded_state_new_weights_and_a_new_group():
    plain, fused = pair(optim.Adam)
    step_both(plain, fused, 1)
    plain.step()
    fused.load_state_dict(copy.deepcopy(plain.state_dict()))
    for ours, theirs in zip(owned(fused), owned(plain), strict=True):
        ours.data = theirs.detach().clone()
    step_both(plain, fused, 2)
    for optimizer in (plain, fused):
        optimizer.add_param_group({"params": parameters()})
    step_both(plain, fused, 3)


def test_one_tensor_is_stepped_and_the_state_exists_once():
    model, seen = net(), []
    optimizer = fuse_optimizer(optim.Adam(model.parameters()))
    optimizer.register_step_pre_hook(lambda *_: seen.append(len(optimizer.param_groups[0]["params"])))
    for step in range(2):
        assert optimizer.fuse_step(lambda step=step: loss_of(model, step).backward() or "loss") == "loss"
    storages = {
        t.untyped_storage().data_ptr(): t.untyped_storage() for s in optimizer.state.values() for t in s.values()
    }
    assert (seen, len(optimizer.state)) == ([1, 1], 6)
    assert sorted(storage.nbytes() for storage in storages.values()) == [6 * 4, 134 * 8, 134 * 8]


@pytest.mark.filterwarnings("error")
def test_loss_scaling_and_a_scheduler():
    def trained(fuses):
        model, scaler = net(0, torch.float32), torch.amp.GradScaler("cpu")
        optimizer = (fuse_optimizer if fuses else lambda same: same)(optim.SGD(model.parameters(), 0.1, momentum=0.5))
        schedule = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for step in range(4):
            optimizer.zero_grad()
            scaler.scale(loss_of(model, step) * (math.inf if step == 2 else 1)).backward()
            optimizer.fuse_step(grad_scaler=scaler) if fuses else scaler.step(optimizer)
            scaler.update()
            schedule.step()
        return weights(model)

    close(trained(True), trained(False))


@pytest.mark.parametrize("name", ["qadam", "decentralized", "low_precision_decentralized"])
@on_ranks(2)
def test_under_an_algorithm(name):
    (plain, plain_optimizer), (model, optimizer) = wrapped(name, net()), wrapped(name, net())
    train(plain, plain_optimizer, 6)
    fuse_optimizer(optimizer)
    for step in range(6):
        optimizer.zero_grad()
        loss_of(model, step).backward()
        optimizer.fuse_step()
    close(weights(model), weights(plain))


class Clamped(optim.Adam):
    def step(self):
        super().step()
        for parameter in owned(self):
            parameter.data.clamp_(-1, 1)


def test_a_subclass_whose_base_runs_the_hooks_again():
    optim.Adam(parameters())  # From now on, Adam's own step runs the hooks too.
    plain, fused = pair(Clamped)
    for step in range(4):
        step_both(plain, fused, step)
        seen = []
        with fused.register_step_post_hook(lambda optimizer, *_, seen=seen: seen.append(optimizer)):
            for optimizer in (plain, fused):
                optimizer.add_param_group({"params": parameters()})
            step_both(plain, fused, step)
        assert set(seen) == {fused}  # No trial's.


class Choosy(optim.SGD):
    @torch.no_grad()
    def step(self):
        for parameter in owned(self):
            if parameter.requires_grad and parameter.grad is not None:
                parameter -= parameter.grad


def test_an_optimizer_that_skips_frozen_parameters():
    step_both(*pair(Choosy), 1)


@pytest.mark.parametrize("do_flatten", [True, False])
def test_it_follows_weights_that_are_cast_or_laid_out_anew(do_flatten):
    plain, fused = pair(OPTIMIZERS["momentum"], do_flatten=do_flatten)
    changes = [torch.Tensor.contiguous, lambda t: t.mT if t.shape == (2, 2) else t, torch.Tensor.double]
    for step, change in enumerate(changes):
        for optimizer in (plain, fused):
            for parameter in owned(optimizer):
                parameter.data = change(parameter.data)
        step_both(plain, fused, 1 + 2 * step)
        assert [p.stride() for p in owned(fused) if p.numel()] == [p.stride() for p in owned(plain) if p.numel()]


class Lars(optim.SGD):
    def step(self):
        for parameter in owned(self):
            parameter.grad *= parameter.norm() / parameter.grad.norm()
        super().step()


@pytest.mark.parametrize(
    ("make", "message"),
    [(Lars, "norm or shape"), (optim.Adafactor, "norm or shape"), (optim.LBFGS, "trial step raised")],
)
def test_other_optimizers_are_refused_and_left_as_they_were(make, message):
    model = net()
    optimizer = make(model.parameters(), lr=0.0)
    with pytest.raises(ValueError, match=f"{make.__name__} cannot be fused: .*{message}"):
        fuse_optimizer(optimizer)
    assert (hasattr(optimizer, "fuse_step"), optimizer.state) == (False, {})
    close(weights(model), weights(net()))


def test_fusing_twice():
    with pytest.raises(RuntimeError, match="already"):
        fuse_optimizer(pair(optim.SGD)[1])
