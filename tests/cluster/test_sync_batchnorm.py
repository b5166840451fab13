"""SyncBatchNorm against torch's BatchNorm on the joined batch."""

import copy

import pytest
import torch
from torch import nn

from covey import cluster
from covey.cluster import SyncBatchNorm
from tests.cluster.models import close, gradients
from tests.cluster.ranks import on_ranks, rank, ranks

CASES = [
    (nn.BatchNorm1d, (), {}),
    (nn.BatchNorm1d, (4,), {"momentum": None}),
    (nn.BatchNorm2d, (2, 3), {"affine": False}),
    (nn.BatchNorm3d, (2, 1, 2), {"track_running_stats": False}),
]


def check_against_the_joined_batch(device):
    for kind, shape, options in CASES:
        torch.manual_seed(0)
        theirs = nn.Sequential(kind(3, **options), nn.PReLU()).to(device, torch.float64)
        for parameter in theirs.parameters():
            nn.init.normal_(parameter)
        ours = cluster.DistributedDataParallel(SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(theirs)))
        for sizes in ([5, 2, 1], [0, 4, 0], [3, 0, 3]):
            sizes = sizes[: len(ranks())] if len(ranks()) > 1 else [4]
            joined = (1000 + torch.randn(sum(sizes), 3, *shape, dtype=torch.float64)).to(device).requires_grad_()
            own = joined.detach().split(sizes)[rank()].requires_grad_()
            output, expected = ours(own), theirs(joined)
            (len(sizes) * output.sin().sum()).backward()  # The wrapper divides by the number of ranks.
            expected.sin().sum().backward()
            close((output, own.grad / len(sizes)), (expected.split(sizes)[rank()], joined.grad.split(sizes)[rank()]))
            close((gradients(ours), ours.module.state_dict()), (gradients(theirs), theirs.state_dict()))
        if rank() == 0:
            close(ours.module.eval()(joined), theirs.eval()(joined))


@on_ranks(1, 2, 3)
def test_it_equals_batchnorm_on_unequal_and_empty_batches():
    check_against_the_joined_batch("cpu")


@on_ranks(2)
def test_half_precision_and_too_few_values():
    joined = torch.randn(8, 3, generator=torch.Generator().manual_seed(0)).bfloat16()
    own = joined.chunk(2)[rank()].requires_grad_()
    output = SyncBatchNorm(3)(own)
    output.sum().backward()
    close(output, nn.BatchNorm1d(3)(joined).chunk(2)[rank()])
    with pytest.raises(ValueError, match="more than one value"):
        SyncBatchNorm(3)(torch.ones(rank(), 3))


def test_conversion_keeps_parameters_and_mode():
    shared = nn.BatchNorm2d(3).eval()
    model = SyncBatchNorm.convert_sync_batchnorm(nn.Sequential(shared, nn.Sequential(shared)))
    for layer in (model[0], model[1][0]):
        assert (type(layer), layer.training) == (SyncBatchNorm, False)
        assert layer.weight is shared.weight
        assert layer.running_var is shared.running_var

    class WithActivation(nn.BatchNorm2d):
        def forward(self, values):
            return super().forward(values).relu()

    with pytest.raises(ValueError, match="WithActivation has a forward of its own"):
        SyncBatchNorm.convert_sync_batchnorm(nn.Sequential(WithActivation(3)))
