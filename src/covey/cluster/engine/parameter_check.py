"""Noticing that a model no longer has the parameters for which its buckets and hooks were made."""

import operator
from collections.abc import Iterable, Mapping

import torch
from torch import nn

from covey.cluster.replicas import trainable_parameters
from covey.errors import ClusterError

_ADVICE = "since the model was wrapped. Do that first, or wrap it again on all ranks"
_form_of = operator.attrgetter("dtype", "device")


class ParameterCheck:
    def __init__(self, module: nn.Module, shared: Mapping[str, torch.Tensor]) -> None:
        self._module, self._shared = module, shared  # Kept alive, so that their IDs stay theirs.
        self._trainable = {name: parameter for name, parameter in shared.items() if parameter.requires_grad}
        self._forms = list(map(_form_of, self._trainable.values()))
        self._held, self._known = set(map(id, self._trainable.values())), set(map(id, shared.values()))

    def check_forms(self) -> None:
        if list(map(_form_of, self._trainable.values())) == self._forms:
            return
        for (name, parameter), form in zip(self._trainable.items(), self._forms, strict=True):
            if _form_of(parameter) != form:
                raise ClusterError(f"parameter {name} has become {parameter.dtype} on {parameter.device} {_ADVICE}")

    def check_held(self, among: Iterable[torch.Tensor] | None = None) -> None:
        """Raise if each rank would train a parameter on its own. Registration hooks would miss a list's `insert`."""
        suspects = set(map(id, self._module.parameters() if among is None else among)) - self._held
        for name, parameter in trainable_parameters(self._module).items() if suspects else ():
            # `functional_call` puts plain tensors in the parameters' places.
            if id(parameter) not in suspects or not isinstance(parameter, nn.Parameter):
                continue
            if id(parameter) not in self._known:
                raise ClusterError(f"parameter {name} has been replaced or added {_ADVICE}")
            if parameter.grad is not None:
                raise ClusterError(
                    f"parameter {name} was thawed too late for its gradient to be exchanged. Thaw it on all ranks "
                    "after a backward pass, call the wrapped model and not its .module, and evaluate under no_grad"
                )
