"""What an expert needs because its tensors may lie on an accelerator, which runs late and can run out of memory."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from covey.tensors.devices import Events, accelerators_of, is_out_of_memory
from covey.tensors.transfer import to_device

_KERNEL_OPTIONS = "fused", "foreach", "capturable"


class StreamLock:
    """A reentrant lock that also orders its holders' kernels, whichever streams they use."""

    def __init__(self, tensors: Callable[[], Iterable[torch.Tensor]]) -> None:
        self._lock, self._tensors, self._released = threading.RLock(), tensors, Events()

    def acquire(self, blocking: bool = True, timeout: float = -1) -> bool:
        if not self._lock.acquire(blocking, timeout):
            return False
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self._lock.release)
            self._released.wait()
            on_failure.pop_all()
        return True

    def release(self) -> None:
        try:
            self._released = Events(accelerators_of(self._tensors()))
        finally:
            self._lock.release()

    __enter__ = acquire

    def __exit__(self, *_: object) -> None:
        self.release()


@contextlib.contextmanager
def undone_if_out_of_memory(optimizer: torch.optim.Optimizer, weights: Sequence[torch.Tensor]) -> Iterator[None]:
    """A step that runs out of memory stops between two weights, or with statistics that are half made."""
    stepped = [weight for weight in weights if weight.grad is not None]
    new = [weight for weight in stepped if not optimizer.state.get(weight)]
    needs_memory = new or not all(group.get("fused") for group in optimizer.param_groups)
    backups = [(weight, weight.detach().clone()) for weight in stepped if needs_memory and not weight.is_cpu]
    try:
        yield
    except RuntimeError as error:
        if is_out_of_memory(error):
            for weight, backup in backups:
                weight.detach().copy_(backup)
            for weight in new:
                optimizer.state.pop(weight, None)
        raise


def placed_like(value: Any, like: Any) -> Any:
    """On the device of `like`. torch's `load_state_dict` would wait for the device at every tensor that is not."""
    if not (torch.is_tensor(value) and torch.is_tensor(like)) or like.is_cpu or value.layout != torch.strided:
        return value
    are_floats = value.is_floating_point() and like.is_floating_point()
    return to_device(value.to(like.dtype) if are_floats else value, like.device)  # The device may lack float64.


def placed_for(optimizer: torch.optim.Optimizer, state: Mapping[str, Any]) -> dict[str, Any]:
    """A saved state, for this optimizer's devices. The kernels that its old device used may not exist on them."""
    groups, statistics = [], dict(state["state"])
    if len(state["param_groups"]) != len(optimizer.param_groups):
        raise ValueError("its optimizer has another number of parameter groups")
    for ours, theirs in zip(optimizer.param_groups, state["param_groups"], strict=True):
        groups.append(theirs | {key: ours[key] for key in _KERNEL_OPTIONS if key in ours})
        counts_on_host = not (ours.get("fused") or ours.get("capturable"))
        for weight, index in zip(ours["params"], theirs["params"], strict=False):
            if index in statistics:
                step = None if counts_on_host else weight.new_empty(0, dtype=torch.float32)
                own = statistics[index].items()
                statistics[index] = {key: placed_like(value, step if key == "step" else weight) for key, value in own}
    return {**state, "state": statistics, "param_groups": groups}
