"""Everything that makes one peer's training the same as another's: weights, buffers, optimizer and schedule."""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
import torch
import xxhash
from torch.optim.lr_scheduler import LRScheduler

from covey.averaging.arguments import is_expanded
from covey.averaging.membership.terms import Terms
from covey.averaging.state.snapshots import CopiedState, spooled_copies
from covey.averaging.tensors.source import describe_tensor
from covey.checkpoint.format import EXTRA_TENSOR
from covey.compression import CompressionInfo, TensorDescriptor, TensorRole
from covey.compression.raw import hash_tensors
from covey.data.position import Position
from covey.errors import StateError
from covey.optim.training.edits import Edits
from covey.optim.training.inner_optimizer import (
    LOCAL_OPTIONS,
    OptimizerSpec,
    Params,
    build_optimizer,
    offload_to_cpu,
    optimizer_terms,
)
from covey.optim.training.schedule import Overrides, Schedule, SchedulerSpec
from covey.tensors.copies import wide_copy
from covey.tensors.devices import is_out_of_memory
from covey.tensors.kinds import is_sharded, wide_dtype
from covey.tensors.nested import flatten, is_plain, tensors_in, unflatten
from covey.tensors.norms import all_finite, is_finite
from covey.tensors.transfer import copy_all, fetch
from covey.utils.concurrency.futures import Future, on_worker
from covey.utils.progress_bar import with_progress
from covey.utils.text import describe, printable

_EMBEDDINGS = torch.nn.Embedding, torch.nn.EmbeddingBag
_thread = threading.local()


def is_taking_a_step() -> bool:
    """Whether this thread is inside `TrainingState.step`."""
    return getattr(_thread, "is_stepping", False)


def plain_name(name: str) -> str:
    """Without what `torch.compile` and activation checkpointing add, since only some peers may use them."""
    return name.replace("_orig_mod.", "").replace("_checkpoint_wrapped_module.", "")


class ModelSpec(NamedTuple):
    """What to train, as the user has passed it."""

    optimizer: OptimizerSpec
    params: Params | None = None
    scheduler: SchedulerSpec | None = None
    model: torch.nn.Module | None = None
    extra_tensors: Sequence[torch.Tensor] = ()

    @property
    def has_narrow_weights(self) -> bool:
        """Whether any trained parameter has fewer bits than fp32."""
        is_whole_model = self.params is None and isinstance(self.model, torch.nn.Module)
        weights = self.model.parameters() if self.model is not None and is_whole_model else tensors_in(self.params)
        return any(weight.requires_grad and wide_dtype(weight) != weight.dtype for weight in weights)


class TrainingState:
    """`parameters` are the optimizer's that need gradients; all others, the model's too, are `frozen`.

    The optimizer steps `trained`: those parameters, or their offloaded copies. Peers hold `shared_weights` in
    common: the trained ones, or with local steps a further copy.
    """

    def __init__(self, spec: ModelSpec, *, offload: bool = False) -> None:
        optimizer, params, scheduler, model, extra_tensors = spec
        if offload and isinstance(optimizer, torch.optim.Optimizer):
            raise ValueError(
                "offload_optimizer=True conflicts with an optimizer instance: pass a function that makes one"
            )
        self.optimizer = build_optimizer(optimizer, params, model)
        if isinstance(self.optimizer, torch.optim.LBFGS | torch.optim.SparseAdam):
            raise ValueError(f"{type(self.optimizer).__name__} cannot step on one dense, averaged gradient")
        self.schedule = None if scheduler is None else Schedule(scheduler, self.optimizer)
        self.epoch = 0
        self.inner_steps: int | None = None  # If set, the schedule counts these, not epochs.
        self.strategy_state: dict[str, torch.Tensor] = {}
        self.position: Position | None = None
        self.overrides: Overrides = []  # The hyperparameters that rollbacks have replaced, for each group.
        self.delayed_step: Future[None] | None = None
        self._extra_tensors = _check_extra_tensors(extra_tensors)
        self.model = model = torch.nn.Module() if model is None else model

        named = {id(parameter): (name, parameter) for name, parameter in model.named_parameters()}
        places = {name: place for place, (name, _) in enumerate(named.values())}
        self.parameters: dict[str, torch.Tensor] = {}
        self.frozen: dict[str, torch.Tensor] = {}
        parameters = {id(p): p for group in self.optimizer.param_groups for p in group["params"]}
        for index, parameter in enumerate(parameters.values()):
            name, _ = named.pop(id(parameter), (f"#{index}", parameter))
            (self.parameters if parameter.requires_grad else self.frozen)[name] = parameter
        # As backward passes usually reach them. An optimizer's groups say little about that.
        self.backward_order = sorted(self.parameters, key=lambda name: places.get(name, len(places)))[::-1]
        self._frozen_in_optimizer = dict(self.frozen)
        self.frozen.update(named.values())
        if not self.parameters:
            raise ValueError("none of the optimizer's parameters requires a gradient, so there is nothing to train")
        self.trained = self.shared_weights = (
            offload_to_cpu(self.optimizer, self.parameters) if offload else self.parameters
        )
        # An embedding with `max_norm` rescales rows in its forward pass, other ones on each peer.
        rescaled = {id(m.weight) for m in model.modules() if isinstance(m, _EMBEDDINGS) and m.max_norm}
        self.edits = Edits(weight for weight in self.parameters.values() if id(weight) not in rescaled)

        # Buffers outside the state dict are caches, which may change size or differ between peers.
        # Sparse and expanded ones cannot be written in place, so they are taken for constants.
        saved = model.state_dict(keep_vars=True)
        self._buffer_names = [
            name
            for name, buffer in model.named_buffers()
            if name in saved and buffer.layout == torch.strided and not is_expanded(buffer)
        ]

    @property
    def buffers(self) -> dict[str, torch.Tensor]:
        """Looked up each time, since modules may replace a buffer in place of updating it."""
        buffers = {name: self.model.get_buffer(name) for name in self._buffer_names}
        own = {id(buffer) for buffer in buffers.values()}
        return buffers | {
            name: tensor.detach() for name, tensor in self._extra_tensors.items() if id(tensor) not in own
        }

    @property
    def scheduler(self) -> LRScheduler | None:
        return self.schedule.scheduler if self.schedule else None

    @property
    def precision(self) -> list[str]:
        return sorted({str(weight.dtype) for weight in self.trained.values()})

    def hyperparameters(self) -> list[dict[str, Any]]:
        return [
            {key: value for key, value in group.items() if key not in LOCAL_OPTIONS and is_plain(value)}
            for group in self.optimizer.param_groups
        ]

    def terms(self) -> Terms:
        """What other peers must have in common with this one, the likeliest mistakes first."""
        scheduler = type(self.schedule.scheduler).__name__ if self.schedule else "None"
        order = plain_name(" ".join(self.backward_order))
        # Peers may hold buffers in any precision up to fp32.
        buffers = {name: TensorDescriptor(buffer.shape, wide_dtype(buffer)) for name, buffer in self.buffers.items()}
        return [
            *optimizer_terms(self.optimizer),
            ("data", repr(self.position and self.position.description)),
            ("the scheduler class", scheduler),
            *(self.schedule.terms() if self.schedule else ()),
            *((f"parameter {plain_name(name)}", describe_tensor(t)) for name, t in self.shared_weights.items()),
            *((f"buffer {plain_name(name)}", describe_tensor(buffer)) for name, buffer in buffers.items()),
            *((f"frozen weight {name}", text) for name, text in self.frozen_terms().items()),
            ("the sizes of the parameter groups", str([len(group["params"]) for group in self.optimizer.param_groups])),
            (
                "the order of the model's parameters",
                xxhash.xxh3_64_hexdigest(order.encode()),
            ),
        ]

    def check_not_sharded(self) -> None:
        if any(map(is_sharded, self.parameters.values())):
            raise ValueError(
                "sharded parameters need Optimizer(process_group=...), with an optimizer factory that uses its argument"
            )

    def frozen_terms(self) -> dict[str, str]:
        """Frozen weights are neither sent nor saved, only compared."""
        return {
            plain_name(name): f"{describe_tensor(tensor)} with hash {hash_tensors([tensor]).hex()[:16]}"
            for name, tensor in with_progress("Hashing the frozen weights", self.frozen)
        }

    def modules_with_state(self) -> dict[str, torch.nn.Module]:
        return {
            plain_name(f"{name}._extra_state".lstrip(".")): module
            for name, module in self.model.named_modules()
            if type(module).get_extra_state is not torch.nn.Module.get_extra_state
        }

    def keep_shared_weights_apart(self) -> None:
        self.shared_weights = dict(zip(self.trained, map(wide_copy, fetch(self.trained.values())), strict=True))

    def update_model(self) -> None:
        _copy(self.trained, self.parameters)
        self.edits.note_own_change()

    def take_model_weights(self) -> None:
        _copy(self.parameters, self.trained)
        _copy(self.trained, self.shared_weights)

    def restart_from_shared_weights(self) -> None:
        _copy(self.shared_weights, self.trained)
        self.update_model()

    def take_model_gradients(self, loss_scale: float = 1.0) -> None:
        if self.trained is not self.parameters:
            own = [self.parameters[name].grad for name in self.trained]
            arriving = fetch(gradient.to_dense() for gradient in own if gradient is not None)
            for weight, gradient in zip(self.trained.values(), own, strict=True):
                weight.grad = None if gradient is None else torch.empty_like(weight).copy_(next(arriving))
        for weight in self.trained.values() if loss_scale != 1 else ():
            if weight.grad is not None:
                weight.grad.div_(loss_scale)

    def step(self, max_grad_norm: float | None) -> None:
        if max_grad_norm is not None:
            torch.nn.utils.clip_grad_norm_(self.trained.values(), max_grad_norm)
        _thread.is_stepping, known = True, len(self.optimizer.state)
        try:
            self.optimizer.step()
        except RuntimeError:  # A device that runs out of memory leaves new statistics half made.
            for parameter in list(self.optimizer.state)[known:]:
                del self.optimizer.state[parameter]
            raise
        finally:
            _thread.is_stepping = False

    def start_delayed_step(self, step: Callable[[], None]) -> None:
        """Run it on a worker. The optimizer must be offloaded, so that the model can go on meanwhile."""
        self.delayed_step = on_worker(step)

    def finish_delayed_step(self) -> None:
        """Wait for it, if there is one, and give the model its result."""
        if step := self.delayed_step:
            step.exception()  # If Ctrl-C interrupts this wait, the step is still ours to finish.
            self.delayed_step = None
            step.result()
            self.update_model()

    def forget_spoilt_statistics(self, *, all_of_them: bool = False) -> None:
        """Zero moments and a zero step count are how torch's optimizers begin."""
        statistics = [list(filter(torch.is_tensor, own.values())) for own in self.optimizer.state.values()]
        if all_of_them or not all_finite(tensor for tensors in statistics for tensor in tensors):
            for tensors in statistics:
                for tensor in tensors if all_of_them or not all_finite(tensors) else ():
                    tensor.zero_()

    def digest(self) -> bytes:
        """Names a state that no round has produced. Peers that start from equal states get the same one."""
        statistics = [
            value
            for parameter in (self.trained.values() if self.shared_weights is self.trained else ())
            for _, value in sorted(self.optimizer.state.get(parameter, {}).items(), key=lambda item: str(item[0]))
            if isinstance(value, torch.Tensor)
        ]
        rest = hash_tensors(
            [*statistics, *self.strategy_state.values(), *([self.position.shared] if self.position else [])]
        )
        return xxhash.xxh3_128_digest(self.epoch.to_bytes(8) + hash_tensors(self.shared_weights.values()) + rest)

    def check_still_frozen(self) -> None:
        for name, parameter in self._frozen_in_optimizer.items():
            if parameter.grad is not None:
                raise RuntimeError(
                    f"parameter {name} was frozen when the run began but has a gradient now, which peers would not "
                    "share; leave it trainable from the start, with a learning rate of 0 until its time comes"
                )

    def advance(self) -> None:
        self.epoch += 1
        if self.schedule and not self.inner_steps:
            self.schedule.step()

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch
        if self.schedule:
            self.schedule.jump_to(epoch * (self.inner_steps or 1))

    def follow_inner_steps(self, epoch: int, steps: int) -> None:
        """A fast peer holds the epoch's last rate, and a slow one skips ahead, so that all start each epoch alike."""
        if self.schedule and self.inner_steps:
            self.schedule.move_to(epoch * self.inner_steps + min(steps, self.inner_steps))

    def restore_optimizer(self, state_dict: dict[str, Any], epoch: int, overrides: Overrides) -> None:
        """Load all of `state_dict`, or raise and change nothing."""
        optimizer = self.optimizer
        before = optimizer.state, optimizer.param_groups
        try:
            optimizer.load_state_dict(state_dict)
            self._move_schedule(epoch, overrides)
        except Exception:
            optimizer.state, optimizer.param_groups = before  # Loading replaces these, and leaves the old ones whole.
            self._move_schedule(self.epoch, self.overrides)
            raise
        self.epoch, self.overrides = epoch, overrides

    def override(self, changes: Overrides) -> None:
        """Replace hyperparameters, as if the optimizer had been made with the new ones."""
        self.overrides = [old | new for old, new in zip(self.overrides or [{}] * len(changes), changes, strict=True)]
        kept = self.hyperparameters()
        if self.schedule:
            self.schedule.overrides = self.overrides
            self.schedule.jump_to(self.schedule.position)
        for group, old, new in zip(self.optimizer.param_groups, kept, changes, strict=True):
            group.update(old | new | ({"lr": group["lr"]} if self.schedule and "lr" in new else {}))

    def keep_precision(self, state_dict: dict[str, Any], precision: object) -> None:
        """torch casts statistics to their parameter's dtype, so we would step unlike a donor of our `precision`."""
        is_alike = precision == self.precision
        for group, saved in zip(self.optimizer.param_groups, state_dict["param_groups"], strict=True):
            for parameter, index in zip(group["params"], saved["params"], strict=True):
                for key, value in state_dict["state"].get(index, {}).items():
                    cast = self.optimizer.state[parameter].get(key)
                    is_narrowed = torch.is_tensor(value) and torch.is_tensor(cast) and value.itemsize > cast.itemsize
                    if is_narrowed and (is_alike or not value.dim()):
                        self.optimizer.state[parameter][key] = value.to(cast.device, copy=True)

    def _move_schedule(self, epoch: int, overrides: Overrides) -> None:
        """The optimizer's own hyperparameters stay, since someone may have set them by hand."""
        if self.schedule:
            self.schedule.overrides = overrides
        if self.schedule and self.inner_steps:  # Those were saved at some inner step, so they cannot stay.
            self.schedule.jump_to(epoch * self.inner_steps)
        elif self.schedule:
            current = [dict(group) for group in self.optimizer.param_groups]
            self.schedule.jump_to(epoch)
            for group, values in zip(self.optimizer.param_groups, current, strict=True):
                group.update(values)

    def export(
        self, weights: Mapping[str, torch.Tensor] | None = None, buffers: Mapping[str, torch.Tensor] | None = None
    ) -> CopiedState:
        """Copy the state, without the frozen weights, as plain data and CPU tensors. Those given stand in for ours."""
        named = self._shared_tensors(weights, buffers)
        tensors = [tensor for _, tensor in named]
        state = self.optimizer.state_dict()["state"]
        optimizer = flatten({"state": state, "param_groups": self.hyperparameters()}, tensors)
        roles = [TensorRole.PARAMETER] * len(self.shared_weights) + [TensorRole.UNSPECIFIED] * len(self.buffers)
        roles += [TensorRole.OPTIMIZER] * (len(tensors) - len(roles))
        keys = [*(name for name, _ in named), *range(len(named), len(tensors))]
        infos = [CompressionInfo.from_tensor(*details) for details in zip(tensors, keys, roles, strict=True)]
        metadata = {
            "epoch": self.epoch,
            "optimizer": optimizer,
            "precision": self.precision,
            "overrides": self.overrides,
        }
        return CopiedState(metadata, spooled_copies(tensors), infos)

    def load(self, metadata: Any, tensors: Sequence[torch.Tensor]) -> None:
        """Take a state that `export` made on another peer. If it does not fit, raise and change nothing."""
        targets = self._shared_tensors()
        try:
            for (name, target), source in zip(targets, tensors[: len(targets)], strict=True):
                if (source.shape, wide_dtype(source)) != (target.shape, wide_dtype(target)):
                    raise ValueError(f"{name} is {source.dtype}{list(source.shape)} there")
                if name in self.trained and not is_finite(source):
                    raise ValueError(f"{name} holds NaN or infinity there")
            epoch, state_dict = metadata["epoch"], unflatten(metadata["optimizer"], tensors)
            if not isinstance(epoch, int) or epoch < 0:
                raise ValueError("its epoch is not a count")
            groups = zip(self.optimizer.state_dict()["param_groups"], state_dict["param_groups"], strict=True)
            state_dict["param_groups"] = [ours | theirs for ours, theirs in groups]
            self._restore_in_place(state_dict, epoch, msgspec.convert(metadata.get("overrides", []), Overrides))
        except (ValueError, TypeError, LookupError, AttributeError, RuntimeError, msgspec.ValidationError) as error:
            if is_out_of_memory(error):
                raise
            raise StateError(f"the donor's state does not fit this model: {printable(describe(error), 300)}") from error
        with torch.no_grad():
            copy_all([target for _, target in targets], tensors[: len(targets)])
            self.restart_from_shared_weights()
            self.keep_precision(state_dict, metadata.get("precision"))
            if self.shared_weights is not self.trained:  # The donor's local steps are not checked until they are due.
                self.forget_spoilt_statistics()

    def _restore_in_place(self, state_dict: dict[str, Any], epoch: int, overrides: Overrides) -> None:
        """A device may not hold two sets of statistics, so the optimizer loads its own, and those take the values."""
        parameters = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
        state, later = {index: dict(values) for index, values in state_dict["state"].items()}, []
        for index, theirs in state.items():
            for key, own in self.optimizer.state.get(parameters[index], {}).items():
                if not (isinstance(other := theirs.get(key), torch.Tensor) and isinstance(own, torch.Tensor)):
                    continue
                if not own.is_cpu and own.dim() and (own.shape, own.dtype) == (other.shape, other.dtype):
                    theirs[key] = own
                    later.append((parameters[index], key, other))
        self.restore_optimizer(state_dict | {"state": state}, epoch, overrides)
        # Looked up anew, since some optimizers copy or cast what they load.
        copy_all([self.optimizer.state[weight][key] for weight, key, _ in later], [values for *_, values in later])

    def _shared_tensors(
        self, weights: Mapping[str, torch.Tensor] | None = None, buffers: Mapping[str, torch.Tensor] | None = None
    ) -> list[tuple[str, torch.Tensor]]:
        weights, buffers = weights or self.shared_weights, {**self.buffers, **(buffers or {})}
        position = [("the position in the data", self.position.shared)] if self.position else []
        return [*weights.items(), *buffers.items(), *self.strategy_state.items(), *position]


def _copy(sources: dict[str, torch.Tensor], targets: dict[str, torch.Tensor]) -> None:
    if targets is not sources:
        copy_all(targets.values(), [sources[name] for name in targets])


def _check_extra_tensors(tensors: Sequence[torch.Tensor]) -> dict[str, torch.Tensor]:
    if isinstance(tensors, torch.Tensor):
        raise TypeError("extra_tensors must be a list of tensors, not one tensor")
    named = {f"{EXTRA_TENSOR} {index}": tensor for index, tensor in enumerate(tensors)}
    for name, tensor in named.items():
        if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided or is_expanded(tensor):
            raise ValueError(f"{name} must be a dense tensor that can be written in place")
    return named
