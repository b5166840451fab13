"""For a device without a backend of its own, such as Apple's: gloo moves copies on the host."""

from collections.abc import Sequence
from typing import Any

import torch

from covey.tensors.nested import map_tensors, tensors_in
from covey.tensors.transfer import copy_all, fetch


class Staged:
    """A call's `arguments` on the host. In all of a backend's methods but `send`, the first takes the result."""

    def __init__(self, operation: str, arguments: Sequence[Any]) -> None:
        is_first_read = operation in ("allreduce", "reduce", "broadcast", "send")
        inputs = tensors_in(arguments if is_first_read else arguments[1:])
        copies = dict(zip(map(id, inputs), fetch(inputs), strict=True))
        self.arguments = map_tensors(
            lambda tensor: copies[id(tensor)] if id(tensor) in copies else torch.empty_like(tensor, device="cpu"),
            arguments,
        )
        self._outputs = [] if operation == "send" else tensors_in(arguments[0])

    def wait(self) -> None:
        """Call it once gloo has finished."""
        if self._outputs:
            copy_all(self._outputs, tensors_in(self.arguments[0]))
