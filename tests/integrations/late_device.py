"""Enough of a device, on the CPU, to see whether the integrations wait for it."""

import contextlib
import sys
from pathlib import Path
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

import covey.integrations

_OURS = (str(Path(covey.integrations.__file__).parent), str(Path(__file__).parent))
_READS = {"item", "tolist", "cpu", "numpy", "__bool__", "__int__", "__index__", "__float__"}


class _OnDevice(torch.Tensor):
    """So is whatever is computed from one."""

    is_cpu = False


class _Device(TorchFunctionMode):
    """A move to a `torch.device` puts a tensor on it. A copy back holds NaN until somebody waits."""

    def __init__(self):
        super().__init__()
        self.waits, self._queued = [], []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, kwargs or {}
        is_on_device = bool(args) and isinstance(args[0], _OnDevice)
        if name == "to" and is_on_device and args[1:] == ("cpu",) and kwargs.get("non_blocking"):
            source = args[0].as_subclass(torch.Tensor)
            self._queued.append((copy := torch.full_like(source, torch.nan), source))
            return copy
        if is_on_device and name in _READS and sys._getframe(1).f_code.co_filename.startswith(_OURS):
            self.waits.append(name)
        result = function(*args, **kwargs)
        is_a_move = name == "to" and not isinstance(args[0], torch.nn.Parameter) and torch.device("cpu") in args[1:2]
        return result.as_subclass(_OnDevice) if is_a_move else result

    def record_event(self):
        return self

    def query(self):
        return not self._queued

    def synchronize(self):
        self.waits.append("synchronize")
        while self._queued:
            torch.Tensor.copy_(*self._queued.pop())


@contextlib.contextmanager
def late_device():
    """Yield the list of the waits so far."""
    with _Device() as device, mock.patch("torch.accelerator.current_stream", return_value=device):
        yield device.waits
