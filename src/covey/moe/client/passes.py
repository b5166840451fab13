"""A forward or backward pass of one expert, as a call."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from covey.moe.client.calls import Call
from covey.moe.schema import Schema
from covey.moe.wire import SEEDS, Draws, Task, encode_tensors


class Signature(NamedTuple):
    inputs: Schema
    outputs: Schema
    is_random: bool = False

    @property
    def info(self) -> dict[str, Any]:
        inputs = self.inputs.tree
        return {"forward_schema": inputs, "outputs_schema": self.outputs.tree, "keyword_names": tuple(inputs[1])}

    def forward(self, uid: str, inputs: Sequence[torch.Tensor]) -> Call:
        encoded = encode_tensors(inputs, [descriptor.compression for descriptor in self.inputs.descriptors])
        # From torch's generator, so that the caller's seed and activation checkpointing act as on a local module.
        draws = Draws(int(torch.randint(SEEDS, (), device="cpu"))) if self.is_random else None
        return Call(uid, Task.FORWARD, encoded, self.outputs.descriptors, draws=draws)

    def backward(self, forward: Call, gradients: Sequence[torch.Tensor]) -> Call:
        """`gradients` has one for each output. The results are for the floating-point inputs alone."""
        outputs, floats = self.outputs.descriptors, self.outputs.differentiable()
        encoded = encode_tensors([gradients[i] for i in floats], [outputs[i].compression for i in floats])
        expected = [self.inputs.descriptors[index] for index in self.inputs.differentiable()]
        return Call(
            forward.uid, Task.BACKWARD, [*forward.tensors, *encoded], expected, forward.server, draws=forward.draws
        )

    def for_each_input(self, gradients: Sequence[torch.Tensor]) -> list[torch.Tensor | None]:
        found = dict(zip(self.inputs.differentiable(), gradients, strict=True))
        return list(map(found.get, range(len(self.inputs.descriptors))))


def anchor() -> torch.Tensor:
    """An input that needs a gradient, so that backward reaches the experts even if no real input does."""
    return torch.empty(0, requires_grad=True, device="cpu")
