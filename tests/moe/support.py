"""Small experts, and ways to make them misbehave."""

import threading

import torch
from torch import nn

WIDTH = 4


class Expert(nn.Module):
    """`hook` sees each batch first, on the server's thread, and may change it."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.layer, self.hook = nn.Linear(WIDTH, WIDTH).double(), None

    def forward(self, x):
        changed = self.hook(x) if self.hook else None
        return self.layer(x if changed is None else changed).tanh()


class Turnstile:
    """A hook that holds batches until it is opened, and notes their sizes."""

    def __init__(self):
        self.is_reached, self.is_open, self.sizes = threading.Event(), threading.Event(), []

    def __call__(self, x):
        self.sizes.append(len(x))
        self.is_reached.set()
        assert self.is_open.wait(60)


def rows(count, seed=0):
    return torch.randn(count, WIDTH, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def gradients_of(output, *inputs):
    """Of a loss that weighs every value differently."""
    weights = torch.linspace(-1, 2, output.numel(), dtype=output.dtype).view_as(output)
    for tensor in inputs:
        tensor.grad = None
    (output * weights).sum().backward()
    return [tensor.grad for tensor in inputs]


def queued(server):
    return sum(map(len, list(server.runtime._queues.values())))
