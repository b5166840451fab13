"""The settings that all peers of a run must share, lest a mistyped learning rate pass for rounding drift."""

import numbers
from collections.abc import Iterator
from typing import Any

import torch

from covey.averaging.membership.terms import Terms
from covey.averaging.tensors.source import describe_tensor
from covey.compression import TensorDescriptor
from covey.optim.inner_optimizer import wide_dtype
from covey.optim.training_state import LOCAL_OPTIONS, TrainingState, plain_name

# Where a scheduler stands says nothing about the schedule.
_SCHEDULER_POSITION = frozenset({"last_epoch", "verbose", "T_cur", "T_i"})


def run_settings(state: TrainingState, strategy: str, **options: object) -> Terms:
    """List a peer's settings, the likeliest mistakes first."""
    groups = state.optimizer.param_groups
    terms = [
        ("the strategy", strategy),
        ("the optimizer class", type(state.optimizer).__name__),
        ("the number of parameter groups", str(len(groups))),
    ]
    for index, group in enumerate(groups):
        where = f" of parameter group {index}" if len(groups) > 1 else ""
        values = dict(group)
        values["lr"] = values.pop("initial_lr", values.get("lr"))
        terms += [(f"{key}{where}", _show(values[key])) for key in sorted(values) if key not in LOCAL_OPTIONS]
    terms += [
        (name, _show(value) if isinstance(value, numbers.Real) else repr(value)) for name, value in options.items()
    ]

    terms.append(("the scheduler class", type(state.schedule.scheduler).__name__ if state.schedule else "None"))
    if state.schedule:
        terms += _scheduler_settings("the scheduler's", state.schedule.scheduler.state_dict())

    terms += [(f"parameter {plain_name(name)}", describe_tensor(t)) for name, t in state.shared_weights.items()]
    for name, buffer in state.buffers.items():  # Peers may hold buffers in any precision up to fp32.
        terms.append(
            (f"buffer {plain_name(name)}", describe_tensor(TensorDescriptor(buffer.shape, wide_dtype(buffer))))
        )
    terms += [(f"frozen weight {name}", text) for name, text in state.frozen_terms().items()]
    return [*terms, ("the sizes of the parameter groups", str([len(group["params"]) for group in groups]))]


def _scheduler_settings(owner: str, state_dict: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for key, value in sorted(state_dict.items()):
        if key == "_schedulers":  # SequentialLR and ChainedScheduler.
            for index, part in enumerate(value):
                yield from _scheduler_settings(f"{owner} part {index}'s", part)
        elif key == "_milestones" or not (key.startswith("_") or key in _SCHEDULER_POSITION):
            yield f"{owner} {key.lstrip('_')}", _show(value)


def _show(value: Any) -> str:
    """Spell equal values alike, and leave out whatever differs between processes, such as addresses."""
    if value is None or isinstance(value, bool | str):
        return repr(value)
    if isinstance(value, torch.Tensor):
        return _show(value.tolist())
    if isinstance(value, numbers.Real):
        return repr(float(value)).removesuffix(".0")
    if isinstance(value, list | tuple):
        return f"({', '.join(map(_show, value))})"
    if isinstance(value, dict):
        return "{" + ", ".join(sorted(f"{_show(key)}: {_show(item)}" for key, item in value.items())) + "}"
    return type(value).__name__
