"""How a round shares a GPU with the training that goes on beside it."""

import contextlib
import functools
from collections.abc import Iterable, Iterator

import torch


def gpus_of(tensors: Iterable[torch.Tensor]) -> set[torch.device]:
    return {tensor.device for tensor in tensors if tensor.is_cuda}


def wait_for(gpus: Iterable[torch.device]) -> None:
    """Let the kernels that this thread has launched finish, since other streams would not wait for them."""
    for gpu in gpus:
        torch.cuda.current_stream(gpu).synchronize()


@contextlib.contextmanager
def on_side_streams(gpus: Iterable[torch.device]) -> Iterator[None]:
    """Run a block's kernels and copies beside the caller's, and wait for them at its end."""
    with contextlib.ExitStack() as stack:
        for gpu in gpus:
            stream = _side_stream(gpu)
            stack.enter_context(torch.cuda.stream(stream))
            stack.callback(stream.synchronize)
        yield


def pinned_memory(nbytes: int) -> memoryview:
    """Host memory that a GPU reads and writes directly, without the driver's extra copy."""
    return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True).numpy().data


@functools.cache  # One for each GPU, since torch caches freed memory for each stream apart.
def _side_stream(gpu: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(gpu)  # type: ignore[no-untyped-call]
