"""The Trainer that is a peer."""

import contextlib
import inspect
import itertools
import logging
import os
import random
import signal
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import torch
import transformers
from accelerate.optimizer import AcceleratedOptimizer  # type: ignore[import-untyped]
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, TrainOutput

from covey.dht import DHT
from covey.errors import CheckpointError, NonFiniteError, NotRunningError
from covey.integrations.transformers import limits
from covey.integrations.transformers.batches import Batch, Counter, host_sum, warn_of_a_fixed_order
from covey.integrations.transformers.feeding import Feeder
from covey.integrations.transformers.loop import Loop
from covey.integrations.transformers.private import HookedTrainer
from covey.optim import Optimizer
from covey.utils.checks import check_count

logger = logging.getLogger(__name__)

_SWARM_FILE = "swarm.safetensors"
_OPTIMIZER_OPTIONS = inspect.signature(Optimizer).parameters.keys() - {"model"}


class SwarmTrainer(HookedTrainer):
    """Trains one model together with every peer that has the same `run_id`. Its steps are the swarm's.

    To combine it with another Trainer, list it first: `class Peer(SwarmTrainer, Seq2SeqTrainer)`.

    It refuses the following, with an error that says what to do instead:

    - DeepSpeed, FSDP, tensor and context parallelism, XLA and `DataParallel`, because only DDP is supported.
    - `num_train_epochs` without `max_steps`, and the `"epoch"` intervals, because peers share steps and not passes over
      the data. `max_steps` must also be a multiple of the covey strategy's `inner_steps`.
    - `ReduceLROnPlateau`, `GreedyLR`, `load_best_model_at_end` and `hyperparameter_search`, which would make the peers
      differ.
    - LOMO, GaLore, APOLLO and schedule-free optimizers, whose steps or state cannot be shared.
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
        if dht is not None and initial_peers:
            raise ValueError("pass dht or initial_peers, not both")
        if weigh_by not in (None, "tokens", "samples"):
            raise ValueError(f"weigh_by must be 'tokens' or 'samples', not {weigh_by!r}")
        self._options = {name: kwargs.pop(name) for name in _OPTIMIZER_OPTIONS & kwargs.keys()}
        self._options["run_id"] = run_id
        limits.check_options(self._options)
        self._inner_steps: int = getattr(self._options.get("strategy"), "inner_steps", None) or 1
        self._initial_peers, self._dht, self._leaves_on_signal = initial_peers, dht, leave_on_signal
        self._peer_seed = random.Random(peer_seed).getrandbits(31)  # None gives the system's entropy.
        self.max_rollbacks = check_count("max_rollbacks", max_rollbacks, 0)
        self._swarm: Optimizer | None = None
        self._mean_loss: float | None = None
        super().__init__(*args, **kwargs)
        limits.check_arguments(self, self._inner_steps)
        self._counter = Counter(self.model_wrapped, weigh_by)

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
        self.swarm.roll_back(Path(checkpoint, _SWARM_FILE), hyperparameters)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if self._mean_loss is not None and self.is_in_train and "train_loss" in logs:  # The Trainer's last summary.
            logs["train_loss"] = self._mean_loss
        super().log(logs, *args, **kwargs)

    def create_scheduler(self, *args: Any, **kwargs: Any) -> Any:
        self._unwrap_optimizer()
        return super().create_scheduler(*args, **kwargs)

    def hyperparameter_search(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError("a SwarmTrainer cannot search hyperparameters, since all peers of a run must share them")

    def _train_on(self, loader: Iterable[Batch], checkpoint: str | None, evaluate_and_save: Callable[[], None]) -> None:
        rollbacks = itertools.count()

        def roll_back(error: NonFiniteError) -> None:
            last = self.last_checkpoint()
            if last is None or next(rollbacks) >= self.max_rollbacks:
                raise error
            logger.warning("Rolling the run back to %s, since %s", last, error)
            self.roll_back(last)

        saved = Path(checkpoint, _SWARM_FILE) if checkpoint else None
        if saved and not self._of_first_rank(saved.exists()):
            raise CheckpointError(
                f"{saved.parent} has no {_SWARM_FILE}: a plain Trainer wrote it, or save_only_model was set. "
                "To start a run from its weights, load them with from_pretrained"
            )
        # The Trainer seeds all peers alike, which would give them the same batches, masks and dropout.
        seed = self._of_first_rank(self._peer_seed)
        transformers.set_seed(seed)
        warn_of_a_fixed_order(self)

        with contextlib.ExitStack() as resources:
            add_up = resources.enter_context(host_sum(self.args))
            swarm = self._join(resources)
            if saved:
                swarm.load_checkpoint(saved)
            feeder = Feeder(self, swarm, loader, seed, self.count_items, add_up)
            self._mean_loss = Loop(self, swarm, feeder, evaluate_and_save, roll_back).run()
            swarm.zero_grad()

    def _save_training_state(self, folder: str) -> None:
        self.swarm.save_checkpoint(Path(folder, _SWARM_FILE))

    def _join(self, resources: contextlib.ExitStack) -> Optimizer:
        inner = self._unwrap_optimizer()
        scheduler: Any = self.lr_scheduler
        limits.check_optimizer(inner, scheduler)
        if isinstance(getattr(scheduler, "optimizer", None), AcceleratedOptimizer):  # A subclass has made it.
            scheduler.optimizer = inner
        dht = self._dht
        if dht is None and self.is_world_process_zero():
            client_mode = bool(self._options.get("client_mode"))
            dht = resources.enter_context(DHT(self._initial_peers, client_mode=client_mode, start=True))
            if not self._initial_peers:
                logger.warning("Starting a new swarm. Others join with initial_peers=%s", _addresses(dht))
        self._swarm = resources.enter_context(
            Optimizer(
                dht=dht,
                model=self.model,
                optimizer=lambda _: inner,  # Only a function's result may be moved to offloaded weights.
                scheduler=lambda _: scheduler,
                max_epochs=self.args.max_steps // self._inner_steps,
                max_grad_norm=self.args.max_grad_norm if self.args.max_grad_norm > 0 else None,
                process_group=torch.distributed.group.WORLD if self.args.world_size > 1 else None,
                **self._options,
            )
        )
        self.optimizer = self.callback_handler.optimizer = self._swarm
        if self._leaves_on_signal:
            resources.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
            self._swarm.leave_on_signal()
        return self._swarm

    def _unwrap_optimizer(self) -> torch.optim.Optimizer:
        """Accelerate's wrapper would scale and skip the swarm's steps as if they were batches."""
        optimizer: Any = self.optimizer
        inner: torch.optim.Optimizer = optimizer.optimizer if isinstance(optimizer, AcceleratedOptimizer) else optimizer
        self.optimizer = inner
        return inner

    def _of_first_rank(self, value: Any) -> Any:
        values = [value]
        if self.args.world_size > 1:
            torch.distributed.broadcast_object_list(values)
        return values[0]


def _addresses(dht: DHT) -> list[str]:
    return [str(address) for address in dht.get_visible_maddrs()]
