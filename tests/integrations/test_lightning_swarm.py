"""`SwarmStrategy`. Where a test needs one peer, each worker runs a swarm of its own."""

import contextlib
import os
import random
import signal
import sys
import threading
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import schedulefree
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import covey
from covey.errors import MismatchError, MissingExtraError
from covey.optim import DiLoCo, Left
from tests.integrations.lightning_workers import on_both


def train_pair(kit, model, *callbacks, swarm=None, ckpt_path=None, **options):
    """Two peers with unequal batches. Return the Trainer, and the batches that a single one would need."""
    witness = kit.Witness()
    with kit.bootstrap() as addresses:
        strategy = kit.peer(initial_peers=addresses, target_batch_size=60, min_group_size=2, **swarm or {})
        trainer = kit.trainer(strategy, witness, *callbacks, **options)
        data = kit.batches(kit.RANK, sizes=[(2, 5, 3), (7, 1)][kit.RANK], count=11)
        trainer.fit(model, kit.loader(data), ckpt_path=ckpt_path)
    kit.assert_identical(*kit.everyones(kit.weights(model)))
    return trainer, witness.whole_batches()


def alone(kit, model, data, **options):
    kit.trainer(max_epochs=1, **options).fit(model, kit.loader(data))
    return kit.weights(model)


@pytest.mark.parametrize(
    ("options", "accumulation", "tolerance"),
    [
        ({}, [1, 1], 1e-5),
        ({"gradient_clip_val": 0.3}, [2, 3], 1e-5),
        ({"gradient_clip_val": 0.05, "gradient_clip_algorithm": "value"}, [1, 1], 1e-5),
        ({"precision": "64-true"}, [3, 2], 1e-12),
        ({"precision": "bf16-mixed"}, [2, 1], 1e-2),
    ],
    ids=["plain", "clipped by norm", "clipped by value", "accumulated", "bf16"],
)
@on_both
def test_two_unequal_peers_equal_one_trainer_weighted_by_tokens(kit, options, accumulation, tolerance):
    model = kit.Model()
    trainer, data = train_pair(kit, model, max_steps=4, accumulate_grad_batches=accumulation[kit.RANK], **options)
    assert trainer.global_step == len(data) == 4
    kit.assert_close(kit.weights(model), alone(kit, kit.Model(), data, **options), tolerance)


@on_both
def test_manual_optimization_leaves_clipping_and_the_schedule_to_the_swarm(kit):
    model = kit.Manual()
    _, data = train_pair(kit, model, swarm={"max_grad_norm": 0.3}, max_steps=4)
    kit.assert_close(kit.weights(model), alone(kit, kit.Manual(), data))


@pytest.mark.parametrize("is_manual", [False, True])
@on_both
def test_the_ranks_of_a_trainer_are_one_peer(kit, tmp_path, is_manual):
    """Their batches differ in size, and a checkpoint of theirs is then extended."""
    make, data = kit.Manual if is_manual else kit.Model, [kit.batches(n, [(2, 5, 3), (7, 1)][n]) for n in (0, 1)]
    options, count = ({}, 1) if is_manual else ({"accumulate_grad_batches": 2, "gradient_clip_val": 0.3}, 2)
    path, limit = None, {"max_grad_norm": 0.3} if is_manual else {}
    own, whole = data[kit.RANK][:count], [kit.joined(data[0][:count] + data[1][:count])] * 3
    for steps, batches in (2, own), (3, [kit.joined(own)]):
        trainer = kit.ranks_trainer(kit.peer(target_batch_size=1, **limit), max_steps=steps, **options)
        trainer.fit(model := make(), kit.loader(batches), ckpt_path=path)
        trainer.save_checkpoint(path := f"{Path(tmp_path).parent}/site.ckpt")
        assert list(trainer.strategy.optimizer.last_round.values()) == [kit.tokens(whole[0])]
    kit.assert_identical(*kit.everyones(kit.weights(model)))
    kit.assert_close(kit.weights(model), alone(kit, make(), whole, **{} if is_manual else {"gradient_clip_val": 0.3}))


@on_both
def test_sigterm_to_one_rank_makes_the_site_save_and_leave(kit, tmp_path):
    heard, folder = threading.Event(), Path(tmp_path).parent
    signal.signal(signal.SIGTERM, lambda *_: heard.set())
    hooks = kit.hooks(
        on_train_batch_start=lambda t: t.global_step * kit.RANK == 2 and signal.raise_signal(signal.SIGTERM)
    )
    saver = kit.pl.callbacks.OnExceptionCheckpoint(folder, "left")
    trainer = kit.ranks_trainer(kit.peer(target_batch_size=1), hooks, saver, max_steps=9)
    with pytest.raises(Left):
        trainer.fit(kit.Model(), kit.loader(kit.batches(0)))
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    assert torch.load(folder / "left.ckpt")["optimizer_states"][0]["state"]["local_epoch"] == 2
    assert kit.everyones(heard.is_set()) == [False, True]


@on_both
def test_sites_with_one_seed_shuffle_differently(kit):
    def order():
        seen, model = [], kit.Model()
        model.on_train_batch_start = lambda batch, _: seen.append(float(batch[0].sum()))
        trainer = kit.ranks_trainer(kit.peer(target_batch_size=10**6), max_epochs=1, use_distributed_sampler=True)
        trainer.fit(model, DataLoader(kit.batches(0, count=16), batch_size=1, shuffle=True, collate_fn=kit.joined))
        assert len({row for rows in kit.everyones(seen) for row in rows}) == 16
        return kit.everyones(seen)

    assert order() != order()


@on_both
def test_two_optimizers_step_together_or_not_at_all(kit, tmp_path):
    def configure_optimizers(self):
        weights = [self.net[0].weight, self.net[2].weight], [self.net[0].bias, self.net[2].bias]
        optimizers = [torch.optim.SGD(weights[0], 0.1, momentum=0.9), torch.optim.Adam(weights[1], 0.01)]
        return optimizers, [
            {"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizers[1], 0.5), "interval": "step"}
        ]

    def make(takes_turns=False):
        def training_step(self, batch, batch_idx):
            for number, optimizer in enumerate(self.optimizers()):
                if takes_turns or not number:
                    self.manual_backward(self.loss(batch))
                optimizer.step()
                optimizer.zero_grad()
            self.lr_schedulers().step()

        return kit.variant(kit.Manual, configure_optimizers=configure_optimizers, training_step=training_step)

    saver = kit.pl.callbacks.ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=2, save_top_k=-1)
    _, before = train_pair(kit, make(), saver, max_steps=3)
    _, after = train_pair(kit, model := make(), max_steps=4, ckpt_path=f"{tmp_path}/step=2.ckpt")
    kit.assert_close(kit.weights(model), alone(kit, make(), before[:2] + after))
    with pytest.raises(RuntimeError, match="cannot take turns"):
        kit.trainer(kit.peer(target_batch_size=1), max_steps=1).fit(model := make(True), kit.loader(after))
    kit.assert_identical(kit.weights(model), kit.weights(make()))


@on_both
def test_a_run_changes_its_end_its_rate_and_what_trains(kit):
    def configure_optimizers(self):
        self.net[0].requires_grad_(False)
        self.inner = schedulefree.SGDScheduleFree(self.net[2].parameters(), 0.1)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(self.inner, "max", factor=0.5, patience=0)
        return {"optimizer": self.inner, "lr_scheduler": {"scheduler": plateau, "monitor": "val_loss"}}

    def on_train_batch_start(self, *_):
        if self.global_step == 0:
            self.trainer.strategy.optimizer.change(max_epochs=4)
            self.optimizers().add_param_group({"params": self.net[0].parameters()})

    batch, losses = kit.batches(0, count=1), []
    model = kit.variant(configure_optimizers=configure_optimizers, on_train_batch_start=on_train_batch_start)
    note = kit.hooks(on_validation_end=lambda trainer: losses.append(trainer.callback_metrics["val_loss"]))
    trainer = kit.trainer(kit.peer(target_batch_size=1), note, max_steps=2, num_sanity_val_steps=0)
    trainer.fit(model, kit.loader(batch), kit.loader(batch))

    plain, expected = kit.Model(), []
    plateau = configure_optimizers(plain)["lr_scheduler"]["scheduler"]
    for step in range(4):
        plain.inner.train()
        plain.zero_grad()
        plain.loss(*batch).backward()
        plain.inner.step()
        if not step:
            plain.inner.add_param_group({"params": plain.net[0].requires_grad_().parameters()})
        plain.inner.eval()
        expected.append(plain.loss(*batch).detach())
        plateau.step(expected[-1])
    assert plain.inner.param_groups[0]["lr"] < 0.1
    kit.assert_close(losses, expected)
    kit.assert_close(kit.weights(model), kit.weights(plain))


@on_both
def test_two_peers_resume_from_their_checkpoints(kit, tmp_path):
    saver = kit.pl.callbacks.ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=2, save_top_k=-1)
    _, before = train_pair(kit, kit.Model(), saver, max_steps=5)
    assert sorted(os.listdir(tmp_path)) == ["step=2.ckpt", "step=4.ckpt"]

    model, path = kit.Model(seed=1), f"{tmp_path}/step=2.ckpt"
    trainer, after = train_pair(kit, model, max_steps=5, ckpt_path=path)
    assert (trainer.global_step, len(after)) == (5, 3)
    kit.assert_close(kit.weights(model), alone(kit, kit.Model(), before[:2] + after))


@on_both
def test_checkpoints_pass_between_a_swarm_and_a_plain_trainer(kit, tmp_path):
    batch, path = kit.batches(0, count=1), None
    for steps, is_peer in [(2, False), (4, True), (6, False)]:
        model = kit.Model(seed=steps if path else 0)
        trainer = kit.trainer(
            kit.peer(target_batch_size=int(2 * kit.tokens(*batch))) if is_peer else "auto", max_steps=steps
        )
        trainer.fit(model, kit.loader(batch), ckpt_path=path)
        trainer.save_checkpoint(path := f"{tmp_path}/{steps}.ckpt")
    kit.assert_close(kit.weights(model), alone(kit, kit.Model(), batch * 6))


@on_both
def test_a_peer_that_restarts_after_the_end_trains_nothing(kit, tmp_path):
    model, again, data = kit.Model(), kit.Model(seed=1), kit.loader(kit.batches(0))
    with kit.bootstrap() as addresses:
        options = {"initial_peers": addresses, "run_id": f"run{kit.RANK}", "target_batch_size": 1}
        trainer = kit.trainer(kit.peer(**options), max_epochs=1)
        trainer.fit(model, data)
        trainer.save_checkpoint(path := f"{tmp_path}/last.ckpt")
        trainer = kit.trainer(kit.peer(**options), min_epochs=3, max_epochs=-1)
        trainer.fit(again, data, ckpt_path=path)
    assert trainer.global_step == 12
    kit.assert_identical(kit.weights(again), kit.weights(model))


@on_both
def test_a_joiner_saves_and_validates_for_the_steps_that_it_jumped(kit, tmp_path):
    """The first peer waits at step 5, for the second to download that and to train a batch."""
    model, validated, rates = kit.Model(seed=kit.RANK), [], {}

    def meet(trainer):
        if trainer.global_step == 5 and not rates:
            rates[5] = trainer.optimizers[0].param_groups[0]["lr"]
            for _ in range(2 - kit.RANK):
                dist.barrier()

    def meet_if_first(trainer):
        return kit.RANK == 0 and meet(trainer)

    def note(trainer):
        validated.append(trainer.global_step)
        return kit.RANK == 1 and meet(trainer)

    saver = kit.pl.callbacks.ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=4, save_top_k=-1)
    hooks = kit.hooks(on_train_batch_start=meet_if_first, on_validation_end=note)
    size = int(kit.tokens(*(batch := kit.batches(0, count=1))))
    with kit.bootstrap() as addresses:
        if kit.RANK == 1:
            dist.barrier()
        strategy = kit.peer(initial_peers=addresses, target_batch_size=3 * size)  # One batch is under way.
        trainer = kit.trainer(strategy, hooks, saver, max_steps=7, val_check_interval=3, num_sanity_val_steps=0)
        trainer.fit(model, kit.loader(batch * 50), kit.loader(batch))

    assert rates == {5: pytest.approx(0.1 * 0.8**5)}
    assert (validated[0], validated[-1]) == ([3, 5][kit.RANK], 7)
    (saved,) = os.listdir(tmp_path)
    assert saved in [["step=4.ckpt"], ["step=5.ckpt", "step=6.ckpt", "step=7.ckpt"]][kit.RANK]
    kit.assert_identical(*kit.everyones(kit.weights(model)))


@on_both
def test_the_swarm_goes_on_while_a_peer_validates(kit):
    """The second peer stays in its first validation until the first has come to step 5."""
    model, validated = kit.Model(), []

    def note(trainer):
        validated.append((trainer.global_step, kit.weights(model)))
        if len(validated) == 1:
            dist.barrier()

    def wait(trainer):
        if kit.RANK == 0 and trainer.global_step == 5 and not validated:
            note(trainer)

    hooks = kit.hooks(on_train_start=lambda _: dist.barrier(), on_validation_end=note, on_train_batch_start=wait)
    with kit.bootstrap() as addresses:
        strategy = kit.peer(initial_peers=addresses, target_batch_size=30, matchmaking_time=600)
        trainer = kit.trainer(strategy, hooks, max_steps=6, val_check_interval=2, num_sanity_val_steps=0)
        data = kit.loader(kit.batches(kit.RANK))
        trainer.fit(model, data, data if kit.RANK else None)
    first, last = validated[0], validated[-1]
    if kit.RANK == 1:
        assert (first[0], last[0]) == (2, 6)
        kit.assert_identical(last[1], kit.weights(model))
    kit.assert_identical(*kit.everyones(kit.weights(model)))


@on_both
def test_with_local_steps_a_step_is_an_inner_one_and_validation_sees_the_shared_weights(kit):
    model, shared, seen = kit.Model(), {}, []
    hooks = kit.hooks(
        on_train_batch_end=lambda trainer: shared.setdefault(trainer.global_step, kit.weights(model)),
        on_validation_start=lambda trainer: seen.append((trainer.global_step, kit.weights(model))),
    )
    trainer = kit.trainer(
        kit.peer(strategy=DiLoCo(inner_steps=3)), hooks, max_steps=6, val_check_interval=1.0, num_sanity_val_steps=0
    )
    data = kit.loader(kit.batches(0, count=4))
    trainer.fit(model, data, data)
    kit.assert_identical(seen, [(3, shared[3]), (6, shared[6])])
    assert trainer.lr_scheduler_configs[0].scheduler.get_last_lr() == [pytest.approx(0.1 * 0.8**6)]


@on_both
def test_without_max_steps_the_first_peer_to_stop_ends_the_run(kit):
    model = kit.Model()
    with kit.bootstrap() as addresses:
        strategy = kit.peer(initial_peers=addresses, target_batch_size=30)
        trainer = kit.trainer(strategy, kit.Witness(), max_epochs=[1, -1][kit.RANK])
        trainer.fit(model, kit.loader(kit.batches(kit.RANK)))
    assert strategy.optimizer.finished
    kit.assert_identical(*kit.everyones((trainer.global_step, kit.weights(model))))


@on_both
def test_with_max_steps_a_peer_that_stops_sooner_only_leaves(kit):
    with kit.bootstrap() as addresses:
        strategy = kit.peer(initial_peers=addresses, target_batch_size=60)
        limit = {"max_epochs": 1, "limit_train_batches": 1} if kit.RANK else {}
        hooks = kit.hooks(**{"on_fit_end" if kit.RANK else "on_train_start": lambda _: dist.barrier()})
        trainer = kit.trainer(strategy, hooks, max_steps=3, **limit)
        trainer.fit(kit.Model(), kit.loader(kit.batches(0)))
    assert trainer.global_step == [3, 0][kit.RANK]


@on_both
def test_a_scaler_skips_the_batch_that_overflows(kit):
    scaler, model, data = torch.amp.GradScaler("cpu", init_scale=256.0), kit.Model(), kit.batches(0, count=5)
    data[1] = (data[1][0] * torch.inf, data[1][1])
    good = [data[0], *data[2:]]
    strategy = kit.peer(target_batch_size=int(sum(map(kit.tokens, good))))
    plugin = kit.pl.plugins.MixedPrecision("16-mixed", "cpu", scaler)
    kit.trainer(strategy, max_steps=1, plugins=[plugin], gradient_clip_val=0.3).fit(model, kit.loader(data))
    assert scaler.get_scale() == 128
    kit.assert_close(kit.weights(model), alone(kit, kit.Model(), [kit.joined(good)], gradient_clip_val=0.3), 1e-3)


@pytest.mark.parametrize("options", [{}, {"offload_optimizer": True}], ids=["plain", "offloaded"])
@on_both
def test_skipped_and_empty_batches_do_not_count_and_losses_are_published(kit, options):
    data = kit.batches(0, count=6)
    data[0] = (data[0][0], data[0][1] & False)
    model = kit.variant(training_step=lambda self, batch, batch_idx: None if batch_idx in (3, 4) else self.loss(batch))
    good = [data[1], data[2], data[5]]
    expected = [mock.call(loss=pytest.approx(model.loss(b).item()), weight=int(kit.tokens(b))) for b in good]
    strategy = kit.peer(target_batch_size=int(sum(map(kit.tokens, good))), **options)
    with mock.patch.object(covey.Optimizer, "publish_metrics") as publish:
        kit.trainer(strategy, max_steps=1, accumulate_grad_batches=2).fit(model, kit.loader(data))
    assert publish.mock_calls == expected
    kit.assert_close(kit.weights(model), alone(kit, kit.Model(), [kit.joined(good)]))


@pytest.mark.parametrize("hook", ["on_train_batch_start", "on_train_batch_end", "on_validation_batch_start"])
@on_both
def test_sigterm_saves_and_leaves(kit, tmp_path, hook):
    heard = threading.Event()
    signal.signal(signal.SIGTERM, users := lambda *_: heard.set())
    hooks = kit.hooks(**{hook: lambda trainer: trainer.global_step == 2 and signal.raise_signal(signal.SIGTERM)})
    saver = kit.pl.callbacks.OnExceptionCheckpoint(tmp_path, "left")
    strategy, data = kit.peer(target_batch_size=1), kit.loader(kit.batches(0))
    with pytest.raises(Left):
        kit.trainer(strategy, hooks, saver, max_steps=9, val_check_interval=2).fit(kit.Model(), data, data)
    assert torch.load(Path(tmp_path, "left.ckpt"))["optimizer_states"][0]["state"]["local_epoch"] == 2
    assert not strategy.optimizer.is_alive()
    assert heard.is_set()
    assert signal.signal(signal.SIGTERM, signal.SIG_DFL) is users


@pytest.mark.parametrize("kind", ["shuffled", "not reseeded", "in order", "swarm loader"])
@on_both
def test_peers_with_one_seed_and_the_same_data(kit, kind):
    seen, samples = [], torch.arange(4096.0)

    def training_step(self, batch, batch_idx):
        seen.extend(batch.tolist())
        return self.net(batch[:, None].expand(-1, 3)).tanh().mean()

    model, options = kit.variant(training_step=training_step), {"reseed": kind != "not reseeded"}
    data = DataLoader(samples, 8, shuffle=kind != "in order")
    if kind == "swarm loader":
        data = options["data"] = covey.data.SwarmLoader(samples, 8)
    with mock.patch("covey.integrations.lightning.swarm.logger") as logger:
        strategy = kit.peer(target_batch_size=16, batch_size=None, **options)
        kit.trainer(strategy, max_steps=2).fit(model, data)
    assert len(set(seen)) == 32
    assert logger.warning.called == (kind == "in order")
    if kind != "swarm loader":
        assert (len(set(map(tuple, kit.everyones(seen)))) == 2) == (kind == "shuffled")


@on_both
def test_what_cannot_work_is_refused(kit):
    schedulers = torch.optim.lr_scheduler

    def scheduled(make, count=1, **config):
        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters())
            return [optimizer], [{"scheduler": make(self, optimizer), **config} for _ in range(count)]

        return kit.variant(configure_optimizers=configure_optimizers)

    def decay(module, optimizer):
        return schedulers.ExponentialLR(optimizer, 0.9)

    def estimated(module, optimizer):
        return schedulers.LinearLR(optimizer, total_iters=module.trainer.estimated_stepping_batches)

    two = kit.variant(kit.Manual, configure_optimizers=lambda m: [torch.optim.SGD(m.parameters()) for _ in range(2)])
    for message, model, options, swarm in [
        ("share a parameter", two, {}, {}),
        ("two schedulers", scheduled(decay, 2, interval="step"), {}, {}),
        ("interval='epoch'", scheduled(decay), {}, {}),
        ("estimated_stepping_batches", scheduled(estimated, interval="step"), {"max_steps": -1, "max_epochs": 2}, {}),
        ("own configure_gradient_clipping", kit.variant(configure_gradient_clipping=lambda *_, **__: None), {}, {}),
        ("dataloader_iter", kit.variant(training_step=lambda self, dataloader_iter: None), {}, {}),
        ("pass max_grad_norm=0.3", kit.Manual(), {}, {}),
        ("conflicts with max_grad_norm", kit.Model(), {"gradient_clip_val": 1}, {"max_grad_norm": 2}),
        ("multiple of inner_steps=3", kit.Model(), {}, {"strategy": DiLoCo(inner_steps=3), "target_batch_size": None}),
        ("fast_dev_run", kit.Model(), {"fast_dev_run": True}, {}),
        ("a batch's size", kit.Model(), {}, {"batch_size": lambda batch: -1}),
    ]:
        trainer = kit.trainer(kit.peer(**{"target_batch_size": 8} | swarm), **{"max_steps": 2} | options)
        with pytest.raises(ValueError, match=message):
            trainer.fit(model, kit.loader(kit.batches(0)))
    with pytest.raises(ValueError, match="StochasticWeightAveraging"):
        kit.trainer(kit.peer(), kit.pl.callbacks.StochasticWeightAveraging(0.1), max_epochs=1).fit(kit.Model(), [0])
    for name in "max_epochs", "target_batchsize":
        with pytest.raises(TypeError, match=name):
            kit.peer(**{name: 1})


@pytest.mark.parametrize("hook", ["on_after_batch_transfer", "on_train_batch_start"])
@on_both
def test_a_batch_is_measured_as_a_hook_has_left_it(kit, hook):
    def shorten(self, batch, _):
        batch[1] = batch[1] & (torch.arange(4) < 1)
        return batch

    data = DataLoader(kit.batches(0, sizes=(5,), count=1), batch_size=None)
    with mock.patch.object(covey.Optimizer, "publish_metrics") as publish:
        kit.trainer(kit.peer(target_batch_size=1), max_steps=1).fit(kit.variant(**{hook: shorten}), data)
    assert publish.call_args.kwargs["weight"] == 5 < kit.tokens(*data)


@on_both
def test_a_release_is_judged_by_its_members(kit):
    saver, loop = kit.pl.callbacks.ModelCheckpoint, type(kit.trainer().fit_loop.epoch_loop)

    def fit(version, patch=None, *callbacks):
        with mock.patch("lightning.__version__", version), patch or contextlib.nullcontext():
            trainer = kit.trainer(kit.peer(target_batch_size=1), *callbacks, max_steps=1)
            trainer.fit(kit.Model(), kit.loader(kit.batches(0)))
        return trainer.global_step

    def idle(self, data_fetcher): ...

    assert fit("2.999.0") == 1
    del (changed := saver())._last_global_step_saved
    for fault, version, *changes in [
        ("it is too old", "2.4.0"),
        ("it is a new major release", "3.0.0"),
        ("no method _TrainingEpochLoop.run", "2.999.0", mock.patch.dict(sys.modules, {loop.__module__: None})),
        ("_monitor_candidates takes (data_fetcher)", "2.999.0", mock.patch.object(saver, "_monitor_candidates", idle)),
        ("no longer calls _TrainingEpochLoop.on_advance_end", "2.999.0", mock.patch.object(loop, "run", idle)),
        ("no ModelCheckpoint._last_global_step_saved", "2.999.0", None, changed),
        ("global_step no longer comes from", "2.999.0", mock.patch.object(kit.pl.Trainer, "global_step", 0)),
    ]:
        with pytest.raises(MissingExtraError) as caught:
            fit(version, *changes)
        for part in f"lightning {version}: ", fault, 'Run: pip install "lightning==2.6.*"':
            assert part in str(caught.value)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "lightning", None)
    monkeypatch.delitem(sys.modules, "covey.integrations.lightning", raising=False)
    with pytest.raises(MissingExtraError, match=r"pip install '.\[lightning\]'"):
        import covey.integrations.lightning  # noqa: F401


@on_both
def test_data_is_split_as_without_a_swarm_and_only_shuffled_apart(kit):
    def fit(strategy):
        splits, seen = [], []

        def split(self):
            splits.append((torch.randperm(64)[:32].tolist(), random.random(), np.random.rand()))
            return DataLoader(torch.tensor(splits[-1][0]).float(), 8, shuffle=True)

        def training_step(self, batch, batch_idx):
            seen.extend(batch.tolist())
            return self.net(batch[:, None].expand(-1, 3)).tanh().mean()

        hooks = {"train_dataloader": split, "val_dataloader": split, "validation_step": lambda *_: None}
        model = kit.variant(training_step=training_step, on_fit_start=split, **hooks)
        random.seed(0)
        np.random.seed(0)
        kit.trainer(strategy, max_epochs=2, reload_dataloaders_every_n_epochs=1).fit(model)
        split(model)  # As for a test after `fit`.
        return splits, seen

    (plain, _), (splits, seen) = fit("auto"), fit(kit.peer(target_batch_size=16, batch_size=None))
    assert splits[:3] == plain[:3]  # A plain Trainer's later ones depend on how much it has drawn in training.
    (first_splits, first_seen), (second_splits, second_seen) = kit.everyones((splits, seen))
    assert first_splits == second_splits
    assert first_seen[:32] != second_seen[:32]
    assert first_seen[32:] != second_seen[32:]


@on_both
def test_peers_compare_a_limit_by_value(kit):
    def fit(limit, addresses, *callbacks):
        strategy = kit.peer(initial_peers=addresses, target_batch_size=10**6)
        options = {"gradient_clip_val": limit, "gradient_clip_algorithm": "value", "max_steps": 9}
        kit.trainer(strategy, *callbacks, **options).fit(kit.Model(), kit.loader(kit.batches(0)))

    def wait_for_the_other(trainer):
        dist.barrier()
        dist.barrier()
        trainer.should_stop = True

    with kit.bootstrap() as addresses:
        if kit.RANK == 0:
            fit(0.1, addresses, kit.hooks(on_train_batch_end=wait_for_the_other))
        else:
            dist.barrier()
            try:
                with pytest.raises(MismatchError, match="gradient_clip_val"):
                    fit(0.2, addresses, kit.hooks(on_train_epoch_end=lambda _: pytest.fail("it was let in")))
            finally:
                dist.barrier()
