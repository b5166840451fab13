"""Each algorithm learns a small classifier about as well as torch's wrapper. `benchmarks.cluster` uses real images."""

import pytest
import torch
from torch import nn

from covey import cluster
from tests.cluster.ranks import on_ranks, rank

STEPS = 250


def spirals(count, generator):
    labels, radii = torch.randint(3, (count,), generator=generator), torch.rand(count, generator=generator) + 0.2
    angles = 4 * radii + 2 * torch.pi / 3 * labels + 0.2 * torch.randn(count, generator=generator)
    return radii.unsqueeze(1) * torch.stack([angles.cos(), angles.sin()], 1), labels


@pytest.mark.parametrize("name", ["torch", *cluster.GlobalAlgorithmRegistry.available_algorithms()])
@on_ranks(3)
def test_it_separates_three_spirals(name):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 3))
    optimizer = (cluster.QAdamOptimizer if name == "qadam" else torch.optim.Adam)(model.parameters(), 0.02)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, STEPS)
    if name == "torch":
        model = nn.parallel.DistributedDataParallel(model)
    else:
        settings = {"qadam": {"q_adam_optimizer": optimizer}, "async": {"sync_interval_ms": 0}}.get(name, {})
        model = cluster.with_bagua(model, optimizer, cluster.Algorithm.init(name, **settings))
    generator = torch.Generator().manual_seed(1 + rank())
    for _ in range(STEPS):
        points, labels = spirals(32, generator)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(points), labels).backward()
        optimizer.step()
        schedule.step()
        if name == "async":  # So that its ranks cannot finish before they have met, however busy the machine.
            cluster.barrier()
    if name == "async":
        model.bagua_algorithm.abort()
    points, labels = spirals(2000, torch.Generator().manual_seed(0))
    with torch.no_grad():
        assert (model(points).argmax(1) == labels).float().mean() > 0.98
