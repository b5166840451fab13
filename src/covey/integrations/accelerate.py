"""An Accelerate `Accelerator` that is a peer of a swarm."""

import contextlib
import operator
import random
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, SupportsIndex, TypeVar

import torch
from torch.optim.lr_scheduler import LRScheduler

from covey.dht import DHT
from covey.errors import CheckpointError, NotRunningError
from covey.integrations.joining import OPTIMIZER_OPTIONS, SWARM_FILE, Entry
from covey.integrations.proxies import JointStep, proxy_of
from covey.integrations.ranks import Ranks
from covey.integrations.readings import Readings
from covey.integrations.steps import Window, current_step, parameters_of, passes_over, take_step
from covey.net.auth.invitation import InitialPeers
from covey.optim import Optimizer
from covey.tensors.kinds import is_sharded
from covey.tensors.nested import tensors_in
from covey.utils.checks import check_count
from covey.utils.extras import import_extra

import_extra("accelerate", "accelerate")

from accelerate import Accelerator  # type: ignore[import-untyped]  # noqa: E402
from accelerate.optimizer import AcceleratedOptimizer  # type: ignore[import-untyped]  # noqa: E402
from accelerate.utils import set_seed  # type: ignore[import-untyped]  # noqa: E402

__all__ = ["SwarmAccelerator"]

T = TypeVar("T")

_NOT_OPTIONS = {
    **dict.fromkeys(["model", "optimizer", "params", "scheduler"], "it comes from prepare()"),
    "max_epochs": "pass max_steps",
    "batch_size_per_step": "each batch is measured; to say its size yourself, call backward(loss, batch_size=...)",
    "reuse_grad_buffers": "the script zeroes the gradients",
    "process_group": "the processes that Accelerate starts are one peer already",
    "auxiliary": "an auxiliary peer trains nothing, so make it with covey.Optimizer",
}


class SwarmAccelerator(Accelerator):  # type: ignore[misc]
    """Trains one model together with every peer that has the same `run_id`.

    It joins the run in the call of `prepare` that gets the optimizers, and leaves it in `end_training`. Its processes,
    under DDP or FSDP2, are one peer. DeepSpeed, Megatron-LM, FSDP1, XLA and a `parallelism_config` are refused.

    Args:
        *args: The positional arguments of an `Accelerator`.
        run_id: The name of the run within the swarm.
        initial_peers: An invitation, or addresses of peers. Without any, this peer starts a new swarm and logs an
            address for peers on this machine.
        dht: A `covey.DHT` of your own, in place of `initial_peers`. It keeps running after `end_training`.
        max_steps: The run ends after this many of the swarm's steps. It must be a multiple of the strategy's
            `inner_steps`. By default the run goes on until a peer calls `swarm.finish()`.
        peer_seed: From `prepare` on, the seed of this peer's data order and dropout. It is random by default. If you
            set it, give each peer a different one.
        **kwargs: The keyword arguments of an `Accelerator`, and those of `covey.Optimizer`, such as
            `target_batch_size`, `max_grad_norm` and `strategy`.
    """

    def __init__(
        self,
        *args: Any,
        run_id: str,
        initial_peers: InitialPeers | None = None,
        dht: DHT | None = None,
        max_steps: int | None = None,
        peer_seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        if name := next((name for name in kwargs if name in _NOT_OPTIONS), None):
            raise TypeError(f"a SwarmAccelerator takes no {name}: {_NOT_OPTIONS[name]}")
        options = {name: kwargs.pop(name) for name in OPTIMIZER_OPTIONS & kwargs.keys()}
        self._entry = entry = Entry(dht, initial_peers, options | {"run_id": run_id})
        if max_steps is not None and check_count("max_steps", max_steps) % entry.steps_per_epoch:
            raise ValueError(f"max_steps={max_steps} must be a multiple of inner_steps={entry.steps_per_epoch}")
        super().__init__(*args, **kwargs)
        if parallelism := unfit_parallelism(self):
            raise ValueError(f"a SwarmAccelerator cannot train with {parallelism}; use DDP or FSDP2")
        self._max_steps, self._seeds = max_steps, random.Random(peer_seed)
        self._modules: list[torch.nn.Module] = []
        self._joint: JointStep | None = None
        self._ranks, self._resources, self._readings = Ranks(), contextlib.ExitStack(), Readings()
        self._window, self._backward_passes = Window(), 0
        self._measured_size: int | None = None
        self._is_preparing = self._was_skipped = False

    @property
    def swarm(self) -> Optimizer:
        """This peer's `covey.Optimizer`, once `prepare` has had the optimizers."""
        return self._joined().swarm

    @property
    def global_step(self) -> int:
        """The swarm's steps so far. It stays the same for many batches, and jumps when this peer catches up."""
        return current_step(self.swarm)

    @property
    def optimizer_step_was_skipped(self) -> bool:
        """Whether this peer's last batches overflowed in fp16."""
        return self._was_skipped

    def prepare(self, *args: Any, **kwargs: Any) -> Any:
        """As Accelerate's. All optimizers and schedulers must come in one call, with their model or after it."""
        optimizers = [each for each in args if isinstance(each, torch.optim.Optimizer)]
        schedulers = [each for each in args if isinstance(each, LRScheduler)]
        if (schedulers and not optimizers) or (optimizers and self._joint):
            raise _apart_error()
        with contextlib.ExitStack() as resources:
            if optimizers:
                self._ranks = resources.enter_context(Ranks.connected(self.num_processes))
                self._reseed()  # Preparing a loader seeds its sampler.
            self._is_preparing = True
            try:
                prepared = super().prepare(*args, **kwargs)
            finally:
                self._is_preparing = False
            results = list(prepared) if len(args) > 1 else [prepared]
            self._modules += [each for each in results if isinstance(each, torch.nn.Module)]
            if not optimizers:
                return prepared
            proxies = self._join(resources, optimizers, schedulers)
            self._resources = resources.pop_all()
        results = [proxies.get(id(each), each) for each in results]
        return tuple(results) if len(args) > 1 else results[0]

    def batches(self, loader: Iterable[T]) -> Iterator[T]:
        """Pass over `loader` again and again, until the run has finished."""
        self.swarm.load_state_from_peers()  # Or the first batch would be dropped.
        for _ in passes_over(loader, self._ranks.of_first(self._seeds.getrandbits(31))):
            is_empty = True
            for batch in () if self.swarm.finished else loader:
                yield batch
                is_empty = False
                if self.swarm.finished:
                    break
            if self.swarm.finished:
                return
            if is_empty:
                raise ValueError("the loader gives no batch; it must be readable again for each pass")

    def backward(self, loss: torch.Tensor, *, batch_size: SupportsIndex | None = None, **kwargs: Any) -> None:
        """As Accelerate's. `loss` is the mean over `batch_size` items, which is also the unit of `target_batch_size`.

        By default, that is the first dimension of the first tensor that the model was last called with.
        """
        self._joined().check_none_waits()
        if (given := self._measured_size if batch_size is None else batch_size) is None:
            raise ValueError(
                "the prepared model was called with no batch to measure; call backward(loss, batch_size=n)"
            )
        size, swarm = check_count("batch_size", operator.index(given), 0), self.swarm
        total, balance = self._ranks.weigh(size)
        self._backward_passes += 1
        if size:
            self._readings.read(loss.detach().mean(), lambda value: swarm.publish_metrics(loss=value, weight=total))
        if total:  # A rank with an empty batch goes on, since the others wait for it.
            factor = self._window.add(total) * balance
            super().backward(loss if factor == 1 else loss * factor, **kwargs)

    def clip_grad_norm_(self, parameters: Iterable[torch.Tensor], max_norm: float, norm_type: float = 2) -> Any:
        """Return the norm of this peer's gradient. The swarm clips the averaged one, to the same `max_grad_norm`."""
        if (max_norm, norm_type) != (self.swarm.config.max_grad_norm, 2):
            raise ValueError(
                "this would clip one peer's batches, not the swarm's gradient; clip by the 2-norm, and pass "
                f"max_grad_norm={max_norm} to the SwarmAccelerator"
            )
        if self.sync_gradients:
            self.unscale_gradients()
        norm: Any = torch.nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None])
        return (norm.full_tensor() if is_sharded(norm) else norm) * self._window.correction(self._divisor())

    def clip_grad_value_(self, *args: Any, **kwargs: Any) -> None:
        """Refused, since it would clip one peer's batches."""
        raise ValueError("this would clip one peer's batches, not the swarm's gradient; use max_grad_norm")

    def unscale_gradients(self, optimizer: object = None) -> None:
        """Those of all optimizers."""
        if self.scaler is not None:
            self.scaler.unscale_(self.swarm)

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """During the block the model has the weights that all peers share, and nobody waits for this one."""
        with self.swarm.paused(), self.swarm.shared_weights():
            self.swarm.eval()
            try:
                yield
            finally:
                self.swarm.train()

    def save_state(self, *args: Any, **kwargs: Any) -> Any:
        """As Accelerate's, with `swarm.safetensors` in place of the optimizers' and the schedulers' files."""
        folder = super().save_state(*args, **kwargs)
        self.swarm.save_checkpoint(Path(folder, SWARM_FILE))
        return folder

    def load_state(self, *args: Any, **kwargs: Any) -> None:
        """As Accelerate's, but with random numbers of this peer's own. If the swarm is further on, its state wins."""
        swarm, paths = self.swarm, []

        def find(_: object, folder: str) -> None:
            paths.append(Path(folder, SWARM_FILE))
            if not self._ranks.of_first(paths[0].exists()):
                raise CheckpointError(
                    f"{folder} has no {SWARM_FILE}, so a plain Accelerator wrote it. To start a run from its weights, "
                    "load them into the model before prepare()"
                )

        with self.register_load_state_pre_hook(find):
            super().load_state(*args, **kwargs)
        swarm.load_checkpoint(paths[0])
        self._reseed(for_each_rank=True)

    def end_training(self) -> None:
        """Leave the run, and do what Accelerate's does. A schedule-free optimizer leaves the weights to evaluate."""
        with self._resources:
            if self._joint and self.swarm.is_alive():
                self._readings.deliver(wait=True)
                self.swarm.eval()
        super().end_training()

    def prepare_optimizer(self, optimizer: T, *_: Any, **__: Any) -> T:
        """Only `prepare` may call it."""
        if not self._is_preparing:
            raise _apart_error()
        return optimizer

    prepare_scheduler = prepare_optimizer

    def _join(
        self, resources: contextlib.ExitStack, optimizers: list[torch.optim.Optimizer], schedulers: list[LRScheduler]
    ) -> dict[int, Any]:
        """Return what stands for each optimizer and scheduler, by its ID."""
        trained = {id(weight) for optimizer in optimizers for weight in parameters_of(optimizer)}
        models = [model for model in self._modules if not trained.isdisjoint(map(id, model.parameters()))]
        if not models:
            raise ValueError("prepare the model before its optimizer, or in the same call")
        for optimizer in optimizers:
            if optimizer.state:  # Loading moves it to the parameters' device.
                optimizer.load_state_dict(optimizer.state_dict())
        for model in models:
            resources.enter_context(model.register_forward_pre_hook(self._measure, with_kwargs=True))
        whole = models[0] if len(models) == 1 else torch.nn.ModuleList(models)
        swarm = self._entry.join(resources, self._ranks, whole, optimizers, schedulers, self._max_steps)
        self._joint = JointStep(swarm, self._step)
        self._reseed(for_each_rank=True)
        own = dict(zip(map(id, optimizers), self._joint.optimizers, strict=True))
        proxies: dict[int, Any] = {key: _PreparedOptimizer(proxy, self) for key, proxy in own.items()}
        return proxies | {id(each): proxy_of(each, own[id(each.optimizer)]) for each in schedulers}

    def _joined(self) -> JointStep:
        if self._joint is None:
            raise NotRunningError("this SwarmAccelerator joins its run when prepare() gets the optimizer")
        return self._joint

    def _reseed(self, *, for_each_rank: bool = False) -> None:
        """Peers with one seed would compute the same batches."""
        set_seed(self._ranks.of_first(self._seeds.getrandbits(31)), device_specific=for_each_rank)

    def _measure(self, model: torch.nn.Module, args: Any, kwargs: Any) -> None:
        if torch.is_grad_enabled():
            self._measured_size = next((len(each) for each in tensors_in([args, kwargs]) if each.dim()), None)

    def _divisor(self) -> int:
        """A script that accumulates by hand has divided its losses itself."""
        return max(self._backward_passes, int(self.gradient_accumulation_steps))

    def _step(self) -> None:
        if not self._backward_passes:
            raise RuntimeError(
                "call accelerator.backward(loss) before each step, so that the swarm can weigh the batch"
            )
        self._window.make_mean(self.swarm, self._divisor())
        if total := self._close_window():
            self._was_skipped = not take_step(self.swarm, self._ranks, total, self.scaler)
        self._readings.deliver()

    def _close_window(self) -> int:
        self._backward_passes = 0
        return self._window.close()


class _PreparedOptimizer(AcceleratedOptimizer):  # type: ignore[misc]
    def __init__(self, optimizer: torch.optim.Optimizer, accelerator: SwarmAccelerator) -> None:
        super().__init__(optimizer, device_placement=False)
        self._accelerator = accelerator

    @property
    def step_was_skipped(self) -> bool:
        return self._accelerator.optimizer_step_was_skipped

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        super().zero_grad(set_to_none)
        if self._accelerator.sync_gradients and not self._accelerator._joined().waiting:
            self._accelerator._close_window()  # The script may be dropping its batches.


def unfit_parallelism(accelerator: Accelerator) -> str | None:
    """Name it, unless the processes can be a site."""
    kind = accelerator.distributed_type.value
    if kind == "FSDP" and not getattr(accelerator, "is_fsdp2", False):
        return "FSDP1, whose flattened parameters other peers lack"
    if kind not in ("NO", "FSDP") and not kind.startswith("MULTI_"):
        return str(kind)
    return "a parallelism_config" if getattr(accelerator, "parallelism_config", None) else None


def _apart_error() -> ValueError:
    return ValueError("pass all optimizers and their schedulers to one call of prepare(), in which the peer joins")
