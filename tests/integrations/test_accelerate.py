"""`SwarmAccelerator`, against a plain torch loop. The tests run in forks, since Accelerate's state is process-wide."""

import contextlib
import functools
import os
import types

import pytest
import schedulefree
import torch
from torch import nn
from torch.optim.lr_scheduler import ExponentialLR, ReduceLROnPlateau
from torch.utils.data import DataLoader

import covey
from covey.errors import CheckpointError
from tests.cluster.ranks import free_port
from tests.integrations.transformers_nursery import PATIENCE, forked, in_processes
from tests.optim.helpers import assert_identical

ROWS = torch.randn(45, 3, generator=torch.Generator().manual_seed(0))
close = functools.partial(torch.testing.assert_close, atol=1e-5, rtol=1e-5)


def make():
    """Unlike Adam, SGD shows a gradient of the wrong size."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1))
    first = torch.optim.SGD(model[0].parameters(), 0.2, momentum=0.9)
    return model, first, torch.optim.SGD(model[2].parameters(), 0.1), ExponentialLR(first, 0.5)


def loss_of(model, rows):
    return (model(rows).float() - rows.sum(1, keepdim=True).sin()).square().mean()


def plainly(batches, limit=torch.inf):
    model, *optimizers, scheduler = make()
    for rows in batches:
        model.zero_grad()
        loss_of(model, rows).backward()
        nn.utils.clip_grad_norm_(model.parameters(), limit)
        for each in (*optimizers, scheduler):
            each.step()
    return model.state_dict()


def accelerator_of(kit, **options):
    from covey.integrations.accelerate import SwarmAccelerator

    defaults = {"cpu": True, "initial_peers": kit.swarm, "run_id": "run", "matchmaking_time": PATIENCE}
    return SwarmAccelerator(**defaults | {"max_steps": 4, "target_batch_size": 1} | options)


def script(kit, accelerator, batch_size, limit=None):
    loader = DataLoader(ROWS, batch_size, shuffle=True)
    model, first, second, scheduler, loader = accelerator.prepare(*make(), loader)
    seen, rounds = {}, {}
    for rows in accelerator.batches(loader):
        step = accelerator.global_step
        seen.setdefault(step, []).append(rows)
        with accelerator.accumulate(model):
            accelerator.backward(loss_of(model, rows))
            if limit and accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), limit)
            for optimizer in first, second:
                optimizer.step()
                optimizer.zero_grad()
            scheduler.step()
        rounds[step] = accelerator.swarm.last_round.get(accelerator.swarm.peer_id, 0)
    assert scheduler.get_last_lr() == [0.2 / 16]
    assert hasattr(next(model.parameters()), "to_local") == accelerator.is_fsdp2
    weights = kit.whole_weights(accelerator.unwrap_model(model))
    accelerator.end_training()
    return types.SimpleNamespace(seen=seen, rounds=rounds, weights=weights)


def counted(ranks, step):
    """Batches from before a common start are dropped, so it is the last ones that count."""
    batches = zip(*(rank.seen[step] for rank in ranks), strict=True)
    return torch.cat([rows for together in batches for rows in together])[-ranks[0].rounds[step] :]


@pytest.mark.parametrize("sharding", [False, True])
@forked
def test_a_site_and_a_single_peer_equal_one_process(kit, sharding):
    port = free_port()

    def train(rank):
        options = {"target_batch_size": 20, "min_group_size": 2, "max_grad_norm": 0.3}
        if rank is None:  # Its passes end in a short batch and a short accumulation.
            accelerator = accelerator_of(kit, gradient_accumulation_steps=3, **options)
            accelerator.scaler = torch.amp.GradScaler("cpu")  # Accelerate makes one only on a GPU.
            return script(kit, accelerator, 7, 0.3)
        kit.become_rank(rank, port)
        if sharding:
            kit.allow_fsdp()
            options["fsdp_plugin"] = kit.FullyShardedDataParallelPlugin(fsdp_version=2)
        accelerator = accelerator_of(kit, gradient_accumulation_steps=2, **options)
        return script(kit, accelerator, 2, 0.3)

    *site, single = in_processes(*(functools.partial(train, rank) for rank in (0, 1, None)))
    assert_identical(single.weights, *(rank.weights for rank in site))
    close(single.weights, plainly((torch.cat([counted(site, n), counted([single], n)]) for n in range(4)), 0.3))


@forked
def test_batches_count_by_their_sizes_however_they_are_accumulated(kit):
    accelerator = accelerator_of(kit, max_steps=2)
    model, *optimizers, _ = accelerator.prepare(*make())
    accelerator.backward(loss_of(model, ROWS[20:]))
    optimizers[0].zero_grad(), optimizers[1].zero_grad()
    while not accelerator.swarm.finished:
        for rows in ROWS[:2], ROWS[:0], ROWS[2:9]:
            accelerator.backward(loss_of(model, rows) / 3, batch_size=torch.tensor(2 * len(rows)))
        for optimizer in optimizers:
            optimizer.step()
        model.zero_grad()
    assert list(accelerator.swarm.last_round.values()) == [18]
    close(model.state_dict(), plainly([ROWS[:9]] * 2))


@forked
def test_mixed_precision_and_an_overflow(kit):
    accelerator, skips = accelerator_of(kit, mixed_precision="bf16", max_steps=2), []
    accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    model, *optimizers, _ = accelerator.prepare(*make())
    model[2].register_forward_hook(lambda *call: skips.append(call[-1].dtype))
    for rows in accelerator.batches([ROWS]):
        accelerator.backward(loss_of(model, rows) * (torch.inf if len(skips) == 1 else 1))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        skips.append(optimizers[0].step_was_skipped)
    assert skips == [torch.bfloat16, True, torch.bfloat16, False, torch.bfloat16, False]
    assert accelerator.scaler.get_scale() == 512
    close(model.state_dict(), plainly([ROWS] * 2), atol=2e-3)


@forked
def test_a_finished_run_is_extended_from_its_saved_state_and_again_while_it_runs(kit):
    def train(max_steps):
        accelerator = accelerator_of(kit, max_steps=max_steps)
        model, *optimizers, _ = accelerator.prepare(*make())
        if os.path.exists("state"):
            accelerator.load_state("state")
            accelerator.swarm.change(max_epochs=6)
        for rows in accelerator.batches([ROWS]):
            accelerator.backward(loss_of(model, rows))
            for optimizer in optimizers:
                optimizer.step()
            model.zero_grad()
        accelerator.save_state("state")
        accelerator.end_training()
        return model.state_dict()

    close(train(2), plainly([ROWS] * 2))
    close(train(4), plainly([ROWS] * 6))


@forked
def test_optimizers_and_schedules_with_needs_of_their_own(kit):
    def train(accelerator, kind):
        model = make()[0]
        model[0].requires_grad_(False)
        optimizer = kind(model[2].parameters(), 0.1)
        scheduler, losses = ReduceLROnPlateau(optimizer, factor=0.5, patience=0), []
        if accelerator:
            model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
        for step in range(4):
            optimizer.train()
            (accelerator.backward if accelerator else torch.Tensor.backward)(loss_of(model, ROWS))
            if accelerator and step == 1:  # It takes effect when this step ends.
                optimizer.add_param_group({"params": model[0].parameters()})
            optimizer.step()
            optimizer.zero_grad()
            with accelerator.evaluating() if accelerator else contextlib.nullcontext(optimizer.eval()):
                losses.append(loss_of(model, ROWS).item())
            if not accelerator and step == 1:
                optimizer.add_param_group({"params": model[0].requires_grad_().parameters()})
            scheduler.step(-losses[-1])
        assert scheduler.get_last_lr()[0] < 0.1
        if accelerator:
            accelerator.end_training()
        return losses, model.state_dict()

    close(train(accelerator_of(kit), schedulefree.SGDScheduleFree), train(None, schedulefree.SGDScheduleFree))


@forked
def test_peers_with_one_seed_draw_other_batches(kit):
    def first_batch(run_id, **options):
        accelerator = accelerator_of(kit, run_id=run_id, **options)
        *_, loader = accelerator.prepare(*make(), DataLoader(ROWS, 20, shuffle=True))
        rows = next(accelerator.batches(loader)).tolist()
        accelerator.end_training()
        return rows

    assert first_batch("a") != first_batch("b")
    assert first_batch("c", peer_seed=1) == first_batch("d", peer_seed=1)


@forked
def test_what_cannot_work_is_refused(kit):
    with pytest.raises(TypeError, match="takes no max_epochs"):
        accelerator_of(kit, max_epochs=1)
    with pytest.raises(ValueError, match="multiple of inner_steps=3"):
        accelerator_of(kit, strategy=covey.optim.DiLoCo(3))
    accelerator, (model, first, second, scheduler) = accelerator_of(kit), make()
    for call, message in [
        (lambda: accelerator.prepare(first), "prepare the model before"),
        (lambda: accelerator.prepare(scheduler), "one call of prepare"),
        (lambda: accelerator.prepare_optimizer(first), "one call of prepare"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    model, first, second = accelerator.prepare(model, *(torch.optim.SGD(model[n].parameters()) for n in (0, 2)))
    with pytest.raises(ValueError, match="no batch to measure"):
        accelerator.backward(model[0].weight.sum())
    with pytest.raises(ValueError, match=r"pass max_grad_norm=1\.0"):
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
    with pytest.raises(ValueError, match="gives no batch"):
        next(accelerator.batches([]))
    with pytest.raises(CheckpointError, match="plain Accelerator"):
        accelerator.load_state(".")
    loss_of(model, ROWS).backward()
    first.step()
    with pytest.raises(RuntimeError, match=r"call accelerator\.backward"):
        second.step()
    first.step()
    with pytest.raises(RuntimeError, match="cannot take turns"):
        accelerator.backward(loss_of(model, ROWS))
