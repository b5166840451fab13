"""Small models, and batches that any rank can make for any other."""

import torch
from torch import nn

from tests.cluster.ranks import everyones, rank

close = torch.testing.assert_close


def net(seed=0, dtype=torch.float64):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 11), nn.Tanh(), nn.Linear(11, 6), nn.Tanh(), nn.Linear(6, 1)).to(dtype)


def sgd(model, lr=0.1):
    return torch.optim.SGD(model.parameters(), lr=lr, momentum=0.5)


def batch(step, owner=None, dtype=torch.float64):
    generator = torch.Generator().manual_seed(100 * step + (rank() if owner is None else owner))
    return torch.randn(8, 4, generator=generator).to(dtype)


def loss_of(model, step, owner=None):
    inputs = batch(step, owner).to(next(model.parameters()))
    return (model(inputs) - inputs.sin().sum(1, keepdim=True)).square().mean()


def train(model, optimizer, steps):
    for step in range(steps) if isinstance(steps, int) else steps:
        optimizer.zero_grad()
        loss_of(model, step).backward()
        optimizer.step()


def weights(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


def assert_identical_everywhere(tensor):
    assert all(torch.equal(tensor.cpu(), other) for other in everyones(tensor.detach().cpu().clone()))
