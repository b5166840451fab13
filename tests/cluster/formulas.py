"""Each algorithm's formula, for all ranks in one process. Each function returns every rank's final weights."""

import functools

import torch
from torch.nn.utils import vector_to_parameters

from tests.cluster.models import loss_of, net, weights

LR = 0.1

_scratch = functools.cache(net)  # Making a model takes longer than its gradient.


def gradient(x, step, rank):
    model = _scratch()
    vector_to_parameters(x, model.parameters())
    return torch.cat([part.flatten() for part in torch.autograd.grad(loss_of(model, step, rank), model.parameters())])


def quantised(x):
    """Bagua's MinMaxUInt8, held within the range."""
    if x.min() == x.max():
        return x
    scale = 255 / (x.max() - x.min())
    top = (x.max() * scale).round()
    return ((x * scale).round().clamp(top - 255, top) / scale).clamp(x.min(), x.max())


def byte_mean(vectors, nodes):
    """Over the nodes' sums, in reverse order and padded. Each node owns a chunk, to which it adds its part exactly."""
    if len(nodes) == 1:
        return sum(vectors) / len(vectors)
    sizes = [parameter.numel() for parameter in _scratch().parameters()]
    order = torch.cat(torch.arange(sum(sizes)).split(sizes)[::-1])
    sums = [
        torch.nn.functional.pad(sum(vectors[r] for r in node)[order], (0, -len(order) % len(nodes))) for node in nodes
    ]
    versions = zip(*(total.chunk(len(nodes)) for total in sums), strict=True)
    totals = [
        sum(c if n == owner else quantised(c) for n, c in enumerate(chunks)) for owner, chunks in enumerate(versions)
    ]
    means = torch.cat([quantised(total / len(vectors)) for total in totals])
    return means[: len(order)][order.argsort()]


def ranks_of(nodes):
    return [rank for node in nodes for rank in node]


def bytegrad(nodes, steps):
    x = weights(net())
    for step in range(steps):
        x = x - LR * byte_mean([gradient(x, step, rank) for rank in ranks_of(nodes)], nodes)
    return [x for _ in ranks_of(nodes)]


def qadam(nodes, steps, warmup, beta1, decay, beta2=0.999, eps=1e-8):
    """`beta1` has a value for each weight."""
    x, m, v = weights(net()), 0, 0
    for t in range(1, steps + 1):
        gradients = [gradient(x, t - 1, rank) for rank in ranks_of(nodes)]
        if t <= warmup:
            g = sum(gradients) / len(gradients) + decay * x
            m, v = beta1 * m + (1 - beta1) * g, beta2 * v + (1 - beta2) * g * g
        else:
            moments = [(beta1 * m + (1 - beta1) * g) / (1 - beta1) for g in gradients]
            m = (1 - beta1) * (byte_mean(moments, nodes) + decay * x)
        longest = ((1 - beta1) / (1 - beta2) ** 0.5).clamp(min=1)
        x = x - 0.01 * (m / (1 - beta1**t) / ((v / (1 - beta2**t)).sqrt() + eps)).clamp(-longest, longest)
    return [x for _ in ranks_of(nodes)]


def decentralized(nodes, steps, mode, interval):
    xs = [weights(net()) for _ in ranks_of(nodes)]
    for step in range(steps):
        gradients = [gradient(x, step, rank) for rank, x in enumerate(xs)]
        if step % interval == 0:
            half = (len(nodes) + 1) // 2
            pairs = [(low, half + (low + step // interval) % half) for low in range(half)]
            teams = [nodes] if mode == "all" else [[nodes[n] for n in pair if n < len(nodes)] for pair in pairs]
            for members in map(ranks_of, teams):
                mean = sum(xs[rank] for rank in members) / len(members)
                xs = [mean if rank in members else x for rank, x in enumerate(xs)]
        xs = [x - LR * g for x, g in zip(xs, gradients, strict=True)]
    return xs


def low_precision(nodes, steps, interval):
    xs, published = [weights(net()) for _ in ranks_of(nodes)], [weights(net()) for _ in nodes]
    for step in range(steps):
        xs = [x - LR * gradient(x, step, rank) for rank, x in enumerate(xs)]
        if step % interval == 0:
            changes = []
            for n, node in enumerate(nodes):
                change = sum(xs[rank] for rank in node) / len(node) - published[n]
                for other in ((n - 1) % len(nodes), (n + 1) % len(nodes)):
                    change += min(1, len(nodes[other]) / len(node)) / 3 * (published[other] - published[n])
                changes.append(quantised(change) if len(nodes) > 1 else change)
            published = [w + change for w, change in zip(published, changes, strict=True)]
            xs = [w for w, node in zip(published, nodes, strict=True) for _ in node]
    return xs
