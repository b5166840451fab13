"""Modules, data and Trainers for the tests' bodies. Only the workers import it."""

import contextlib
import copy
import gc
import logging
import os
import warnings

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch import nn
from torch.utils.data import DataLoader

import covey
from covey.integrations.lightning import ClusterStrategy, SwarmStrategy
from tests.cluster.ranks import PATIENCE

__all__ = ["ClusterStrategy", "SwarmStrategy", "pl"]

RANK = int(os.environ["RANK"])

logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
warnings.filterwarnings("ignore", module="lightning")
dist.init_process_group("gloo")
gc.freeze()


def everyones(value):
    values = [None, None]
    dist.all_gather_object(values, value)
    return values


def batches(seed, sizes=(2, 5, 3), count=12):
    """Rows of four tokens, of which a mask keeps some."""
    generator = torch.Generator().manual_seed(seed)
    sizes = [sizes[number % len(sizes)] for number in range(count)]
    return [
        (
            torch.randn(size, 4, 3, generator=generator),
            torch.arange(4) < torch.randint(1, 5, (size, 1), generator=generator),
        )
        for size in sizes
    ]


def tokens(batch):
    return batch[1].sum()


def joined(parts):
    return tuple(map(torch.cat, zip(*parts, strict=True)))


def loader(items):
    return DataLoader(items, batch_size=None, collate_fn=tuple)


class Model(pl.LightningModule):
    """It knows nothing of covey. SGD, unlike Adam, shows a gradient that is wrong by a factor."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.net = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1))

    def loss(self, batch):
        x, mask = batch
        return (self.net(x)[..., 0] - x.sum(-1).sin())[mask].square().mean()

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch), batch_size=1)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


class Manual(Model):
    def __init__(self, seed=0):
        super().__init__(seed)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers()
        optimizer.zero_grad()
        self.manual_backward(self.loss(batch))
        self.clip_gradients(optimizer, 0.3, "norm")
        optimizer.step()
        self.lr_schedulers().step()


def variant(base=Model, **methods):
    return type("Variant", (base,), methods)()


def hooks(**methods):
    """A callback whose hooks get only the Trainer."""
    named = {name: lambda _, trainer, *rest, method=method: method(trainer) for name, method in methods.items()}
    return type("Hooks", (pl.Callback,), named)()


def weights(model):
    return copy.deepcopy(model.state_dict())


def trainer(strategy="auto", *callbacks, **options):
    saves = any(isinstance(callback, pl.callbacks.Checkpoint) for callback in callbacks)
    quiet = {
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "enable_checkpointing": saves,
    }
    return pl.Trainer(strategy=strategy, callbacks=list(callbacks), accelerator="cpu", **quiet | options)


def ranks_trainer(strategy, *callbacks, **options):
    nodes = {"num_nodes": 2, "devices": 1, "use_distributed_sampler": False, "plugins": [LightningEnvironment()]}
    return trainer(strategy, *callbacks, **nodes | options)


def peer(**options):
    return SwarmStrategy(**{"run_id": "run", "batch_size": tokens, "matchmaking_time": PATIENCE} | options)


@contextlib.contextmanager
def bootstrap():
    """Yield the addresses of a node that outlives both workers' runs."""
    with contextlib.ExitStack() as stack:
        addresses = None
        if RANK == 0:
            dht = covey.DHT(start=True)
            stack.callback(dht.shutdown)
            addresses = list(map(str, dht.get_visible_maddrs()))
        yield everyones(addresses)[0]
        dist.barrier()


class Witness(pl.Callback):
    """Waits for the other worker to join, and records the batches that each of the swarm's steps counted."""

    def __init__(self):
        self.counted, self._open = {}, []

    def on_train_start(self, trainer, module):
        dist.barrier()

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self._open.append(batch)
        self._step = trainer.global_step

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if trainer.global_step != self._step:
            optimizer = trainer.strategy.optimizer
            # Batches from before a common start are dropped, so it is the last ones that count.
            while sum(map(tokens, self._open)) > optimizer.last_round.get(optimizer.peer_id, 0):
                del self._open[0]
            self.counted[self._step], self._open = self._open, []

    def whole_batches(self):
        first, second = everyones(self.counted)
        assert first.keys() == second.keys()
        assert any(first.values())
        assert any(second.values())
        return [joined(first[step] + second[step]) for step in first]


def assert_close(found, expected, tolerance=1e-5):
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


def assert_identical(first, second):
    assert_close(first, second, 0)
