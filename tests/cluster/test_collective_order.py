"""On an accelerator, all ranks must launch all their collectives in one order. The stand-in deadlocks otherwise."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from covey import cluster
from covey.cluster import DistributedDataParallel as DDP
from covey.cluster.comm.device_backends import launches
from tests.cluster.models import assert_identical_everywhere, batch, close, gradients, loss_of, net, weights
from tests.cluster.ranks import assert_communicators_took_turns, everyones, on_accelerators, own_device, rank
from tests.cluster.test_async import start
from tests.cluster.test_engine import mean_gradients


class Branching(nn.Module):
    """The layer that backward reaches first is used only if `owner` is `user`."""

    def __init__(self, user, middle=None):
        super().__init__()
        torch.manual_seed(0)
        self.user, self.trunk = user, nn.Sequential(nn.Linear(4, 4), middle or nn.Tanh(), nn.Linear(4, 4))
        self.branch = nn.Linear(4, 4)
        self.double()

    def forward(self, inputs, owner):
        outputs = self.trunk(inputs)
        return self.branch(outputs) if self.user in (owner, None) else outputs


def through_all(chain, owner):
    values = batch(0, owner).to(own_device())
    for model in chain:
        values = model(values, owner)
    return values.square().sum()


def launches_before_the_last_layer(chain, first_layer):
    """In one more pass."""
    counts = [launches[own_device()]]
    hook = first_layer.register_forward_hook(
        lambda _, inputs, output: output.register_hook(lambda _: counts.append(launches[own_device()])) and None
    )
    through_all(chain, rank()).backward()
    hook.remove()
    return counts[1] - counts[0]


@on_accelerators(2)
def test_a_gan_whose_ranks_use_different_parameters():
    for users in [(None, 0), (0, None), (0, 1), (None, None)]:
        modules = nn.ModuleList(map(Branching, users)).to(own_device())
        expected = mean_gradients(modules, through_all)
        chain = [DDP(module, bucket_cap_mb=0) for module in modules]
        for _ in range(3):
            modules.zero_grad()
            through_all(chain, rank()).backward()
            close(gradients(modules), expected)
    assert_communicators_took_turns()
    assert launches_before_the_last_layer(chain, modules[0].trunk[0]) == 6 + 4  # Both models still overlap.


@on_accelerators(2)
def test_unusual_passes_through_two_models_leave_no_exchange_waiting():
    def twice(loss):
        (loss / 2).backward(retain_graph=True)
        (loss / 2).backward()

    def checkpointed(values, owner):
        return checkpoint(chain[1], values, owner, use_reentrant=True)

    modules = nn.ModuleList(map(Branching, (None, None))).to(own_device())
    expected = mean_gradients(modules, through_all)
    chain = [DDP(module, bucket_cap_mb=0) for module in modules]
    for models, backward in [
        (chain, twice),
        (modules, torch.Tensor.backward),
        (chain, lambda loss: loss.backward(inputs=list(modules.parameters()))),
        ([chain[0], checkpointed], torch.Tensor.backward),
    ]:
        modules.zero_grad()
        backward(through_all(models, rank()))
        close(gradients(modules), expected)

    hook = modules[1].register_forward_hook(lambda _, inputs, output: output.register_hook(lambda _: 1 / 0) and None)
    with pytest.raises(ZeroDivisionError):
        through_all(chain, rank()).backward()
    hook.remove()
    expected = mean_gradients(Branching(None).to(own_device()), lambda model, owner: through_all([model], owner))
    modules.zero_grad()
    through_all(chain[:1], rank()).backward()
    close(gradients(modules[0]), expected)
    assert_communicators_took_turns()


class Averaging(nn.Module):
    def forward(self, values):
        return cluster.all_reduce(values, cluster.ReduceOp.AVG)


class AveragingThroughTorch(nn.Module):
    def forward(self, values):
        values.register_hook(lambda gradient: dist.all_reduce(gradient := gradient / 2) or gradient)
        return values


@on_accelerators(2)
def test_other_collectives_in_a_pass_whose_ranks_use_different_parameters():
    for middle, options in [
        (Averaging(), {}),
        (AveragingThroughTorch(), {"overlap": False}),
        (cluster.SyncBatchNorm(4), {}),
    ]:
        module = Branching(0, middle).to(own_device())
        through_all([local := copy.deepcopy(module)], rank()).backward()
        own = [torch.zeros(p.shape, dtype=p.dtype) if p.grad is None else p.grad.cpu() for p in local.parameters()]
        expected = [sum(parts) / 2 for parts in zip(*everyones(own), strict=True)]
        model = DDP(module, bucket_cap_mb=0, **options)
        for _ in range(3):
            module.zero_grad()
            through_all([model], rank()).backward()
            close(gradients(module), expected, check_device=False)
    assert_communicators_took_turns()


@on_accelerators(2)
def test_background_algorithms_beside_the_programs_collectives():
    total = torch.zeros(1, device=own_device())
    model, _ = start(own_device())
    while not all(everyones(model.bagua_algorithm.averaging.rounds >= 3)):
        loss_of(model, 0).backward()
        dist.all_reduce(total)
    model.bagua_algorithm.abort()
    assert_identical_everywhere(weights(model))

    model = DDP(net().to(own_device()), algorithm="decentralized")
    if rank() == 0:
        loss_of(model, 0)
    dist.all_reduce(total.fill_(1))
    loss_of(model, 0).backward()
    assert_identical_everywhere(weights(model))
    assert total.item() == 2
    assert_communicators_took_turns()
