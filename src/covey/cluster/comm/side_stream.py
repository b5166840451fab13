"""A CUDA stream for work that a background thread starts. For CPU tensors there is nothing to do."""

import contextlib
from typing import Any

import torch


class SideStream:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None  # type: ignore[no-untyped-call]

    def follow(self) -> None:
        """Make it wait for what the calling thread has queued."""
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream(self._device))

    def active(self) -> contextlib.AbstractContextManager[Any]:
        return torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext()

    def rejoin(self) -> None:
        """Make the calling thread's stream wait for it."""
        if self._stream:
            torch.cuda.current_stream(self._device).wait_stream(self._stream)
