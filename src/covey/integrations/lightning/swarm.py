"""The strategy that makes a Lightning Trainer a peer."""

import contextlib
import dataclasses
import logging
import operator
import secrets
import signal
import threading
from collections.abc import Callable, Mapping
from typing import Any, SupportsIndex, cast

import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.data import extract_batch_size
from torch.utils.data import DataLoader, SequentialSampler

from covey.dht import DHT
from covey.errors import NotRunningError
from covey.integrations.joining import Entry
from covey.integrations.lightning import private, refusals
from covey.integrations.lightning.clipping import swarm_clipping
from covey.integrations.lightning.reseeding import Reseeding
from covey.integrations.lightning.site import make_parallel
from covey.integrations.proxies import JointStep, SwarmOptimizer, proxy_of
from covey.integrations.ranks import Ranks
from covey.integrations.readings import Readings
from covey.integrations.steps import Window
from covey.net.auth.invitation import InitialPeers
from covey.optim import Optimizer
from covey.optim.training.chain import members_of
from covey.utils.checks import check_count

logger = logging.getLogger(__name__)

_NOT_OPTIONS = {
    "model": "it is the LightningModule",
    "params": "configure_optimizers chooses them",
    "optimizer": "configure_optimizers makes it",
    "scheduler": "configure_optimizers makes it",
    "max_epochs": "set the Trainer's max_steps",
    "batch_size_per_step": "each batch is measured; pass batch_size, a function of the batch, to say how",
    "reuse_grad_buffers": "Lightning zeroes the gradients",
    "auxiliary": "an auxiliary peer trains nothing, so it needs no Trainer",
    "process_group": "a Trainer's devices are one peer already",
}
_BATCH_HOOKS = ("transfer_batch_to_device", "on_after_batch_transfer", "on_train_batch_start")


class SwarmStrategy(SingleDeviceStrategy):
    """Makes `Trainer.fit` train with every peer that has the same `run_id`. `global_step` counts the swarm's steps.

    With several devices or nodes, it runs them as `DDPStrategy` does, and they form one peer.

    `fit` refuses the following, with an error that says what to do instead:

    - Optimizers that take turns, as a GAN's do, and two schedulers for one optimizer.
    - A scheduler that does not step at every step, except `ReduceLROnPlateau`, and `estimated_stepping_batches`
      together with `max_epochs`.
    - A module's own `configure_gradient_clipping` or `lr_scheduler_step`, and `training_step(dataloader_iter)`.
    - `fast_dev_run`, the `Tuner`, `StochasticWeightAveraging`, and the fine-tuning and pruning callbacks.
    - A `max_steps` that is not a multiple of the covey strategy's `inner_steps`.

    Args:
        run_id: The name of the run within the swarm.
        initial_peers: An invitation, or addresses of peers. The strategy starts a DHT with default settings, and stops
            it when `fit` ends. Without any, it starts a new swarm and logs an address for peers on this machine.
        dht: A `covey.DHT` of your own, in place of `initial_peers`. It keeps running after `fit`.
        batch_size: A function that returns how much a batch counts, as a whole number. By default that is the batch's
            first dimension. For a loss that is a mean over tokens, pass `lambda batch: batch["attention_mask"].sum()`.
            `target_batch_size` has the same unit. The function gets the batch as it was on the host, unless one of your
            hooks may have changed it since.
        reseed: Whether this peer trains with its own random numbers in Python, NumPy and torch, so that peers with one
            seed get different batches and dropout. The program's seed still governs how the data is split.
        ddp_options: Arguments of `DDPStrategy` for a peer of several devices, such as `find_unused_parameters`. The
            ranks are always started as new scripts, so there is no `start_method`.
        **options: Arguments of `covey.Optimizer`, such as `target_batch_size`, `strategy` and `offload_optimizer`.
            Those that the Trainer decides are refused, and so are `reuse_grad_buffers` and `auxiliary`.
    """

    strategy_name = "covey_swarm"

    def __init__(
        self,
        *,
        run_id: str,
        initial_peers: InitialPeers | None = None,
        dht: DHT | None = None,
        batch_size: Callable[[Any], SupportsIndex] | None = None,
        reseed: bool = True,
        ddp_options: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        private.RELEASES.check(private.METHODS)
        super().__init__()
        if batch_size is not None and not callable(batch_size):
            raise TypeError(f"batch_size must be a function of the batch, not {batch_size!r}")
        if name := next((name for name in options if name in _NOT_OPTIONS), None):
            raise TypeError(f"SwarmStrategy takes no {name}: {_NOT_OPTIONS[name]}")
        if "start_method" in (ddp_options or {}):
            raise TypeError("ddp_options takes no start_method, since the ranks' results would not come back whole")
        self._entry = Entry(dht, initial_peers, options | {"run_id": run_id})
        self._measure, self._reseeds, self._ddp_options = batch_size or _first_dimension, reseed, ddp_options or {}
        self._ranks = Ranks()
        self._sampler_seed: int | None = None
        self._site_batch = 0, 1.0  # The size of all ranks' batches, and the factor for this one's loss.
        self._window, self._batch_size, self._readings = Window(), 0, Readings()
        self._measures_on_host = False
        self._last_transfer: tuple[Any, Any] = None, None  # A batch on the host, and on the device.
        self._optimizer: Optimizer | None = None
        self._reseeding: Reseeding | None = None
        self._exits = contextlib.ExitStack()
        # The Trainer fills these in.
        self.parallel_devices: list[torch.device] = []
        self.cluster_environment = None

    @property
    def optimizer(self) -> Optimizer:
        """This peer's `covey.Optimizer`, from the start of `fit`."""
        if self._optimizer is None:
            raise NotRunningError("this peer joins its run in Trainer.fit")
        return self._optimizer

    @property
    def num_nodes(self) -> int:
        """The Trainer sets it after the devices. With more than one device in all, this becomes a `DDPStrategy` too."""
        return 1

    @num_nodes.setter
    def num_nodes(self, count: int) -> None:
        if len(self.parallel_devices) * count > 1:
            make_parallel(self, count, self._ddp_options)

    @property
    def root_device(self) -> torch.device:
        return self.parallel_devices[self.local_rank] if self.parallel_devices else super().root_device

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        """Lightning would shuffle alike at all sites."""
        seed = {} if self._sampler_seed is None else {"seed": self._sampler_seed}
        return {"num_replicas": self.world_size, "rank": self.global_rank} | seed

    def setup_environment(self) -> None:
        if len(self.parallel_devices) > 1 and not isinstance(self, DDPStrategy):
            raise private.RELEASES.refusal("it no longer gives a strategy its devices before the number of nodes")
        super().setup_environment()

    def setup(self, trainer: Trainer) -> None:
        if trainer.state.fn != TrainerFn.FITTING:
            super().setup(trainer)
            return
        # Only now, so that a release without the private loop gets a clear error, and still serves ClusterStrategy.
        from covey.integrations.lightning.loop import SwarmLoop, around_dataloader_hooks

        private.check_members(trainer)
        refusals.check_trainer(trainer, self._entry.steps_per_epoch)
        self._users_handler = signal.getsignal(signal.SIGTERM)
        self._ranks = self._exits.enter_context(Ranks.connected(self.world_size))
        if self._reseeds:
            self._sampler_seed = self._ranks.of_first(secrets.randbits(31))
            self._reseeding = Reseeding(self.root_device)
            self._exits.callback(setattr, self, "_reseeding", None)
            self._exits.callback(self._draw, own=False)
            self._exits.enter_context(around_dataloader_hooks(trainer, self._reseeding.suspended))
        super().setup(trainer)
        self._draw(own=False)  # `configure_optimizers` may have loaded the data, to count its batches.
        refusals.check_optimizers(trainer)
        self._optimizer = optimizer = self._join(trainer)
        self._measures_on_host = not _may_change_batches(trainer)
        self._window.close()
        trainer.fit_loop.epoch_loop = self._loop = SwarmLoop(trainer, optimizer, self._window)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        if self.optimizer.finished and self.optimizer.local_epoch:  # A peer has just given it the run's final state.
            return
        states = checkpoint["optimizer_states"]
        if "local_epoch" not in (saved := states[0])["state"]:  # Another strategy has written it.
            inner = self.optimizer.opt
            for member, own in zip(members_of(inner), states, strict=True):
                member.load_state_dict(own)
            saved = inner.state_dict()
            saved["state"]["local_epoch"] = checkpoint["global_step"] // self._entry.steps_per_epoch
        self.optimizer.load_state_dict(saved)
        self._loop.start_periods()

    def process_dataloader(self, dataloader: object) -> object:
        if self._module.trainer.training:  # Lightning starts to read it at once.
            self._draw(own=True)
        if isinstance(dataloader, DataLoader) and self._module.trainer.training and _has_a_fixed_order(dataloader):
            logger.warning(
                "The training data comes in a fixed order, so peers that have the same data compute the same batches. "
                "Give each peer other data, shuffle without a generator, or use a covey.data.SwarmLoader"
            )
        return dataloader

    def on_train_start(self) -> None:
        self._draw(own=True)
        if threading.current_thread() is threading.main_thread():
            self._leave_on_sigterm()
        self.optimizer.load_state_from_peers()  # Or the first batch would be dropped.

    def batch_to_device(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        moved = super().batch_to_device(batch, *args, **kwargs)
        if self._measures_on_host and self._module.trainer.training:
            self._last_transfer = batch, moved
        return moved

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        (original, moved), self._last_transfer = self._last_transfer, (None, None)
        batch = original if batch is moved else batch  # Counting its tokens on the device would wait for the device.
        self._batch_size = check_count("a batch's size", operator.index(self._measure(batch)), minimum=0)
        self._site_batch = self._ranks.weigh(self._batch_size)
        self.optimizer.train()
        if not self._module.automatic_optimization:
            self._window.add(self._site_batch[0])
        elif batch_idx % self._module.trainer.accumulate_grad_batches == 0:  # Lightning is about to zero the gradients.
            self._window.close()

    def backward(
        self, closure_loss: torch.Tensor, optimizer: torch.optim.Optimizer | None, *args: Any, **kwargs: Any
    ) -> torch.Tensor:
        self._joint.check_none_waits()
        (total, factor), divisor = self._site_batch, self._module.trainer.accumulate_grad_batches
        if not total:  # Its loss is a mean over nothing.
            return closure_loss.detach()
        if self._batch_size:
            self._readings.read(
                closure_loss.detach().mean(),
                lambda loss: self.optimizer.publish_metrics(loss=loss * divisor, weight=total),
            )
        if self._module.automatic_optimization:
            factor *= self._window.add(total)
        return super().backward(closure_loss if factor == 1 else closure_loss * factor, optimizer, *args, **kwargs)

    def optimizer_step(
        self, optimizer: torch.optim.Optimizer, closure: Callable[[], Any], model: Any = None, **kwargs: Any
    ) -> Any:
        result = closure()  # It comes first, since a batch that it skips must not count.
        with self._joint.arriving(cast("SwarmOptimizer", optimizer).number) as is_last:
            if not is_last:
                return result
            if self._module.automatic_optimization:
                self._window.make_mean(self.optimizer, self._module.trainer.accumulate_grad_batches)
                total = self._window.close()
            else:  # The module may step more than once on a batch.
                total = self._window.close() or self._site_batch[0]
            if not total:
                return result
            options = {"batch_size": self._ranks.share_of(total)} | kwargs
            output = super().optimizer_step(self.optimizer, lambda: result, model, **options)
        self._readings.deliver()
        return output

    def on_train_end(self) -> None:
        """`max_steps` is the run's end, and a peer that stops sooner only leaves. Without it, any stop is the end."""
        trainer = self._module.trainer
        self._readings.deliver(wait=True)
        if not self.optimizer.finished and trainer.global_step >= trainer.max_steps:
            self.optimizer.finish()
        self.optimizer.eval()

    def teardown(self) -> None:
        try:
            self._exits.close()
        finally:
            super().teardown()

    @property
    def _module(self) -> LightningModule:
        return cast("LightningModule", self.lightning_module)

    def _draw(self, *, own: bool) -> None:
        if self._reseeding:
            self._reseeding.switch(own=own)

    def _join(self, trainer: Trainer) -> Optimizer:
        inner, configs = list(self.optimizers), self.lr_scheduler_configs
        limit = self._exits.enter_context(swarm_clipping(trainer, self._entry.options.get("max_grad_norm")))
        schedulers, max_steps = (
            [config.scheduler for config in configs],
            None if trainer.max_steps < 0 else trainer.max_steps,
        )
        swarm = self._entry.join(
            self._exits, self._ranks, self._module, inner, schedulers, max_steps, max_grad_norm=limit
        )
        self._joint = JointStep(swarm, swarm.step)
        self.optimizers = list(self._joint.optimizers)
        own = dict(zip(map(id, inner), self._joint.optimizers, strict=True))
        self.lr_scheduler_configs = [
            dataclasses.replace(config, scheduler=cast("Any", proxy_of(scheduler, own[id(scheduler.optimizer)])))
            for config, scheduler in zip(configs, schedulers, strict=True)
        ]
        return swarm

    def _leave_on_sigterm(self) -> None:
        """Lightning's handler, which calls the user's, goes first. Lightning removes ours when `fit` ends."""
        # With several ranks Lightning's starts a collective wherever the rank is, which hangs. So it is left out.
        theirs = signal.getsignal(signal.SIGTERM) if self._ranks.count == 1 else self._users_handler
        self.optimizer.leave_on_signal()
        handlers = [handler for handler in (theirs, signal.getsignal(signal.SIGTERM)) if callable(handler)]
        signal.signal(signal.SIGTERM, lambda *event: [handle(*event) for handle in handlers])


def _first_dimension(batch: Any) -> int:
    try:
        return extract_batch_size(batch)
    except MisconfigurationException as error:
        raise ValueError(
            f"cannot tell the size of a batch that is a {type(batch).__name__} without tensors; "
            "pass batch_size, a function of the batch, to SwarmStrategy"
        ) from error


def _may_change_batches(trainer: Trainer) -> bool:
    """Whether the program has a hook that sees a batch between the host and `training_step`."""
    owners = [trainer.lightning_module, trainer.datamodule, *trainer.callbacks]  # type: ignore[attr-defined]
    hooks = [getattr(owner, name) for owner in owners for name in _BATCH_HOOKS if hasattr(owner, name)]
    return any(not getattr(hook, "__module__", "").startswith("lightning.") for hook in hooks)


def _has_a_fixed_order(loader: DataLoader[Any]) -> bool:
    return isinstance(loader.sampler, SequentialSampler) or getattr(loader.sampler, "generator", None) is not None
