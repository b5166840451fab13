"""The oracle and the shorthands of the averager's tests."""

import torch

import covey

PATIENCE = 60  # Only a failing test waits this long.


def randn(*shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def averager(dht, tensors, **options):
    """Its window outlasts the test, so only a full group starts, unless the options say otherwise."""
    defaults = {"prefix": "test", "start": True, "min_matchmaking_time": 10 * PATIENCE}
    return covey.DecentralizedAverager(tensors, dht, **defaults | options)


def group_of(swarm, inputs, each=None, **options):
    """One averager for each input, on a DHT of its own. `each` holds the options that differ between them."""
    options = {"target_group_size": len(inputs), **options}
    return [
        averager(swarm(client_mode=own.get("client_mode", False)), tensors, **options | own)
        for tensors, own in zip(inputs, each or [{}] * len(inputs), strict=True)
    ]


def begin(averagers, weights=None, **options):
    weights = weights or [None] * len(averagers)
    return [peer.step(wait=False, weight=weight, **options) for peer, weight in zip(averagers, weights, strict=True)]


def step_all(averagers, weights=None, **options):
    return [control.result(PATIENCE) for control in begin(averagers, weights, **options)]


def ids(averagers):
    return {peer.peer_id for peer in averagers}


def mean_of(tensors, weights=None):
    weights = weights or [1] * len(tensors)
    return sum(w * tensor.detach().cpu().double() for tensor, w in zip(tensors, weights, strict=True)) / sum(weights)


def assert_agree_on(expected, tensors, tolerance=1e-6):
    """The tensors are close to `expected`, and equal to each other bit for bit."""
    first, *others = (tensor.detach().cpu().double() for tensor in tensors)
    torch.testing.assert_close(first, expected, rtol=tolerance, atol=tolerance)
    assert all(torch.equal(first, other) for other in others)
