"""Everything that makes one peer's training the same as another's: weights, buffers, optimizer and schedule."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import xxhash

from covey.averaging.arguments import is_expanded
from covey.averaging.reduction import is_finite
from covey.averaging.snapshots import copy_to_cpu
from covey.compression.raw import to_bytes
from covey.errors import LimitError, StateError
from covey.optim.schedule import Schedule, SchedulerSpec
from covey.utils.serialization import pack
from covey.utils.text import describe, printable

Params = Iterable[torch.Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, torch.Tensor]]
OptimizerSpec = torch.optim.Optimizer | Callable[..., torch.optim.Optimizer]

# These choose a kernel or name things, and change no result beyond rounding. Each peer keeps its own.
LOCAL_OPTIONS = frozenset({"params", "param_names", "foreach", "fused", "capturable", "differentiable"})


def hash_tensors(tensors: Iterable[torch.Tensor]) -> bytes:
    digest = xxhash.xxh3_128()
    for tensor in tensors:
        digest.update(to_bytes(tensor))
    return digest.digest()


class TrainingState:
    """`trained` are the optimizer's parameters that need gradients; all others, the model's too, are `frozen`."""

    def __init__(
        self,
        optimizer: OptimizerSpec,
        params: Params | None = None,
        scheduler: SchedulerSpec | None = None,
        model: torch.nn.Module | None = None,
    ) -> None:
        self.optimizer = _build_optimizer(optimizer, params, model)
        if isinstance(self.optimizer, torch.optim.LBFGS | torch.optim.SparseAdam):
            raise ValueError(f"{type(self.optimizer).__name__} cannot step on one dense, averaged gradient")
        self.schedule = None if scheduler is None else Schedule(scheduler, self.optimizer)
        self.epoch = 0
        self._model = model = torch.nn.Module() if model is None else model

        named = {id(parameter): (name, parameter) for name, parameter in model.named_parameters()}
        self.trained: dict[str, torch.Tensor] = {}
        self.frozen: dict[str, torch.Tensor] = {}
        parameters = {id(p): p for group in self.optimizer.param_groups for p in group["params"]}
        for index, parameter in enumerate(parameters.values()):
            name, _ = named.pop(id(parameter), (f"#{index}", parameter))
            (self.trained if parameter.requires_grad else self.frozen)[name] = parameter
        self._frozen_in_optimizer = dict(self.frozen)
        self.frozen.update(named.values())
        if not self.trained:
            raise ValueError("none of the optimizer's parameters requires a gradient, so there is nothing to train")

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
        return {name: self._model.get_buffer(name) for name in self._buffer_names}

    def fingerprint(self) -> bytes:
        return hash_tensors(self.trained.values())

    def origin(self) -> bytes:
        """A history for a state that no round has produced. Peers that start from equal states get the same one."""
        statistics = [
            value
            for parameter in self.trained.values()
            for _, value in sorted(self.optimizer.state.get(parameter, {}).items(), key=lambda item: str(item[0]))
            if isinstance(value, torch.Tensor)
        ]
        return xxhash.xxh3_128_digest(self.epoch.to_bytes(8) + self.fingerprint() + hash_tensors(statistics))

    def check_still_frozen(self) -> None:
        for name, parameter in self._frozen_in_optimizer.items():
            if parameter.grad is not None:
                raise RuntimeError(
                    f"parameter {name} was frozen when the run began but has a gradient now, which peers would not "
                    "share; leave it trainable from the start, with a learning rate of 0 until its time comes"
                )

    def advance(self) -> None:
        self.epoch += 1
        if self.schedule:
            self.schedule.step()

    def restore_optimizer(self, state_dict: dict[str, Any], epoch: int) -> None:
        """Load all of `state_dict`, or raise and change nothing."""
        optimizer = self.optimizer
        before = optimizer.state, optimizer.param_groups
        try:
            optimizer.load_state_dict(state_dict)
            self._move_schedule(epoch)
        except Exception:
            optimizer.state, optimizer.param_groups = before  # Loading replaces these, and leaves the old ones whole.
            self._move_schedule(self.epoch)
            raise
        self.epoch = epoch

    def _keep_precision(self, state_dict: dict[str, Any]) -> None:
        """torch casts statistics to their parameter's dtype, so we would step unlike the donor."""
        for group, saved in zip(self.optimizer.param_groups, state_dict["param_groups"], strict=True):
            for parameter, index in zip(group["params"], saved["params"], strict=True):
                for key, value in state_dict["state"].get(index, {}).items():
                    cast = self.optimizer.state[parameter].get(key)
                    if torch.is_tensor(value) and torch.is_tensor(cast) and value.itemsize > cast.itemsize:
                        self.optimizer.state[parameter][key] = value.to(cast.device, copy=True)

    def _move_schedule(self, epoch: int) -> None:
        """The optimizer's own hyperparameters stay, since someone may have set them by hand."""
        if self.schedule:
            current = [dict(group) for group in self.optimizer.param_groups]
            self.schedule.jump_to(epoch)
            for group, values in zip(self.optimizer.param_groups, current, strict=True):
                group.update(values)

    def export(self) -> tuple[dict[str, Any], list[torch.Tensor]]:
        """Copy the state, without the frozen weights, as plain data and CPU tensors."""
        tensors = [*self.trained.values(), *self.buffers.values()]
        state_dict = self.optimizer.state_dict()
        groups = [
            {key: value for key, value in group.items() if key not in LOCAL_OPTIONS and _is_plain(value)}
            for group in state_dict["param_groups"]
        ]
        optimizer = _flatten({"state": state_dict["state"], "param_groups": groups}, tensors)
        return {"epoch": self.epoch, "optimizer": optimizer}, [copy_to_cpu(tensor) for tensor in tensors]

    def load(self, metadata: Any, tensors: Sequence[torch.Tensor]) -> None:
        """Take a state that `export` made on another peer. If it does not fit, raise and change nothing."""
        targets = [*self.trained.items(), *self.buffers.items()]
        try:
            for (name, target), source in zip(targets, tensors[: len(targets)], strict=True):
                if (source.shape, source.dtype) != (target.shape, target.dtype):
                    raise ValueError(f"{name} is {source.dtype}{list(source.shape)} there")
                if name in self.trained and not is_finite(source):
                    raise ValueError(f"{name} holds NaN or infinity there")
            epoch, state_dict = metadata["epoch"], _unflatten(metadata["optimizer"], tensors)
            if not isinstance(epoch, int) or epoch < 0:
                raise ValueError("its epoch is not a count")
            groups = zip(self.optimizer.state_dict()["param_groups"], state_dict["param_groups"], strict=True)
            state_dict["param_groups"] = [ours | theirs for ours, theirs in groups]
            self.restore_optimizer(state_dict, epoch)
        except (ValueError, TypeError, LookupError, AttributeError, RuntimeError) as error:
            raise StateError(f"the donor's state does not fit this model: {printable(describe(error), 300)}") from error
        self._keep_precision(state_dict)
        with torch.no_grad():
            for (_, target), source in zip(targets, tensors, strict=False):
                target.copy_(source)


def _build_optimizer(
    spec: OptimizerSpec, params: Params | None, model: torch.nn.Module | None
) -> torch.optim.Optimizer:
    if model is not None and not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not a {type(model).__name__}")
    if isinstance(spec, torch.optim.Optimizer):
        if params is not None:
            raise ValueError("params goes with an optimizer factory; an optimizer instance has its parameters already")
        return spec
    if not callable(spec):
        raise TypeError(f"optimizer must be a torch optimizer or a function that makes one, not {spec!r}")
    if params is None and model is None:
        raise ValueError("an optimizer factory needs params= or model=")
    if params is None and model is not None:
        params = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = spec(params)
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"the optimizer factory returned a {type(optimizer).__name__}, not a torch optimizer")
    return optimizer


def _is_plain(value: Any) -> bool:
    """Whether a hyperparameter can be sent. Each peer keeps its own functions and other objects."""
    try:
        pack(_flatten(value, []))
    except (TypeError, LimitError):
        return False
    return True


def _flatten(value: Any, tensors: list[torch.Tensor]) -> Any:
    """Move a nested value's tensors to the end of `tensors`. Tuples get a tag, to tell them from references."""
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return ("tensor", len(tensors) - 1)
    if isinstance(value, dict):
        return {key: _flatten(item, tensors) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_flatten(item, tensors) for item in value]
        return items if isinstance(value, list) else ("tuple", items)
    return value


def _unflatten(value: Any, tensors: Sequence[torch.Tensor]) -> Any:
    if isinstance(value, dict):
        return {key: _unflatten(item, tensors) for key, item in value.items()}
    if isinstance(value, list):
        return [_unflatten(item, tensors) for item in value]
    if isinstance(value, tuple):
        tag, content = value
        return tensors[content] if tag == "tensor" else tuple(_unflatten(content, tensors))
    return value
