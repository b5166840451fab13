"""Peers that take turns in one process, with covey's strategies and codecs, and rounds done in memory."""

import copy
import math
from fractions import Fraction
from typing import NamedTuple

import torch

from covey.compression import CompressionInfo, NoCompression
from covey.optim import Replica, Result

WARM_UP_STEPS = 20
LOOK_AHEAD = 1.5


class Recipe(NamedTuple):
    """What all methods of a comparison share. They also see the same samples."""

    task: object
    seed: int
    steps: int
    rate: float
    uses_muon: bool = False

    def samples(self):
        return torch.Generator().manual_seed(self.seed)


class Peer:
    def __init__(self, recipe, strategy=None):
        torch.manual_seed(recipe.seed)
        self.recipe, self.model = recipe, recipe.task.new_model()
        self.weights = {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}
        hidden = {n: w for n, w in self.weights.items() if recipe.uses_muon and recipe.task.is_hidden_matrix(n, w)}
        others = [weight for name, weight in self.weights.items() if name not in hidden]
        self.optimizers = []
        if others:
            self.optimizers.append(torch.optim.AdamW(others, betas=(0.9, 0.98), weight_decay=0.05, fused=True))
        if hidden:
            options = {"momentum": 0.9, "weight_decay": 0.05, "adjust_lr_fn": "match_rms_adamw"}
            self.optimizers.append(torch.optim.Muon(hidden.values(), **options))
        if strategy:
            self.strategy, shared = copy.copy(strategy), dict(zip(self.weights, self.values(), strict=True))
            self.replica = Replica(self.weights, shared, {}, is_used=lambda _: True, step=None)
            with torch.no_grad():
                self.exchanges = self.strategy.start(self.replica)

    def values(self):
        return [weight.detach().clone() for weight in self.weights.values()]

    def assign(self, values):
        for weight, value in zip(self.weights.values(), values, strict=True):
            weight.detach().copy_(value)

    def gradients(self, peers, samples):
        loss = self.recipe.task.loss(self.model, self.recipe.task.batch_size // peers, samples)
        return torch.autograd.grad(loss, list(self.weights.values()))

    def step(self, gradients, position):
        for weight, gradient in zip(self.weights.values(), gradients, strict=True):
            weight.grad = gradient
        for optimizer in self.optimizers:
            optimizer.param_groups[0]["lr"] = self.recipe.rate * rate_factor(position, self.recipe.steps)
            optimizer.step()

    def held_out_loss(self):
        return self.recipe.task.held_out_loss(self.model)


def rate_factor(step, steps):
    return min((step + 1) / WARM_UP_STEPS, max(1 - step / steps, 0.0))


def synchronous(recipe):
    """Return the held-out loss, and the share of synchronous training's bytes that a peer sent. So do the others."""
    peer, samples = Peer(recipe), recipe.samples()
    for step in range(recipe.steps):
        peer.step(peer.gradients(1, samples), step)
    return peer.held_out_loss(), 1.0


def delayed(recipe, peers, look_ahead=LOOK_AHEAD):
    """Each gradient is a step old, and was computed `look_ahead` trial steps on its peer's previous one ahead."""
    shared, probe, samples = Peer(recipe), Peer(recipe), recipe.samples()

    def next_gradients(own, step):
        weights = shared.values()
        probe.assign(weights)
        for trial, true in zip(probe.optimizers, shared.optimizers, strict=True):
            trial.load_state_dict(copy.deepcopy(true.state_dict()))
        probe.step(own, step)
        probe.assign([weight.lerp(tried, look_ahead) for weight, tried in zip(weights, probe.values(), strict=True)])
        return probe.gradients(peers, samples)

    under_way = [shared.gradients(peers, samples) for _ in range(peers)]
    for step in range(recipe.steps):
        following = [next_gradients(own, step) for own in under_way]
        shared.step([sum(own) / peers for own in zip(*under_way, strict=True)], step)
        under_way = following
    return shared.held_out_loss(), 1.0


def local_steps(recipe, strategy, speeds, lateness=0):
    """There is a peer for each of the relative `speeds`. A round's result arrives `lateness` steps after it began."""
    peers, samples, length = [Peer(recipe, strategy) for _ in speeds], recipe.samples(), strategy.inner_steps
    epochs, rest = divmod(recipe.steps, length)
    if rest:
        raise ValueError(f"{recipe.steps} steps are not a whole number of epochs of {length}")
    paces, nbytes, finish = [Fraction(speed * len(speeds), sum(speeds)) for speed in speeds], 0.0, None
    for epoch in range(epochs):
        for peer in peers:
            peer.steps = 0
        for tick in range(1, length + 1):
            for peer, pace in zip(peers, paces, strict=True):
                while peer.steps < round(tick * pace):  # The schedule is that of `follow_inner_steps`.
                    peer.step(peer.gradients(len(peers), samples), epoch * length + min(peer.steps, length))
                    peer.steps += 1
            if finish and tick == lateness:
                finish()
        finish, sent = _begin_round(peers, epoch % len(peers[0].exchanges))
        nbytes += sent
        if not lateness or epoch == epochs - 1:
            finish()
    for peer in peers:
        assert all(map(torch.equal, peer.replica.shared_weights.values(), peers[0].replica.shared_weights.values()))
    peers[0].assign(peers[0].replica.shared_weights.values())
    synchronous_bytes = recipe.steps * _all_reduce_share(len(peers)) * sum(w.nbytes for w in peers[0].values())
    return peers[0].held_out_loss(), nbytes / synchronous_bytes


@torch.no_grad()
def _begin_round(peers, turn):
    """Return a function that ends it, and the payload that each peer sends."""
    for peer in peers:
        peer.strategy.contribute(turn)
    exchanges, gathered, nbytes = [peer.exchanges[turn] for peer in peers], [], 0.0
    shares = [peer.steps / math.fsum(peer.steps for peer in peers) for peer in peers]
    if exchanges[0].gather:
        gathered = [torch.cat([tensor.flatten() for tensor in own.tensors.values()]) for own in exchanges]
        nbytes = (len(peers) - 1) * gathered[0].nbytes
    else:
        codec = exchanges[0].codec or NoCompression()
        for name in exchanges[0].tensors:
            tensors = [own.tensors[name] for own in exchanges]
            mean, size = _through(codec, sum(s * _through(codec, t)[0] for s, t in zip(shares, tensors, strict=True)))
            nbytes += _all_reduce_share(len(peers)) * size
            for tensor in tensors:
                tensor.copy_(mean)

    @torch.no_grad()
    def finish():
        for peer in peers:
            peer.strategy.update(turn, Result(True, shares, gathered))

    return finish, nbytes


def _through(codec, tensor):
    message = codec.compress(tensor.flatten(), CompressionInfo.from_tensor(tensor))
    return codec.extract(message).view_as(tensor), memoryview(message.buffer).nbytes


def _all_reduce_share(peers):
    """A peer sends the others their parts of its values, and then its own part of the mean to each."""
    return 2 * (peers - 1) / peers
