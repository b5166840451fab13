"""Every codec inside rounds: weights take a difference, gradients the published bytes."""

import pytest
import torch

import covey
from covey.optim import GradientAverager
from tests.accelerator.devices import on_any_device
from tests.averaging.helpers import PATIENCE, group_of, mean_of, randn, step_all

# With the root-mean-square error that a round of unit normals may have.
CODECS = {
    covey.Float16Compression(): 1e-3,
    covey.ScaledFloat16Compression(): 1e-3,
    covey.BFloat16Compression(): 4e-3,
    covey.Uniform8BitQuantization(): 0.05,
    covey.Quantile8BitQuantization(): 0.05,
    covey.BlockwiseQuantization(): 0.03,
    covey.MinMax8BitQuantization(): 0.03,
    covey.Blockwise4BitQuantization(): 0.2,
    covey.SizeAdaptiveCompression(1000, covey.NoCompression(), covey.BlockwiseQuantization()): 0.03,
}
EVERY_CODEC = pytest.mark.parametrize("codec", CODECS, ids=lambda codec: type(codec).__name__)


def rms(tensor, expected):
    return (tensor.detach().cpu().double() - expected).square().mean().sqrt()


def model_of(seed, device):
    shapes = [(300, 333), (7,), (0,), ()]
    tensors = [randn(*shape, seed=seed) for shape in shapes]
    return [t.to(device) for t in (*tensors, randn(90, 70, seed=seed).t(), randn(5001, seed=seed).bfloat16())]


@EVERY_CODEC
@on_any_device
def test_weights_come_close_to_the_mean_and_keep_their_dtype(swarm, codec, device):
    inputs = [model_of(seed, device) for seed in range(3)]
    expected = [mean_of(column, [1, 2, 3]) for column in zip(*inputs, strict=True)]
    step_all(group_of(swarm, inputs, compression=codec), [1, 2, 3])
    for tensors in inputs:
        assert tensors[-1].dtype == torch.bfloat16
        for tensor, mean in zip(tensors, expected, strict=True):
            assert not tensor.numel() or rms(tensor, mean) < CODECS[codec] + torch.finfo(tensor.dtype).eps


@EVERY_CODEC
def test_equal_weights_are_unchanged_by_a_hundred_rounds(swarm, codec):
    tensors = [randn(9000, seed=0) for _ in range(2)]
    peers = group_of(swarm, tensors, compression=codec)
    for _ in range(100):
        step_all(peers, [1, 3])
    assert all(torch.equal(tensor, randn(9000, seed=0)) for tensor in tensors)


@EVERY_CODEC
@on_any_device
def test_gradients_are_identical_on_all_members(swarm, codec, device):
    parameters = [torch.zeros(50_000, device=device, requires_grad=True) for _ in range(3)]
    peers = [
        GradientAverager([parameter], dht=swarm(), prefix="p", target_group_size=3, compression=codec)
        for parameter in parameters
    ]
    for seed, (peer, parameter) in enumerate(zip(peers, parameters, strict=True)):
        parameter.grad = randn(50_000, seed=seed).to(device)
        peer.accumulate_grads_(4)
    expected = mean_of([parameter.grad for parameter in parameters])
    for control in [peer.step(wait=False) for peer in peers]:
        control.result(PATIENCE)
    results = []
    for peer in peers:
        with peer.get_tensors() as (gradient,):
            results.append(gradient)
    assert all(torch.equal(result, results[0]) for result in results)
    assert 0 < rms(results[0], expected) < CODECS[codec]


@EVERY_CODEC
def test_the_largest_weights_stay_finite(swarm, codec):
    top = torch.finfo(torch.float32).max
    tensors = [randn(5000, seed=seed).sign() * top * scale for seed, scale in enumerate([1, 0.999, 1])]
    for tensor in tensors:
        tensor[::7] *= 0.93
    step_all(group_of(swarm, tensors, compression=codec), [1, 2, 1000])
    assert all(tensor.isfinite().all() for tensor in tensors)
