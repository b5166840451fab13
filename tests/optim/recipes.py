"""A run that gains a peer and is restarted, and the plain loop on its batches."""

import itertools

import pytest
import torch
from torch import nn

from tests.optim.helpers import assert_identical, loss_of, rejoin, train

JOINS_AT, RESTARTS_AT, ENDS_AT = 4, 7, 11


def muon_and_adamw(parameters):
    matrices, others = ([p for p in parameters if (p.dim() == 2) is is_matrix] for is_matrix in (True, False))
    return [torch.optim.Muon(matrices, lr=0.02), torch.optim.AdamW(others, lr=0.01)]


class Shampoo(torch.optim.Optimizer):
    """Algorithm 1 of Gupta, Koren and Singer (2018). A square matrix's statistics have its own shape."""

    def __init__(self, parameters, lr=0.05):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                update = gradient = weight.grad.reshape(len(weight), -1)
                for side, own in (("left", gradient), ("right", gradient.T)):
                    first = 0.1 * torch.eye(len(own), dtype=own.dtype)
                    self.state[weight][side] = self.state[weight].get(side, first) + own @ own.T
                    values, vectors = torch.linalg.eigh(self.state[weight][side])
                    update = (vectors * values**-0.25 @ vectors.T @ update).T
                weight.sub_(update.reshape(weight.shape), alpha=group["lr"])


def schedule_free(parameters, **options):
    return pytest.importorskip("schedulefree").AdamWScheduleFree(parameters, lr=0.02, **options)


def half_frozen():
    """Its last layer trains from the start."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 12), nn.Tanh(), nn.Linear(12, 12), nn.Tanh(), nn.Linear(12, 1)).double()
    model[:4].requires_grad_(False)
    return model


class Lookup(nn.Module):
    """A sample uses one row. Half of those get a gradient of exactly zero, as padding does."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.head = nn.Embedding(40, 4, sparse=True).double(), nn.Linear(4, 1).double()

    def forward(self, x):
        return self.head(self.table((x[:, 0].abs() * 15).long() % 40) * (x[:, 1:2] > 0) + x)


def sparse_and_dense(parameters):
    table, *others = parameters
    return [torch.optim.SparseAdam([table], lr=0.05), torch.optim.Adam(others, lr=0.01)]


class Packed(torch.Tensor):
    """Codes and a scale that pass for a tensor, in the manner of torchao's low-bit statistics."""

    def __new__(cls, codes, scale):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=scale.dtype)

    def __init__(self, codes, scale):
        self.codes, self.scale = codes, scale

    def __tensor_flatten__(self):
        return ["codes", "scale"], None

    @classmethod
    def __tensor_unflatten__(cls, parts, *_):
        return cls(**parts)

    @classmethod
    def __torch_dispatch__(cls, function, types, args, kwargs=None):
        raise NotImplementedError(function)


class PackedMomentum(torch.optim.Optimizer):
    def __init__(self, parameters, lr=0.05):
        super().__init__(parameters, {"lr": torch.as_tensor(lr, dtype=torch.float64)})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                old = self.state[weight].get("momentum")
                momentum = weight.grad + (0 if old is None else 0.9 * old.codes * old.scale)
                scale = momentum.abs().max() / 127 + 1e-30
                self.state[weight]["momentum"] = Packed((momentum / scale).round().char(), scale)
                weight.sub_(momentum, alpha=group["lr"].item())


class Story:
    """`make(dht)` gives a `Peer`. `act(peers, epoch)` is what their programs do when that epoch begins."""

    def __init__(self, swarm, folder, make, act=lambda peers, epoch: None):
        self.batches, self.weights = [], []  # For each epoch: those counted, and the result.
        self.peers = [make(swarm()) for _ in range(2)]
        for epoch in range(ENDS_AT):
            if epoch == JOINS_AT:
                self.peers.append(make(swarm()))
                rejoin(self.peers[-1], self.peers[0])
            if epoch == RESTARTS_AT:
                self._restart(swarm, folder, make)
            act(self.peers, epoch)
            train(self.peers, epoch + 1)
            counts = self.peers[0].rounds[epoch + 1]
            own = [peer.counted_batches(epoch, counts.get(peer.opt.peer_id, 0)) for peer in self.peers]
            self.batches.append(list(itertools.chain(*own)))
            self.weights.append(self.peers[0].weights[epoch + 1])
            assert_identical(*(peer.weights[epoch + 1] for peer in self.peers))

    def _restart(self, swarm, folder, make):
        """From the joiner's checkpoint, so that all must have come through both."""
        self.peers[-1].opt.save_checkpoint(folder / "saved")
        for peer in self.peers:
            peer.opt.dht.shutdown()
        self.peers = [make(swarm()) for _ in range(2)]
        for peer in self.peers:
            peer.opt.load_checkpoint(folder / "saved")

    def assert_equals(self, model, optimizers, before=lambda epoch: None, after=lambda epoch: None, clip=None):
        """`before` and `after` surround each step of the plain loop."""
        for epoch, (batches, weights) in enumerate(zip(self.batches, self.weights, strict=True)):
            before(epoch)
            model.zero_grad()
            loss_of(model, torch.cat(batches)).backward()
            if clip:
                gradients = [p.grad for p in model.parameters() if p.grad is not None]
                norm = torch.cat([gradient.to_dense().flatten() for gradient in gradients]).norm()
                assert norm > clip
                for gradient in gradients:
                    gradient.mul_(clip / (norm + 1e-6))
            for optimizer in optimizers:
                optimizer.step()
            after(epoch)
            torch.testing.assert_close(weights, model.state_dict(), rtol=1e-8, atol=1e-8, msg=f"epoch {epoch}")
