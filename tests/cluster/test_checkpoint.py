"""Cluster checkpoints."""

import os
import resource
import signal
from pathlib import Path

import pytest
import torch
from torch import nn

from covey import cluster
from covey.cluster import load_checkpoint, save_checkpoint
from covey.cluster.checkpoint import MARKER
from covey.errors import CheckpointError
from tests.cluster.models import batch, close, net, sgd, train, weights
from tests.cluster.ranks import on_ranks, rank, ranks, run


class Mixture(nn.Module):
    """Six experts, with room for all tokens, so that the number of ranks does not change what it learns."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.head = nn.Linear(4, 1)
        self.moe = cluster.MoE(4, nn.Linear(4, 4), 6 // len(ranks()), capacity_factor=6)
        self.double()

    def forward(self, inputs):
        return self.head(self.moe(inputs)[0])


def train_a_mixture(folder, until, seed, device="cpu"):
    module = Mixture(seed).to(device)
    optimizer = torch.optim.Adam(module.parameters(), 0.1)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    model = cluster.DistributedDataParallel(module, optimizers=optimizer)
    for step in range(load_checkpoint(folder, model, optimizer, schedule), until):
        inputs = batch(step, 0)[:6].chunk(len(ranks()))[rank()].to(device)
        optimizer.zero_grad()
        (model(inputs) - 1).square().mean().backward()
        optimizer.step()
        schedule.step()
    save_checkpoint(until, folder, model, optimizer, schedule)
    with torch.no_grad():
        inputs = torch.randn(50, 4, generator=torch.Generator().manual_seed(0)).double()
        return model(inputs.to(device)).flatten().tolist()


def test_a_mixture_resumes_on_other_numbers_of_ranks(tmp_path):
    unbroken = run(2, train_a_mixture, folder=tmp_path / "unbroken", until=7, seed=0)[0]
    for seed, (size, until) in enumerate([(2, 3), (3, 5), (1, 7)]):
        resumed = run(size, train_a_mixture, folder=tmp_path / "resumed", until=until, seed=seed)[0]
    close(resumed, unbroken)
    assert (tmp_path / "resumed" / MARKER).read_text() == "7\n"


@on_ranks(2)
def test_loading_after_wrapping_equals_loading_before(tmp_path):
    save_checkpoint(1, tmp_path, net(1))
    results = []
    for seed in (1, 0):
        optimizer = sgd(module := net(seed))
        model = cluster.DistributedDataParallel(module, optimizers=optimizer, algorithm="low_precision_decentralized")
        if seed == 0:
            load_checkpoint(tmp_path, model)
        train(model, optimizer, 2)
        results.append(weights(model))
    assert torch.equal(*results)

    model = cluster.DistributedDataParallel(net(0), algorithm="async")
    train(model, sgd(model), 3)
    load_checkpoint(tmp_path, model)
    model.bagua_algorithm.abort()
    assert torch.equal(weights(model), weights(net(1)))


class Renaming(nn.Module):
    """Its `state_dict` leaves out a level, as the wrappers for activation checkpointing do."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def state_dict(self, **options):
        return self.inner.state_dict(**options)

    def load_state_dict(self, state):
        return self.inner.load_state_dict(state)


@on_ranks(2)
def test_each_rank_gets_its_own_experts_back_under_any_name(tmp_path):
    for build in (lambda layer: nn.Sequential(layer, layer), Renaming):
        saved, loaded = build(Mixture(rank())), build(Mixture(2))
        save_checkpoint(1, tmp_path, saved)
        load_checkpoint(tmp_path, loaded)
        close(*([p for p in model.parameters() if cluster.is_moe_param(p)] for model in (loaded, saved)))
    handmade = net(rank())
    handmade[0].bias.expert = True
    with pytest.raises(CheckpointError, match=r"0\.bias is an expert's, but not in a MoE layer"):
        save_checkpoint(2, tmp_path, handmade)


def save_and_die(folder, iteration, renames):
    save_checkpoint(1, folder, net(1))

    def rename_or_die(source, target, rename=os.rename, left=iter(range(renames))):  # noqa: B008
        if next(left, None) is None:
            os.kill(os.getpid(), signal.SIGKILL)
        rename(source, target)

    os.rename = os.replace = rename_or_die if rank() == 0 else os.rename
    with pytest.raises((RuntimeError, CheckpointError)):
        save_checkpoint(iteration, folder, net(2))


def load_and_save(folder):
    model = net(3)
    iteration = load_checkpoint(folder, model)
    save_checkpoint(2, folder, model)
    return iteration, [torch.equal(weights(model), weights(net(seed))) for seed in (1, 2)]


@pytest.mark.parametrize(("iteration", "renames"), [(2, 0), (2, 1), (2, 2), (1, 1), (1, 2)])
def test_a_kill_during_a_save_leaves_the_last_one_current(tmp_path, iteration, renames):
    run(2, save_and_die, lost=[0], folder=tmp_path, iteration=iteration, renames=renames)
    assert run(1, load_and_save, folder=tmp_path) == [(1, [True, False])]


@on_ranks(2)
def test_a_failed_write_on_one_rank_is_told_to_all(tmp_path):
    model = Mixture(0)
    save_checkpoint(1, tmp_path, model)
    if rank() == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
    with pytest.raises(CheckpointError, match=r"cannot save .*iter_0000002: on rank 1"):
        save_checkpoint(2, tmp_path, model)
    assert load_checkpoint(tmp_path, model) == 1


@on_ranks(2)
def test_what_does_not_fit_is_refused_and_changes_nothing(tmp_path):
    saved, longer, shorter = net(rank()), net(5).append(nn.Linear(1, 1).double()), net(5)[:3]
    save_checkpoint(4, tmp_path, saved)
    cases = {
        "the checkpoint lacks 5.bias": (longer,),
        "the model lacks 4.bias": (shorter,),
        r"0.weight has the shape \[3, 4\], but was saved as \[11, 4\]": (
            nn.Sequential(nn.Linear(4, 3)),
            None,
            None,
            False,
        ),
        "without the optimizer": (saved, sgd(saved)),
        "not the model's": (saved, sgd(longer)),
    }
    for message, arguments in cases.items():
        with pytest.raises(CheckpointError, match=message):
            load_checkpoint(tmp_path, *arguments)
    close(weights(shorter), weights(net(5)[:3]))
    assert load_checkpoint(tmp_path, shorter, strict=False) == 4
    close(weights(shorter), weights(net(0)[:3]))
    with pytest.raises(CheckpointError, match="rank 0 saves iteration 0, but rank 1 saves 1"):
        save_checkpoint(rank(), tmp_path, saved)


@on_ranks(1)
def test_an_edited_marker_and_damage(tmp_path):
    model, marker = net(), tmp_path / MARKER
    for iteration in (10, 20):
        save_checkpoint(iteration, tmp_path, net(iteration))
    for encoding in ("utf-8-sig", "utf-16"):
        marker.write_text(" 10 \r\n", encoding)
        assert load_checkpoint(tmp_path, model) == 10
    for file in (tmp_path / "iter_0000020").glob("*.distcp"):
        os.truncate(file, file.stat().st_size // 2)
    for text, message in [("", "must hold the number"), ("30", "iter_0000030, which is missing"), ("20", "on rank 0")]:
        marker.write_text(text)
        with pytest.raises(CheckpointError, match=message):
            load_checkpoint(tmp_path, model)
    close(weights(model), weights(net(10)))


@on_ranks(1)
def test_format_1_still_loads():
    model, expected = net(5), net()
    optimizer, expected_optimizer = sgd(model), sgd(expected)
    assert load_checkpoint(Path(__file__).parent / "format-1", model, optimizer) == 2
    train(model, optimizer, [2])
    train(expected, expected_optimizer, 3)
    close(weights(model), weights(expected))
