"""Bagua's methods of a tensor. A registered tensor carries the `BucketTensor` that stands for it in the core."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from covey.cluster import BucketTensor
from covey.cluster.buckets.flat import strides_of
from covey.cluster.comm.copies import LeftOutOfCopies
from covey.errors import ClusterError

Getter = Callable[[Tensor], Any]
Setter = Callable[[Tensor, Tensor], None]

_ATTRIBUTE = "_bagua_registration"


class Registration(BucketTensor, LeftOutOfCopies):
    """What travels is the *payload*: the owner, or what the user's closure finds from it, such as its gradient."""

    def __init__(self, name: str, owner: Tensor, find: Getter | None, replace: Setter | None) -> None:
        self.owner, self.find, self.replace = owner, find, replace
        payload = self.payload()
        # The owner gives the form where it can, so that a payload that gets replaced is not kept alive.
        is_alike = payload is None or _form(payload) == _form(owner)
        super().__init__(name, owner if is_alike else payload, self.payload, self.move_to)

    def payload(self) -> Any:
        return self.find(self.owner) if self.find else self.owner

    def move_to(self, view: Tensor) -> None:
        payload = self.payload()
        if payload is not None and payload.data_ptr() == view.data_ptr():
            return
        if self.replace:
            self.replace(self.owner, view)
        elif payload is not None:
            payload.data = view


def registration_of(tensor: Tensor) -> Registration:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"expected a tensor that ensure_bagua_tensor has registered, not a {type(tensor).__name__}")
    if not is_bagua_tensor(tensor):
        raise ClusterError(f"a tensor of shape {list(tensor.shape)} is not registered; call its ensure_bagua_tensor")
    registration: Registration = vars(tensor)[_ATTRIBUTE]
    return registration


def is_bagua_tensor(tensor: Tensor) -> bool:
    return vars(tensor).get(_ATTRIBUTE) is not None


def ensure_bagua_tensor(
    tensor: Tensor,
    name: str | None = None,
    module_name: str | None = None,
    getter_closure: Getter | None = None,
    setter_closure: Setter | None = None,
) -> Tensor:
    if setter_closure and not getter_closure:
        raise ValueError("setter_closure needs a getter_closure")
    known = vars(tensor).get(_ATTRIBUTE)
    if not (known and name in (None, known.name) and (known.find, known.replace) == (getter_closure, setter_closure)):
        vars(tensor)[_ATTRIBUTE] = Registration(name or "", tensor, getter_closure, setter_closure)
        vars(tensor).update(bagua_tensor_name=name or "", bagua_module_name=module_name)
    return tensor


def to_bagua_tensor(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Register another tensor on the same memory."""
    return ensure_bagua_tensor(tensor.detach(), *args, **kwargs)


def bagua_getter_closure(tensor: Tensor) -> Any:
    return registration_of(tensor).payload()


def bagua_setter_closure(owner: Tensor, tensor: Tensor) -> None:
    registration = registration_of(owner)
    if not registration.replace:
        raise ClusterError(f"tensor {registration.name} was registered without a setter_closure")
    registration.replace(owner, tensor)


def bagua_ensure_grad(tensor: Tensor) -> Tensor:
    if tensor.grad is None:
        tensor.grad = torch.zeros_like(tensor)
    return tensor


def bagua_set_storage(tensor: Tensor, storage: Any, storage_offset: int = 0) -> None:
    registration = registration_of(tensor)
    form = registration.tensor
    registration.move_to(form.new_empty(0).set_(storage, storage_offset, form.shape, strides_of(form)))


def bagua_mark_communication_ready(tensor: Tensor) -> None:
    with torch.no_grad():
        registration_of(tensor).mark_ready()


bagua_mark_communication_ready_without_synchronization = bagua_mark_communication_ready
bagua_backend_tensor = bagua_getter_closure


def check_contiguous(tensors: Sequence[Tensor]) -> bool:
    """Whether each begins in memory where the one before it ends."""
    return all(first.data_ptr() + first.nbytes == second.data_ptr() for first, second in itertools.pairwise(tensors))


def get_flattened_tensor(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors])


def _form(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device
