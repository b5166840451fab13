"""Numbers from a device, without waiting for it."""

import collections
from collections.abc import Callable
from typing import Any

import torch


class Readings:
    """Copies small tensors to the host behind the device's queued work, and delivers them in order as they arrive."""

    def __init__(self) -> None:
        self._pending = collections.deque[tuple[torch.Tensor, torch.Event | None, Callable[[Any], None]]]()

    def read(self, tensor: torch.Tensor, then: Callable[[Any], None]) -> None:
        """`then` gets `tensor.tolist()`, in this call or a later one."""
        copy, arrival = tensor.detach().to("cpu", non_blocking=True), None
        if not tensor.is_cpu:
            arrival = torch.accelerator.current_stream(tensor.device).record_event()
        self._pending.append((copy, arrival, then))
        self.deliver()

    def deliver(self, *, wait: bool = False) -> None:
        """Deliver what has arrived, or with `wait` everything."""
        while self._pending:
            copy, arrival, then = self._pending[0]
            if arrival is not None and not arrival.query():
                if not wait:
                    return
                arrival.synchronize()
            self._pending.popleft()
            then(copy.tolist())
