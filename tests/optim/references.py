"""Each method's mathematics in one process and plain torch, replayed on what the peers of a run recorded.

A round is a list of `(name, steps)`, one for each member. Every step's loss must be the recorded one, which checks the
weights that each batch saw. Each function returns the weights that the members end with, by name.
"""

import copy
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch.nn.utils import clip_grad_norm_

from tests.optim.helpers import loss_of


class Step(NamedTuple):
    batch: torch.Tensor
    loss: float
    applied: int  # How many rounds' results the model had taken.
    sent: int  # How many rounds the peer had sent, so the number of the one that this batch is for.


def trainable(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def values(model):
    return [parameter.detach().clone() for parameter in trainable(model)]


def assign(model, tensors):
    for parameter, tensor in zip(trainable(model), tensors, strict=True):
        parameter.detach().copy_(tensor)


def checked_loss(model, step):
    loss = loss_of(model, step.batch)
    assert loss.item() == pytest.approx(step.loss, rel=1e-7, abs=1e-9)
    return loss


def shares_of(members):
    samples = [sum(len(step.batch) for step in steps) for _, steps in members]
    return [count / sum(samples) for count in samples]


def mean(tensors, shares):
    return sum(share * tensor for tensor, share in zip(tensors, shares, strict=True))


def mean_gradient(model, steps, versions, predicted=None):
    """Over all samples, each at the weights that it saw. None for a parameter that none of them used."""
    model.zero_grad()
    for step in steps:
        assign(model, predicted if predicted and step.applied < step.sent else versions[step.applied])
        (checked_loss(model, step) * len(step.batch) / sum(len(step.batch) for step in steps)).backward()
    return [parameter.grad for parameter in trainable(model)]


def predict(model, optimizer, gradients, max_grad_norm):
    """One and a half steps on a peer's own gradients, which is where it trains while its round is under way."""
    model, optimizer = copy.deepcopy((model, optimizer))
    optimizer.__dict__.pop("step", None)  # A scheduler's wrapper, which would step the original.
    before = values(model)
    for weight, gradient in zip(trainable(model), gradients, strict=True):
        weight.grad = None if gradient is None else gradient.clone()
    if max_grad_norm:
        clip_grad_norm_(trainable(model), max_grad_norm)
    optimizer.step()
    return [old + 1.5 * (new - old) for old, new in zip(before, values(model), strict=True)]


def gradient_descent(rounds, model, optimizer, scheduler=None, max_grad_norm=None, *, rank=None, leavers=None):
    """Large-batch descent, on gradients that may be stale. With a `rank`, PowerSGD (Vogels et al., algorithms 1, 2).

    `leavers` holds, by round, those who took part in PowerSGD's first exchange but not in its second.
    """
    optimizer, probe, versions = optimizer(trainable(model)), copy.deepcopy(model), [values(model)]
    scheduler = scheduler and scheduler(optimizer)
    qs, errors, predicted = {}, {}, {}
    for number, members in enumerate(rounds):
        starters = [*members, *(leavers or {}).get(number, ())]
        names, shares, stayers = [name for name, _ in starters], shares_of(members), slice(len(members))
        gradients = [mean_gradient(probe, steps, versions, predicted.get(name)) for name, steps in starters]
        predicted = {n: predict(model, optimizer, own, max_grad_norm) for n, own in zip(names, gradients, strict=True)}
        for index, (weight, *own) in enumerate(zip(trainable(model), *gradients, strict=True)):
            is_used = any(gradient is not None for gradient in own)
            own = [torch.zeros_like(weight) if gradient is None else gradient for gradient in own]
            weight.grad = mean(own[stayers], shares) if is_used else None
            if rank and weight.dim() == 2 and rank * sum(weight.shape) <= weight.numel() / 2:
                first = torch.randn(weight.shape[1], rank, generator=torch.Generator().manual_seed(index)).to(weight)
                matrices = [gradient + errors.get((name, index), 0) for name, gradient in zip(names, own, strict=True)]
                p = gram_schmidt(mean([matrix @ qs.get(index, first) for matrix in matrices], shares_of(starters)))
                qs[index] = mean([matrix.T @ p for matrix in matrices[stayers]], shares)
                errors |= {(name, index): m - p @ p.T @ m for name, m in zip(names, matrices, strict=True)}
                weight.grad = p @ qs[index].T
        if max_grad_norm:
            clip_grad_norm_(trainable(model), max_grad_norm)
        optimizer.step()
        if scheduler:
            scheduler.step()
        versions.append(values(model))
    return dict.fromkeys(names, versions[-1])


def gram_schmidt(matrix):
    columns = []
    for column in matrix.T:
        column = column - sum((column @ other) * other for other in columns)
        columns.append(column / column.norm())
    return torch.stack(columns, 1)


class Worker:
    """It computes gradients on `seen`, which may lag behind the `model` that it steps."""

    def __init__(self, model, weights, optimizer, donor):
        self.model, self.seen = copy.deepcopy(model), copy.deepcopy(model)
        self.take(weights)
        self.optimizer, self.pending, self.sent, self.error = optimizer(trainable(self.model)), None, None, 0
        if donor:
            self.optimizer.load_state_dict(copy.deepcopy(donor.optimizer.state_dict()))

    def take(self, weights):
        assign(self.model, weights)
        assign(self.seen, weights)

    def step(self, step, max_grad_norm, lags):
        self.seen.zero_grad()
        checked_loss(self.seen, step).backward()
        for parameter, seen in zip(trainable(self.model), trainable(self.seen), strict=True):
            parameter.grad = seen.grad
        if max_grad_norm:
            clip_grad_norm_(trainable(self.model), max_grad_norm)
        before = values(self.model)
        self.optimizer.step()
        assign(self.seen, before if lags else values(self.model))

    def receive(self):
        if self.pending:
            self.take(self.pending(self))
        self.pending = None


def local_steps(rounds, model, optimizer, max_grad_norm=None, *, outer, lags=False, rate=None):
    """`outer(weights)` makes a function that ends a round, and returns what makes a worker's new weights.

    `rate(round, step)` is the learning rate. With `lags`, a step reaches the model only after the next backward pass.
    """
    weights, workers = values(model), {}
    end_round = outer(weights)
    for number, members in enumerate(rounds):
        donor = next(iter(workers.values()), None)
        workers = {name: workers.get(name) or Worker(model, weights, optimizer, donor) for name, _ in members}
        for name, steps in members:
            worker = workers[name]
            for count, step in enumerate(steps):
                if step.applied == number:
                    worker.receive()
                if rate:
                    worker.optimizer.param_groups[0]["lr"] = rate(number, count)
                worker.step(step, max_grad_norm, lags)
            worker.receive()
            worker.sent = values(worker.model)
            worker.take(worker.sent)
        pending = end_round(number, list(workers.values()), shares_of(members))
        for worker in workers.values():
            worker.pending = pending
    return {name: worker.pending(worker) for name, worker in workers.items()}


def local_sgd(weights, every=1):
    """Stich's local SGD. What a worker has learnt since it sent its weights is added to their mean."""

    def end_round(number, workers, shares):
        if (number + 1) % every:
            return lambda worker: values(worker.model)
        weights[:] = means = [mean(own, shares) for own in zip(*(worker.sent for worker in workers), strict=True)]
        return lambda w: [m + now - sent for m, now, sent in zip(means, values(w.model), w.sent, strict=True)]

    return end_round


def default_outer_step(shares, earlier_steps, period=3):
    """The manual's rate and momentum."""
    peers = 1 / sum(share**2 for share in shares)
    ends = 1 - 0.3 / peers**0.5, min(1 - 0.5 / peers**0.5, 0.9)
    way = float(np.interp(earlier_steps, [1, 11], [0, 1]) * np.interp(period, [2, 20], [0, 1]))
    return [start + way * (end - start) for start, end in zip((1, 0), ends, strict=True)]


def diloco(weights, fragments=None, mixing=0.0, outer_step=default_outer_step, combine=None):
    """Douillard et al., 2023, algorithm 1; with `fragments` of indices and `mixing`, 2025, algorithm 2.

    If `mixing` is None, a worker keeps half of what it has learnt since it sent.
    `combine(index, workers, shares)` makes a weight's outer gradient.
    """
    optimizer = torch.optim.SGD(weights, momentum=0.9, nesterov=True)
    fragments = fragments or [range(len(weights))]
    combine = combine or (lambda i, workers, shares: mean([weights[i] - worker.sent[i] for worker in workers], shares))

    def new_weight(i, own, sent):
        return weights[i] + (own - sent) / 2 if mixing is None else mixing * own + (1 - mixing) * weights[i]

    def end_round(number, workers, shares):
        fragment = fragments[number % len(fragments)]
        for i, weight in enumerate(weights):
            weight.grad = combine(i, workers, shares) if i in fragment else None
        rate, momentum = outer_step(shares, number // len(fragments), 3 * len(fragments))
        optimizer.param_groups[0].update(lr=rate, momentum=momentum or 1e-300)  # With zero, torch keeps no buffer.
        optimizer.step()
        return lambda worker: [
            new_weight(i, own, worker.sent[i]) if i in fragment else own for i, own in enumerate(values(worker.model))
        ]

    return end_round


def muloco(weights):
    """DiLoCo with fading error feedback around a quantiser (Thérien et al., 2025). A mean that travels is quantised."""
    errors = {}

    def combine(i, workers, shares):
        messages = []
        for worker in workers:
            error = 0.9 * errors.get((worker, i), 0) + weights[i] - worker.sent[i]
            messages.append(two_bits(error))
            errors[worker, i] = error - messages[-1]
        return two_bits(mean(messages, shares))

    return diloco(weights, combine=combine)


def sparse_loco(weights, k, head_start=0.0):
    """Sarfi et al., algorithm 1, for a model of one block, with error feedback in fp32."""

    def less(vector):
        parts = vector.split([weight.numel() for weight in weights])
        return [weight - part.view_as(weight) for weight, part in zip(weights, parts, strict=True)]

    def end_round(number, workers, shares):
        messages = []
        for worker in workers:
            delta = torch.cat([(weight - own).flatten() for weight, own in zip(weights, worker.sent, strict=True)])
            error = (torch.as_tensor((0.95 - head_start) * worker.error).double() + delta).float()
            messages.append(two_bit_top_k(error, k))
            worker.error = error - messages[-1]
        weights[:] = less(mean(messages, shares))
        return lambda worker: less(head_start * worker.error)

    return end_round


def two_bit_top_k(block, k):
    """Keep the k largest, each as a sign and a magnitude in bf16."""
    kept = block.abs().argsort(descending=True)[:k]
    result = torch.zeros_like(block)
    result[kept] = block[kept].sign() * cluster_means(block[kept].abs().double()).bfloat16()
    return result


def two_bits(tensor):
    """Each value as a sign and a magnitude, in blocks of 256. Up to two values travel as they are."""
    if tensor.numel() <= 2:
        return tensor
    sizes = torch.cat([cluster_means(block) for block in tensor.abs().flatten().split(256)]).view_as(tensor)
    return torch.where(tensor < 0, -sizes, sizes)


def cluster_means(sizes):
    """For each, the mean of its cluster after three rounds of 2-means."""
    is_large = sizes > sizes.mean()
    if is_large.all() or not is_large.any():
        return sizes
    for _ in range(3):
        is_large = sizes > (sizes[is_large].mean() + sizes[~is_large].mean()) / 2
    return torch.where(is_large, sizes[is_large].mean(), sizes[~is_large].mean())
