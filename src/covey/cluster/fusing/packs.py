"""Parameters of one group, dtype and device, with their optimizer state, laid end to end."""

import copy
import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from covey.cluster.buckets.flat import Flat

State = Mapping[torch.Tensor, dict[str, Any]]


class Run(NamedTuple):
    """Neighbours whose state is alike, so that they can be stepped as the one tensor `weights`."""

    members: range
    weights: torch.Tensor
    state: dict[str, Any]
    shared_keys: frozenset[str]  # The entries that its members already hold as views of the columns.


class Column(NamedTuple):
    """One entry of every parameter's state: a value for each weight, or for each parameter, as a step count is."""

    buffer: torch.Tensor
    views: Sequence[torch.Tensor]
    is_scalar: bool


class Pack:
    """The state stays on the parameters, as views of the pack's columns, so there is one copy of it."""

    def __init__(self, parameters: Sequence[torch.Tensor], moves_weights: bool) -> None:
        # Neighbours that differ in length alone can be joined as they are, which spares a call into torch for each.
        self.parameters = parameters = sorted(parameters, key=lambda parameter: parameter.shape[1:])
        self._tails = [tuple(parameter.shape[1:]) for parameter in parameters]
        self._moves_weights, self._weights = moves_weights, Flat(parameters)
        self._addresses = [view.data_ptr() for view in self._weights.views]
        self._offsets = [0, *itertools.accumulate(parameter.numel() for parameter in parameters)]
        self._columns: dict[str, Column] = {}
        self.gather_weights()

    def gather_weights(self) -> bool:
        """Return False if a parameter no longer fits its place."""
        is_in_place = list(map(torch.Tensor.data_ptr, self.parameters)) == self._addresses
        if is_in_place and all(map(torch.Tensor.is_contiguous, self.parameters)):
            return True
        for parameter, view, address in zip(self.parameters, self._weights.views, self._addresses, strict=True):
            if _kind(parameter) != _kind(view) or not parameter.is_contiguous():
                return False
            if parameter.data_ptr() != address:
                view.copy_(parameter.detach())
                if self._moves_weights:
                    parameter.data = view
        return True

    def runs(self, state: State) -> Iterator[Run]:
        """Over the parameters that have a dense gradient and a state that fits the columns."""
        states = [state.get(parameter, {}) for parameter in self.parameters]
        gradients = [parameter.grad for parameter in self.parameters]
        forms = [self._form(index, own) for index, own in enumerate(states)]
        forms = [None if grad is None or grad.is_sparse else form for grad, form in zip(gradients, forms, strict=True)]
        counters = [column.buffer for column in self._columns.values() if column.is_scalar]
        if not all(counter.is_cpu for counter in counters):  # Comparing them would make the host wait for the device.
            return
        scalars = [counter.tolist() for counter in counters]
        start = 0
        for (form, *_), alike in itertools.groupby(zip(forms, *scalars, strict=True)):
            members = range(start, start := start + len(list(alike)))
            if form is not None:
                weights = self._weights.buffer[self._span(members)].detach().requires_grad_()  # Or some would skip it.
                weights.grad, first = self._joined_gradients(gradients, members), states[members[0]]
                joined = {key: self._joined(key, value, members) for key, value in first.items()}
                yield Run(members, weights, joined, frozenset(k for k, v in first.items() if torch.is_tensor(v)))

    def distribute(self, run: Run, state: State) -> None:
        """After a step, give the run's members their parts of it."""
        for key, value in run.state.items():
            if not (isinstance(value, torch.Tensor) and value.shape in ((), run.weights.shape)):
                for index in run.members:
                    state[self.parameters[index]][key] = copy.deepcopy(value)
                continue
            column = self._column(key, value)
            target = column.buffer[
                slice(run.members.start, run.members.stop) if column.is_scalar else self._span(run.members)
            ]
            if target.data_ptr() != value.data_ptr():
                target.copy_(value)
            for index in () if key in run.shared_keys else run.members:
                state[self.parameters[index]][key] = column.views[index]
        for index in () if self._moves_weights else run.members:
            self.parameters[index].detach().copy_(self._weights.views[index])

    def _form(self, index: int, state: dict[str, Any]) -> Hashable:
        """Move into the columns what is not there, as after a plain step. Return None if something cannot be."""
        form: list[Hashable] = []
        for key, value in state.items():
            column = self._columns.get(key)
            if column is not None and value is column.views[index]:
                form.append(key)
            elif isinstance(value, int | float | None):
                form.append((key, value))
            elif isinstance(value, torch.Tensor) and value.shape in ((), self.parameters[index].shape):
                view = self._column(key, value).views[index]
                if _kind(view) != _kind(value):
                    return None
                state[key] = view.copy_(value)
                form.append(key)
            else:
                return None
        return tuple(form)

    def _column(self, key: str, like: torch.Tensor) -> Column:
        if key not in self._columns and like.dim():
            buffer = like.new_zeros(self._offsets[-1])
            parts = buffer.tensor_split(self._offsets[1:-1])
            views = [part.view(parameter.shape) for part, parameter in zip(parts, self.parameters, strict=True)]
            self._columns[key] = Column(buffer, views, is_scalar=False)
        elif key not in self._columns:
            buffer = like.new_zeros(len(self.parameters))
            self._columns[key] = Column(buffer, [buffer[index] for index in range(len(buffer))], is_scalar=True)
        return self._columns[key]

    def _joined_gradients(self, gradients: list[Any], members: range) -> torch.Tensor:
        parts, start = [], members.start
        for _, alike in itertools.groupby(self._tails[members.start : members.stop]):
            parts.append(torch.cat(gradients[start : (start := start + len(list(alike)))]).flatten())
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    def _joined(self, key: str, value: object, members: range) -> object:
        if not isinstance(value, torch.Tensor):
            return value
        return value.clone() if self._columns[key].is_scalar else self._columns[key].buffer[self._span(members)]

    def _span(self, members: range) -> slice:
        return slice(self._offsets[members.start], self._offsets[members.stop])


def _kind(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.dtype, tensor.device
