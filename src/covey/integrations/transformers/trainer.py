"""The Trainer that is a peer."""

import contextlib
import itertools
import logging
import math
import os
import random
import signal
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, cast

import torch
import transformers
from accelerate.optimizer import AcceleratedOptimizer  # type: ignore[import-untyped]
from torch.optim.lr_scheduler import ReduceLROnPlateau
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, TrainOutput

from covey.dht import DHT
from covey.errors import CheckpointError, NonFiniteError, NotRunningError
from covey.integrations.joining import OPTIMIZER_OPTIONS, SWARM_FILE, Entry
from covey.integrations.proxies import SwarmPlateau
from covey.integrations.ranks import Ranks
from covey.integrations.steps import last_step
from covey.integrations.transformers import limits
from covey.integrations.transformers.batches import Batch, Counter, warn_of_a_fixed_order
from covey.integrations.transformers.feeding import Feeder
from covey.integrations.transformers.loop import Loop
from covey.integrations.transformers.passes import steps_per_pass
from covey.integrations.transformers.private import HookedTrainer
from covey.integrations.transformers.schedules import make_scheduler
from covey.optim import Optimizer
from covey.optim.training.chain import OptimizerChain, members_of
from covey.utils.checks import check_count

logger = logging.getLogger(__name__)


class SwarmTrainer(HookedTrainer):
    """Trains one model together with every peer that has the same `run_id`. Its steps are the swarm's.

    To combine it with another Trainer, list it first: `class Peer(SwarmTrainer, SFTTrainer)`. For several optimizers,
    pass `optimizers=([muon, adamw], None)`, or a list of schedulers in place of `None`.

    It refuses the following, with an error that says what to do instead:

    - DeepSpeed, FSDP1, tensor and context parallelism, XLA and `DataParallel`. Only DDP and FSDP2 are supported.
    - A `max_steps` that is not a multiple of the covey strategy's `inner_steps`.
    - `GreedyLR`, `load_best_model_at_end`, `hyperparameter_search` and TRL's `sync_ref_model`, which would make the
      peers differ.
    - LOMO, GaLore and APOLLO, whose steps or state cannot be shared.
    - `auto_find_batch_size`, `enable_jit_checkpoint` and a second `train()`, because a SwarmTrainer joins its run once
      and leaves it in its own way.
    - Resuming from a plain Trainer's checkpoint, or from one that was saved with `save_only_model`.

    Args:
        *args: The positional arguments of a `Trainer`.
        run_id: The name of the run within the swarm.
        initial_peers: An invitation, or addresses of peers. Without any, this peer starts a new swarm and logs an
            address for peers on this machine.
        dht: A `covey.DHT` of your own, in place of `initial_peers`. It keeps running after `train`.
        weigh_by: Whether batches and `target_batch_size` are counted in `"tokens"` or in `"samples"`. By default, the
            labels of the first batch decide.
        peer_seed: The seed of this peer's data order, masks and dropout. It is random by default. If you set it, give
            each peer a different one.
        leave_on_signal: Whether SIGTERM makes this peer leave the run, save a checkpoint and exit with status 143.
        max_rollbacks: How many times this peer may roll the run back to its last checkpoint, when no peer has finite
            weights. After that, `train` raises `NonFiniteError`.
        **kwargs: The keyword arguments of a `Trainer`, and those of `covey.Optimizer`, such as `target_batch_size`,
            `strategy` and `grad_compression`.
    """

    def __init__(
        self,
        *args: Any,
        run_id: str,
        initial_peers: Sequence[str] | str | None = None,
        dht: DHT | None = None,
        weigh_by: Literal["tokens", "samples"] | None = None,
        peer_seed: int | None = None,
        leave_on_signal: bool = False,
        max_rollbacks: int = 0,
        **kwargs: Any,
    ) -> None:
        if weigh_by not in (None, "tokens", "samples"):
            raise ValueError(f"weigh_by must be 'tokens' or 'samples', not {weigh_by!r}")
        options = {name: kwargs.pop(name) for name in OPTIMIZER_OPTIONS & kwargs.keys() - {"model"}}
        limits.check_options(options)
        self._entry, self._leaves_on_signal = Entry(dht, initial_peers, options | {"run_id": run_id}), leave_on_signal
        self._steps_per_pass: int | None = None
        self._peer_seed = random.Random(peer_seed).getrandbits(31)  # None gives the system's entropy.
        self.max_rollbacks = check_count("max_rollbacks", max_rollbacks, 0)
        self._swarm: Optimizer | None = None
        self._mean_loss: float | None = None
        super().__init__(*args, **kwargs)
        limits.check_arguments(self, self._entry.steps_per_epoch)
        self._counter = Counter(self, weigh_by)

    @property
    def swarm(self) -> Optimizer:
        """This peer's Optimizer, from the first `on_step_begin` on. It is shut down when `train` ends."""
        if self._swarm is None:
            raise NotRunningError("this SwarmTrainer joins its run in train(), just before the first step")
        return self._swarm

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> TrainOutput:
        if self._swarm is not None:
            raise RuntimeError("a SwarmTrainer trains once; make another to resume, or to join another run")
        if resume_from_checkpoint is True:
            resume_from_checkpoint = self.last_checkpoint() or True  # The Trainer says that there is none.
        output: TrainOutput = super().train(resume_from_checkpoint, *args, **kwargs)
        return output._replace(training_loss=self._mean_loss or 0.0)

    def evaluate(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        """While training, it evaluates the weights that the peers share, and nobody waits for this one."""
        if self._swarm is None or not self._swarm.is_alive():
            return super().evaluate(*args, **kwargs)
        with self._swarm.paused(), self._swarm.shared_weights():
            return super().evaluate(*args, **kwargs)

    def count_items(self, batch: Batch) -> int:
        """Return how many tokens or samples the batch's loss is the mean over. Override it for a special loss.

        The batch has not yet been moved to the device, unless Accelerate dispatches the batches, as for a stream.
        """
        return self._counter(batch)

    def last_checkpoint(self) -> str | None:
        """Return the complete checkpoint in `output_dir` that has the most steps, or None if there is none."""
        folders = {
            int(step): str(path.parent)
            for path in Path(self.args.output_dir or ".").glob(f"{PREFIX_CHECKPOINT_DIR}-*/{TRAINER_STATE_NAME}")
            if (step := path.parent.name.removeprefix(f"{PREFIX_CHECKPOINT_DIR}-")).isdecimal()
        }
        return self._of_first_rank(folders[max(folders)] if folders else None)  # type: ignore[no-any-return]

    def roll_back(self, checkpoint: str | os.PathLike[str], hyperparameters: Mapping[str, Any] | None = None) -> None:
        """Take all peers back to a checkpoint's folder, as `Optimizer.roll_back` does. Call it from a callback."""
        self.swarm.roll_back(Path(checkpoint, SWARM_FILE), hyperparameters)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if self._mean_loss is not None and self.is_in_train and "train_loss" in logs:  # The Trainer's last summary.
            logs["train_loss"] = self._mean_loss
        super().log(logs, *args, **kwargs)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        super().create_optimizer(*args, **kwargs)
        return self._unwrap_optimizer()

    def create_scheduler(self, num_training_steps: int, *args: Any, **kwargs: Any) -> Any:
        optimizers, inherited = members_of(self._unwrap_optimizer()), cast("Any", super().create_scheduler)
        is_plain = inherited.__func__ is transformers.Trainer.create_scheduler
        if self.lr_scheduler is not None or not is_plain or not self._planned_steps:
            return inherited(num_training_steps, *args, **kwargs)
        made = [make_scheduler(self.args, optimizer, self._last_step) for optimizer in optimizers]
        self.lr_scheduler = cast("Any", made if len(made) > 1 else made[0])
        return self.lr_scheduler

    def hyperparameter_search(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError("a SwarmTrainer cannot search hyperparameters, since all peers of a run must share them")

    def _plan_steps(self, loader: Any) -> int:
        args, multiple = self.args, self._entry.steps_per_epoch
        if args.max_steps > 0 and "epoch" not in (args.logging_strategy, args.eval_strategy, args.save_strategy):
            return args.max_steps
        target = self._entry.options.get("target_batch_size")
        self._steps_per_pass = steps = steps_per_pass(args, loader, self.count_items, target)
        return args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * steps / multiple) * multiple

    def _train_on(self, loader: Iterable[Batch], checkpoint: str | None, evaluate_and_save: Callable[[], None]) -> None:
        rollbacks = itertools.count()

        def roll_back(error: NonFiniteError) -> None:
            last = self.last_checkpoint()
            if last is None or next(rollbacks) >= self.max_rollbacks:
                raise error
            logger.warning("Rolling the run back to %s, since %s", last, error)
            self.roll_back(last)

        saved = Path(checkpoint, SWARM_FILE) if checkpoint else None
        if saved and not self._of_first_rank(saved.exists()):
            raise CheckpointError(
                f"{saved.parent} has no {SWARM_FILE}: a plain Trainer wrote it, or save_only_model was set. "
                "To start a run from its weights, load them with from_pretrained"
            )
        # The Trainer seeds all peers alike, which would give them the same batches, masks and dropout.
        seed = self._of_first_rank(self._peer_seed)
        transformers.set_seed(seed)
        warn_of_a_fixed_order(self)

        with contextlib.ExitStack() as resources:
            ranks = resources.enter_context(Ranks.connected(self.args.world_size, self.args.ddp_timeout_delta))
            swarm = self._join(resources, ranks)
            if saved:
                swarm.load_checkpoint(saved)
            feeder = Feeder(self, swarm, loader, seed, self.count_items, ranks)
            self._mean_loss = Loop(self, swarm, feeder, evaluate_and_save, roll_back, self._steps_per_pass).run()
            swarm.zero_grad()

    def _save_training_state(self, folder: str) -> None:
        self.swarm.save_checkpoint(Path(folder, SWARM_FILE))

    def _join(self, resources: contextlib.ExitStack, ranks: Ranks) -> Optimizer:
        optimizers, schedulers = members_of(self._unwrap_optimizer()), _listed(self.lr_scheduler)
        limits.check_optimizers(optimizers, schedulers)
        for scheduler in schedulers:
            if isinstance(getattr(scheduler, "optimizer", None), AcceleratedOptimizer):  # A subclass has made it.
                scheduler.optimizer = scheduler.optimizer.optimizer
        limit, model = self.args.max_grad_norm if self.args.max_grad_norm > 0 else None, cast("Any", self.model)
        swarm = self._entry.join(
            resources, ranks, model, optimizers, schedulers, self._planned_steps, max_grad_norm=limit
        )
        self.optimizer = self.callback_handler.optimizer = self._swarm = swarm
        for scheduler in schedulers:
            if isinstance(scheduler, ReduceLROnPlateau):  # The Trainer steps it after each evaluation.
                self.lr_scheduler = cast("Any", SwarmPlateau(scheduler, swarm))
        if self._leaves_on_signal:
            resources.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
            swarm.leave_on_signal()
        return swarm

    def _last_step(self) -> int:
        return (self._swarm and last_step(self._swarm)) or self._planned_steps

    def _unwrap_optimizer(self) -> torch.optim.Optimizer:
        """Accelerate's wrapper would scale and skip the swarm's steps as if they were batches."""
        optimizer: Any = self.optimizer
        inner = optimizer.optimizer if isinstance(optimizer, AcceleratedOptimizer) else optimizer
        self.optimizer = one = OptimizerChain(inner) if isinstance(inner, list | tuple) else inner
        return one

    def _of_first_rank(self, value: Any) -> Any:
        values = [value]
        if self.args.world_size > 1:
            torch.distributed.broadcast_object_list(values)
        return values[0]


def _listed(schedulers: Any) -> list[Any]:
    given = schedulers if isinstance(schedulers, list | tuple) else [schedulers]
    return [scheduler for scheduler in given if scheduler is not None]
