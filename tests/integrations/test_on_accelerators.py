"""Both frameworks on the stand-in accelerator: a batch waits for it no more than the framework's own batch does."""

import contextlib
import itertools
from unittest import mock

import pytest
import torch

import covey
from tests.accelerator import standin
from tests.accelerator.devices import accelerator, on_standin

pytestmark = on_standin

BATCHES, TOKENS = 5, 3  # Of a step, and of a batch.
ROW = {"input_ids": torch.tensor([1, 2, 3, 4]), "labels": torch.tensor([2, 3, 4, -100])}


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(4))

    def forward(self, input_ids, labels):
        return {"loss": (self.weight * input_ids * labels.ne(-100)).sum() / TOKENS}


class Watch:
    """Notes the losses that are published, and the waits at each `mark`, less those of covey's Optimizer."""

    def __init__(self):
        self.losses, self._marks, self._excused = [], [], 0

    def mark(self, *_):
        self._marks.append(standin.state(accelerator()).synchronizations - self._excused)

    def waits(self):
        """Between the batches of the first step."""
        return [after - before for before, after in itertools.pairwise(self._marks[:BATCHES])]

    @contextlib.contextmanager
    def over_the_optimizer(self):
        step = covey.Optimizer.step

        def excused_step(*args, **kwargs):
            with standin.counting(accelerator()) as counts:
                result = step(*args, **kwargs)
            self._excused += counts.synchronizations
            return result

        def publish_metrics(_, loss, weight):
            self.losses.append((loss, weight))

        with mock.patch.multiple(covey.Optimizer, step=excused_step, publish_metrics=publish_metrics):
            yield self


@pytest.mark.parametrize("scales", [False, True])
def test_a_swarm_trainer_adds_no_wait(tmp_path, monkeypatch, scales):
    import transformers

    from covey.integrations.transformers import SwarmTrainer

    class Arguments(transformers.TrainingArguments):
        @property
        def device(self):
            return super().device and accelerator()  # The Trainer's own also sets Accelerate up.

    def train(make, watch, max_steps, **options):
        arguments = Arguments(
            tmp_path,
            max_steps=max_steps,
            learning_rate=0.0,
            optim="sgd",
            max_grad_norm=0,
            save_strategy="no",
            logging_nan_inf_filter=False,  # It would wait for each loss.
            dataloader_pin_memory=False,
        )
        trainer = make(Net(), arguments, train_dataset=[ROW], **options)
        if scales:
            trainer.accelerator.scaler = torch.amp.GradScaler(standin.NAME)
        trainer.model.register_forward_pre_hook(watch.mark)
        output = trainer.train()
        assert trainer.model.weight.device == accelerator()
        return output

    monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", str(accelerator()))
    train(transformers.Trainer, plain := Watch(), BATCHES)
    with Watch().over_the_optimizer() as peer:
        output = train(SwarmTrainer, peer, 2, run_id="run", target_batch_size=BATCHES * TOKENS)
    assert peer.waits() == plain.waits()
    assert peer.losses == [(pytest.approx(2), TOKENS)] * 2 * BATCHES
    assert output.training_loss == pytest.approx(2)


def test_a_swarm_strategy_adds_no_wait():
    import lightning.pytorch as pl

    from covey.integrations.lightning import SwarmStrategy

    class Accelerator(pl.accelerators.CPUAccelerator):
        def setup_device(self, device): ...

        @staticmethod
        def get_parallel_devices(devices):
            return [accelerator()]

    class Module(pl.LightningModule):
        def __init__(self, watch):
            super().__init__()
            self.net = Net()
            self.net.register_forward_pre_hook(watch.mark)

        def training_step(self, batch):
            assert batch["labels"].device == accelerator()
            return self.net(**batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.0)

    def fit(strategy, watch, max_steps):
        quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
        trainer = pl.Trainer(strategy=strategy, accelerator=Accelerator(), devices=1, max_steps=max_steps, **quiet)
        trainer.fit(Module(watch), torch.utils.data.DataLoader([ROW] * 2 * BATCHES))

    def tokens(batch):
        return batch["labels"].ne(-100).sum()

    fit(pl.strategies.SingleDeviceStrategy(accelerator()), plain := Watch(), BATCHES)
    with Watch().over_the_optimizer() as peer:
        fit(SwarmStrategy(run_id="run", batch_size=tokens, target_batch_size=BATCHES * TOKENS), peer, 2)
    assert peer.waits() == plain.waits()
    assert peer.losses == [(pytest.approx(2), TOKENS)] * 2 * BATCHES
