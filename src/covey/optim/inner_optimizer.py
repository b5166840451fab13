"""Makes the optimizer that takes the steps, on the model's parameters or on fp32 copies of them."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

Params = Iterable[torch.Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, torch.Tensor]]
OptimizerSpec = torch.optim.Optimizer | Callable[..., torch.optim.Optimizer]


def wide_dtype(tensor: torch.Tensor) -> torch.dtype:
    """fp32 for narrower floats, in which small updates would vanish."""
    return torch.float32 if tensor.is_floating_point() and tensor.itemsize < 4 else tensor.dtype


def is_sharded(tensor: object) -> bool:
    """Whether it is a DTensor. Importing that class would slow every peer's start."""
    return hasattr(tensor, "device_mesh")


def local_part(tensor: Any) -> torch.Tensor:
    """A view of the values that this process holds."""
    return tensor.detach().to_local() if is_sharded(tensor) else tensor.detach()  # type: ignore[no-any-return]


def wide_copy(weight: torch.Tensor) -> torch.Tensor:
    return weight.detach().to("cpu", wide_dtype(weight), memory_format=torch.contiguous_format, copy=True)


def listed(params: Params | None) -> Params | None:
    """Generators can be read only once, and parameters are looked at before the optimizer gets them."""
    items: Any = list(params) if isinstance(params, Iterator) else params
    for group in items if isinstance(items, list | tuple) else ():
        if isinstance(group, dict) and isinstance(group.get("params"), Iterator):
            group["params"] = list(group["params"])
    return items  # type: ignore[no-any-return]


def has_narrow_weights(params: Params | None, model: torch.nn.Module | None) -> bool:
    """Whether any trained parameter has fewer bits than fp32. `params` must be `listed`."""
    return _holds_narrow(model.parameters() if params is None and isinstance(model, torch.nn.Module) else params)


def _holds_narrow(item: object) -> bool:
    if isinstance(item, torch.Tensor):
        return item.requires_grad and wide_dtype(item) != item.dtype
    if isinstance(item, dict):
        return _holds_narrow(item.get("params"))
    return isinstance(item, Iterable) and not isinstance(item, str) and any(map(_holds_narrow, item))


def offload_to_cpu(optimizer: torch.optim.Optimizer, parameters: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Point an optimizer at copies on the CPU, and return those."""
    copies = {id(parameter): wide_copy(parameter).requires_grad_() for parameter in parameters.values()}
    state_dict = optimizer.state_dict() if optimizer.state else None
    for group in optimizer.param_groups:
        group["params"] = [copies.get(id(parameter), parameter) for parameter in group["params"]]
    if state_dict:  # Adagrad makes its state at once. Loading moves and casts it.
        optimizer.load_state_dict(state_dict)
    return {name: copies[id(parameter)] for name, parameter in parameters.items()}


def build_optimizer(spec: OptimizerSpec, params: Params | None, model: torch.nn.Module | None) -> torch.optim.Optimizer:
    if model is not None and not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not a {type(model).__name__}")
    if isinstance(spec, torch.optim.Optimizer):
        if params is not None:
            raise ValueError("params goes with an optimizer factory; an optimizer instance has its parameters already")
        return spec
    if not callable(spec):
        raise TypeError(f"optimizer must be a torch optimizer or a function that makes one, not {spec!r}")
    if params is None and model is None:
        raise ValueError("an optimizer factory needs params= or model=")
    if params is None and model is not None:
        params = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = spec(params)
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"the optimizer factory returned a {type(optimizer).__name__}, not a torch optimizer")
    return optimizer
