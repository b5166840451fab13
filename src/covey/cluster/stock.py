"""Noticing that a model no longer has the parameters for which its buckets and hooks were made."""

import operator
from collections.abc import Mapping

import torch
from torch import nn

from covey.cluster.replicas import trainable_parameters
from covey.errors import ClusterError

_ADVICE = "since the model was wrapped. Do that first, or wrap it again on all ranks"
_form_of = operator.attrgetter("dtype", "device")


class Stock:
    def __init__(self, module: nn.Module, shared: Mapping[str, torch.Tensor]) -> None:
        self._module, self._shared = module, shared
        self._trainable = {name: parameter for name, parameter in shared.items() if parameter.requires_grad}
        self._forms = list(map(_form_of, self._trainable.values()))
        self._unvisited: list[str] = []

    def check_forms(self) -> None:
        if list(map(_form_of, self._trainable.values())) == self._forms:
            return
        for (name, parameter), form in zip(self._trainable.items(), self._forms, strict=True):
            if _form_of(parameter) != form:
                raise ClusterError(f"parameter {name} has become {parameter.dtype} on {parameter.device} {_ADVICE}")

    def check_replacements(self, unvisited: list[str]) -> None:
        """A replaced parameter looks unused, so the module need be searched only when those change."""
        if unvisited and unvisited != self._unvisited:
            known = set(map(id, self._shared.values()))
            for name, parameter in trainable_parameters(self._module).items():
                if id(parameter) not in known:
                    raise ClusterError(f"parameter {name} has been replaced or added {_ADVICE}")
            self._unvisited = unvisited
