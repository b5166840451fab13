"""`ClusterStrategy`, against Lightning's own `DDPStrategy` and a plain loop."""

import functools

import pytest
import torch

from covey import cluster
from tests.integrations.lightning_workers import on_both


def fit(kit, strategy, model, *callbacks, ckpt_path=None, **options):
    trainer = kit.ranks_trainer(strategy, *callbacks, **{"max_epochs": 1} | options)
    trainer.fit(model, kit.loader(kit.batches(kit.RANK, count=6)), ckpt_path=ckpt_path)
    return kit.weights(model)


@pytest.mark.parametrize(
    "options", [{}, {"accumulate_grad_batches": 4, "gradient_clip_val": 0.3}, {"precision": "bf16-mixed"}], ids=str
)
@on_both
def test_it_equals_lightnings_ddp(kit, options):
    found = fit(kit, kit.ClusterStrategy(), kit.Model(seed=kit.RANK), **options)
    kit.assert_close(found, fit(kit, "ddp", kit.Model(seed=kit.RANK), **options))
    kit.assert_identical(*kit.everyones(found))


@on_both
def test_accumulated_batches_are_not_exchanged(kit):
    exchanges = []
    hooks = kit.hooks(on_train_batch_end=lambda trainer: exchanges.append(trainer.model.inner.steps))
    fit(kit, kit.ClusterStrategy(), kit.Model(), hooks, accumulate_grad_batches=4)
    assert exchanges == [0, 0, 0, 1, 1, 2]


@on_both
def test_an_overflow_on_one_rank_skips_the_step_on_all(kit):
    def training_step(self, batch, batch_idx):
        return self.loss(batch) * (torch.inf if (batch_idx, kit.RANK) == (2, 1) else 1)

    results = []
    for strategy in kit.ClusterStrategy(), "ddp":
        scaler = torch.amp.GradScaler("cpu", init_scale=256.0)
        plugins = [kit.LightningEnvironment(), kit.pl.plugins.MixedPrecision("16-mixed", "cpu", scaler)]
        results.append(fit(kit, strategy, kit.variant(training_step=training_step), plugins=plugins))
        assert scaler.get_scale() == 128
    kit.assert_close(*results)


@on_both
def test_manual_optimization_with_two_optimizers_clips_the_exchanged_gradient(kit):
    def configure_optimizers(self):
        return [torch.optim.SGD(layer.parameters(), lr=0.1) for layer in self.net[::2]]

    def training_step(self, batch, batch_idx):
        for optimizer in self.optimizers():
            with optimizer.toggle_model():
                optimizer.zero_grad()
                self.manual_backward(self.loss(batch))
                self.clip_gradients(optimizer, 0.1, "norm")
                optimizer.step()

    make = functools.partial(
        kit.variant, kit.Manual, configure_optimizers=configure_optimizers, training_step=training_step
    )
    kit.assert_close(fit(kit, kit.ClusterStrategy(), make()), fit(kit, "ddp_find_unused_parameters_true", make()))


def with_q_adam(kit):
    return kit.variant(
        configure_optimizers=lambda self: cluster.QAdamOptimizer(self.parameters(), 0.01, warmup_steps=2)
    )


@pytest.mark.parametrize("name", ["bytegrad", "qadam", "decentralized", "low_precision_decentralized"])
@on_both
def test_an_algorithm_equals_its_plain_loop(kit, name):
    found = fit(kit, kit.ClusterStrategy(name), with_q_adam(kit))

    model = with_q_adam(kit)
    model.forward, optimizer = model.loss, model.configure_optimizers()
    algorithm = cluster.QAdamAlgorithm(optimizer) if name == "qadam" else name
    wrapper = cluster.DistributedDataParallel(model, optimizers=[optimizer], algorithm=algorithm)
    for batch in kit.batches(kit.RANK, count=6):
        optimizer.zero_grad()
        wrapper(batch).backward()
        optimizer.step()
    wrapper.inner.close()
    kit.assert_identical(found, kit.weights(model))


@pytest.mark.parametrize("name", ["gradient_allreduce", "qadam"])
@on_both
def test_resuming_equals_going_on(kit, tmp_path, name):
    folder = kit.everyones(tmp_path)[0]
    saver = kit.pl.callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
    whole = fit(kit, kit.ClusterStrategy(name), with_q_adam(kit), saver, max_epochs=2)
    resumed = fit(kit, kit.ClusterStrategy(name), with_q_adam(kit), max_epochs=2, ckpt_path=f"{folder}/epoch=0.ckpt")
    kit.assert_identical(resumed, whole)


@on_both
def test_async_ranks_validate_save_and_end_with_one_model(kit, tmp_path):
    model, validated, is_averaging = kit.Model(), [], []
    hooks = kit.hooks(
        on_validation_batch_start=lambda _: validated.append(kit.weights(model)),
        on_train_batch_end=lambda trainer: is_averaging.append(bool(trainer.model.bagua_algorithm.averaging)),
    )
    saver = kit.pl.callbacks.ModelCheckpoint(kit.everyones(tmp_path)[0], every_n_train_steps=5)
    strategy = kit.ClusterStrategy(lambda optimizer: cluster.AsyncModelAverageAlgorithm(sync_interval_ms=0))
    trainer = kit.ranks_trainer(strategy, hooks, saver, max_steps=7, val_check_interval=3, num_sanity_val_steps=0)
    trainer.fit(model, kit.loader(kit.batches(kit.RANK)), kit.loader(kit.batches(0, count=1)))
    assert (len(validated), is_averaging) == (2, [True] * 7)
    kit.assert_identical(*kit.everyones([*validated, kit.weights(model)]))
    assert torch.load(saver.best_model_path)["global_step"] == 5
    assert trainer.model is model
