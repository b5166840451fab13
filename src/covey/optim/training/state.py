"""Everything that makes one peer's training the same as another's: weights, buffers, optimizer and schedule."""

import contextlib
import copy
import functools
import itertools
import threading
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, NamedTuple, Self

import msgspec
import torch
import xxhash
from torch.optim.lr_scheduler import LRScheduler

from covey.averaging.membership.terms import Terms
from covey.averaging.state.snapshots import CopiedState, spooled_copies
from covey.averaging.tensors.source import describe_tensor
from covey.compression import CompressionInfo, TensorDescriptor, TensorRole
from covey.compression.raw import hash_tensors
from covey.data.position import Position
from covey.errors import StateError
from covey.net.frames import encode
from covey.optim.training import schedule_free
from covey.optim.training.chain import members_of, note_groups
from covey.optim.training.ema import MovingAverage
from covey.optim.training.hyperparameters import Overrides, arguments_of, like, merged
from covey.optim.training.inner_optimizer import (
    LOCAL_OPTIONS,
    OptimizerSpec,
    Params,
    build_optimizer,
    clip_gradients,
    has_instances,
    leaving_out,
    optimizer_terms,
)
from covey.optim.training.packed import plain_tensors, repacked, unpacked
from covey.optim.training.schedule import Plateau, SchedulerSpec, Schedules
from covey.optim.training.weights import Weights
from covey.run.changes import Amendments, Unfreezing
from covey.tensors.devices import is_out_of_memory
from covey.tensors.kinds import wide_dtype
from covey.tensors.names import plain_name
from covey.tensors.nested import flatten, is_plain, tensors_in, unflatten
from covey.tensors.norms import all_finite, is_finite
from covey.tensors.transfer import copy_all
from covey.utils.concurrency.futures import Future, on_worker
from covey.utils.text import describe, printable

_thread = threading.local()


def is_taking_a_step() -> bool:
    """Whether this thread is inside `TrainingState.step`."""
    return getattr(_thread, "is_stepping", False)


class ModelSpec(NamedTuple):
    """What to train, as the user has passed it."""

    optimizer: OptimizerSpec
    params: Params | None = None
    scheduler: SchedulerSpec | None = None
    model: torch.nn.Module | None = None
    extra_tensors: Sequence[torch.Tensor] = ()

    @property
    def has_factory(self) -> bool:
        return not has_instances(self.optimizer)

    @property
    def has_narrow_weights(self) -> bool:
        """Whether any trained parameter has fewer bits than fp32."""
        is_whole_model = self.params is None and isinstance(self.model, torch.nn.Module)
        weights = self.model.parameters() if self.model is not None and is_whole_model else tensors_in(self.params)
        return any(weight.requires_grad and wide_dtype(weight) != weight.dtype for weight in weights)


class RunPart(msgspec.Struct, frozen=True):
    overrides: Overrides = []
    amendments: Amendments = Amendments()
    plateaus: list[Plateau] = []

    @classmethod
    def of(cls, stored: Any) -> Self:
        return msgspec.convert(stored, cls)


class TrainingState(Weights):
    """`amendments` and `overrides` are what the run has changed since it began with this peer's `arguments`."""

    def __init__(self, spec: ModelSpec, *, offload: bool = False) -> None:
        optimizer, params, scheduler, model, extra_tensors = spec
        if offload and not spec.has_factory:
            raise ValueError(
                "offload_optimizer=True conflicts with an optimizer instance: pass a function that makes one"
            )
        optimizer = build_optimizer(optimizer, params, model)
        self.schedule = None if scheduler is None else Schedules(scheduler, optimizer)
        super().__init__(optimizer, torch.nn.Module() if model is None else model, extra_tensors, offload=offload)
        schedule_free.train(optimizer)
        self.is_schedule_free = bool(schedule_free.members_in(optimizer))
        self.epoch = 0
        self.inner_steps: int | None = None  # If set, the schedule counts these, not epochs.
        self.strategy_state: dict[str, torch.Tensor] = {}
        self.ema: MovingAverage | None = None
        self.iterates: schedule_free.SharedIterates | None = None
        self.position: Position | None = None
        self.delayed_step: Future[None] | None = None
        self.arguments = arguments_of(self.hyperparameters())
        self._added_arguments: Overrides = []
        self.amendments = Amendments()
        self.overrides: Overrides = []  # The hyperparameters that have been replaced, for each group.
        self._begins_empty = {id(member): not member.state for member in members_of(optimizer)}

    @property
    def scheduler(self) -> LRScheduler | list[LRScheduler | None] | None:
        return self.schedule.scheduler if self.schedule else None

    @property
    def groups(self) -> list[dict[str, Any]]:
        """The optimizer's, on any thread."""
        with self._schedule_lock:
            return self.optimizer.param_groups

    @property
    def _schedule_lock(self) -> contextlib.AbstractContextManager[object]:
        return self.schedule.lock if self.schedule else contextlib.nullcontext()

    @property
    def nbytes(self) -> int:
        """Of what a joiner gets, roughly. Any thread may ask."""
        members = members_of(self.optimizer)
        statistics = [value for each in members for own in list(each.state.values()) for value in list(own.values())]
        tensors = [*self.shared_weights.values(), *self.strategy_state.values(), *plain_tensors(statistics)]
        return sum(tensor.nbytes for tensor in tensors)

    def count_groups(self) -> int:
        """With any that the program has given to an inner optimizer behind our back."""
        with self._schedule_lock:
            return sum(len(member.param_groups) for member in members_of(self.optimizer))

    def arguments_in_force(self) -> Overrides:
        """Of each group, also of those that were added."""
        first = [*self.arguments, *self._added_arguments]
        return merged(first, self.overrides[: len(first)])

    def hyperparameters(self) -> list[dict[str, Any]]:
        return [
            {key: value for key, value in group.items() if key not in LOCAL_OPTIONS and is_plain(value)}
            for group in self.groups
        ]

    def terms(self) -> Terms:
        """What other peers must have in common with this one, the likeliest mistakes first."""
        order = plain_name(" ".join(self.backward_order))
        # Peers may hold buffers in any precision up to fp32.
        buffers = {name: TensorDescriptor(buffer.shape, wide_dtype(buffer)) for name, buffer in self.buffers.items()}
        return [
            *optimizer_terms(self.optimizer),
            ("data", repr(self.position and self.position.description)),
            *self.schedule_terms(),
            *((f"parameter {plain_name(name)}", describe_tensor(t)) for name, t in self.shared_weights.items()),
            *((f"buffer {plain_name(name)}", describe_tensor(buffer)) for name, buffer in buffers.items()),
            *((f"frozen weight {name}", text) for name, text in self.frozen_terms().items()),
            ("the sizes of the parameter groups", str([len(group["params"]) for group in self.optimizer.param_groups])),
            (
                "the order of the model's parameters",
                xxhash.xxh3_64_hexdigest(order.encode()),
            ),
        ]

    def restart_from_shared_weights(self) -> None:
        super().restart_from_shared_weights()
        if self.iterates:
            self.iterates.restore()

    def schedule_terms(self) -> Terms:
        return self.schedule.terms() if self.schedule else [("the scheduler class", "None")]

    def step(self, max_grad_norm: float | None, take_step: Callable[[], object] | None = None) -> None:
        """`take_step` stands in for the optimizer's own."""
        if max_grad_norm is not None:
            clip_gradients(list(self.trained.values()), max_grad_norm)
        _thread.is_stepping, known = True, [(member, len(member.state)) for member in members_of(self.optimizer)]
        try:
            with leaving_out(self.optimizer, self.frozen_in_optimizer.values()):  # They may have gradients already.
                (take_step or self.optimizer.step)()
        except RuntimeError:  # A device that runs out of memory leaves new statistics half made.
            for member, count in known:
                for parameter in list(member.state)[count:]:
                    del member.state[parameter]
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
        """Most optimizers then make them anew. Those that made them at the start began with zeros."""
        statistics = [
            (member, weight, plain_tensors(own.values()))
            for member in members_of(self.optimizer)
            for weight, own in member.state.items()
        ]
        if not all_of_them and all_finite(tensor for *_, tensors in statistics for tensor in tensors):
            return
        for member, weight, tensors in statistics:
            if not all_of_them and all_finite(tensors):
                continue
            if self._begins_empty[id(member)]:
                del member.state[weight]
            else:
                for tensor in tensors:
                    tensor.zero_()

    def digest(self) -> bytes:
        """Names a state that no round has produced. Peers that start from equal states get the same one."""
        statistics = [
            value
            for parameter in (self.trained.values() if self.shared_weights is self.trained else ())
            for _, value in sorted(self.optimizer.state.get(parameter, {}).items(), key=lambda item: str(item[0]))
        ]
        rest = hash_tensors(
            [
                *plain_tensors(statistics),
                *self.strategy_state.values(),
                *([self.position.shared] if self.position else []),
            ]
        )
        if self.amendments != Amendments():
            rest += encode(self.amendments)
        return xxhash.xxh3_128_digest(self.epoch.to_bytes(8) + hash_tensors(self.shared_weights.values()) + rest)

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

    def set_unfreezings(self, wanted: Sequence[Unfreezing]) -> None:
        """Undo those of ours that differ, and make the rest. Those that would change nothing are left out."""
        pairs = zip(self.unfreezings, wanted, strict=False)
        common = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
        self.check_can_refreeze(common)
        while len(self.unfreezings) > common:
            self.refreeze()
        self.overrides = self.overrides[: len(self.groups)]
        self._added_arguments = self._added_arguments[: len(self.groups) - len(self.arguments)]
        if self.schedule:
            self.schedule.note_groups(self.overrides)
        for unfreezing in wanted[common:]:
            self.unfreeze(unfreezing, functools.partial(self._add_group, unfreezing))

    def _add_group(self, unfreezing: Unfreezing, number: int, names: list[str]) -> None:
        member = members_of(self.optimizer)[number]
        has_names = "param_names" in member.param_groups[0]
        params = [(name, self.frozen[name]) if has_names else self.frozen[name] for name in names]
        options = {each.name: like(member.defaults.get(each.name), each.value) for each in unfreezing.options}
        member.add_param_group({"params": params} | options)
        self._added_arguments = [*self._added_arguments, *arguments_of(member.param_groups[-1:])]
        note_groups(self.optimizer)
        schedule_free.train(member)
        if self.schedule:
            self.schedule.note_groups(self.overrides)

    def run_part(self) -> dict[str, Any]:
        """What the run has changed, as plain data. `restore_optimizer` takes it back."""
        parts = {
            "overrides": self.overrides,
            "amendments": msgspec.to_builtins(self.amendments),
            "plateaus": self.schedule.plateau_states() if self.schedule else [],
        }
        return {name: part for name, part in parts.items() if part}

    def restore_optimizer(self, state_dict: dict[str, Any], epoch: int, run: RunPart) -> None:
        """Load all of `state_dict`, or raise and change nothing. The parameters must be those of `run` already."""
        before = [(member, member.state, member.param_groups) for member in members_of(self.optimizer)]
        try:
            self.optimizer.load_state_dict(state_dict | {"state": repacked(state_dict["state"], self.optimizer)})
            self._move_schedule(epoch, run.overrides)
        except Exception:
            for member, state, groups in before:  # Loading replaces these, and leaves the old ones whole.
                member.state, member.param_groups = state, groups
            self._move_schedule(self.epoch, self.overrides)
            raise
        if self.schedule:
            self.schedule.restore_plateaus(run.plateaus)
        self.epoch, self.overrides, self.amendments = epoch, run.overrides, run.amendments

    def override(self, changes: Overrides) -> None:
        """Replace hyperparameters, as if the optimizer had been made with the new ones."""
        with self._schedule_lock:
            self.overrides = merged(self.overrides, changes)
            for group, new in zip(self.groups, changes, strict=True):
                group.update({name: like(group.get(name), value) for name, value in new.items()})
            self.take_scheduled_rates([place for place, new in enumerate(changes) if "lr" in new])

    def take_scheduled_rates(self, places: Container[int] | None = None) -> None:
        """For all groups, or for these. Whatever else replaying the schedule would reset stays as it is."""
        if self.schedule:
            kept = copy.deepcopy(self.hyperparameters())
            self.schedule.note_groups(self.overrides)
            self.schedule.jump_to(self.schedule.position)
            for place, (group, old) in enumerate(zip(self.groups, kept, strict=True)):
                group.update(old | ({"lr": group["lr"]} if places is None or place in places else {}))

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
            self.schedule.note_groups(overrides)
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
        state = unpacked(self.optimizer.state_dict()["state"])
        optimizer = flatten({"state": state, "param_groups": self.hyperparameters()}, tensors)
        roles = [TensorRole.PARAMETER] * len(self.shared_weights) + [TensorRole.UNSPECIFIED] * len(self.buffers)
        roles += [TensorRole.OPTIMIZER] * (len(tensors) - len(roles))
        keys = [*(name for name, _ in named), *range(len(named), len(tensors))]
        infos = [CompressionInfo.from_tensor(*details) for details in zip(tensors, keys, roles, strict=True)]
        metadata = {
            "epoch": self.epoch,
            "optimizer": optimizer,
            "precision": self.precision,
            "run": self.run_part(),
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
            self._restore_in_place(state_dict, epoch, RunPart.of(metadata.get("run", {})))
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

    def _restore_in_place(self, state_dict: dict[str, Any], epoch: int, run: RunPart) -> None:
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
        self.restore_optimizer(state_dict | {"state": state}, epoch, run)
        # Looked up anew, since some optimizers copy or cast what they load.
        copy_all([self.optimizer.state[weight][key] for weight, key, _ in later], [values for *_, values in later])

    def _shared_tensors(
        self, weights: Mapping[str, torch.Tensor] | None = None, buffers: Mapping[str, torch.Tensor] | None = None
    ) -> list[tuple[str, torch.Tensor]]:
        weights, buffers = weights or self.shared_weights, {**self.buffers, **(buffers or {})}
        position = [("the position in the data", self.position.shared)] if self.position else []
        return [*weights.items(), *buffers.items(), *self.strategy_state.items(), *position]
