"""A model's tensors as a run sees them: which are trained and which frozen, their copies, and the buffers."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import msgspec
import torch

from covey.averaging.arguments import is_expanded
from covey.averaging.state.snapshots import spooled_copies
from covey.averaging.tensors.source import describe_tensor
from covey.checkpoint.format import EXTRA_TENSOR
from covey.compression.raw import hash_tensors
from covey.errors import StateError
from covey.optim.training.chain import members_of, note_groups
from covey.optim.training.edits import Edits
from covey.optim.training.inner_optimizer import offload_to_cpu, sparse_parameters
from covey.run.changes import Unfreezing
from covey.tensors.copies import wide_copy
from covey.tensors.kinds import is_sharded
from covey.tensors.names import plain_name
from covey.tensors.transfer import copy_all, fetch
from covey.utils.progress_bar import with_progress

_EMBEDDINGS = torch.nn.Embedding, torch.nn.EmbeddingBag


class _Unfrozen(NamedTuple):
    """What it takes to undo an `Unfreezing`."""

    unfreezing: Unfreezing
    values: dict[str, torch.Tensor | None]  # As they were while frozen, if this process has them.
    has_group: bool


class Weights:
    """`parameters` are the optimizer's that need gradients; all others, the model's too, are `frozen`.

    The optimizer steps `trained`: those parameters, or their offloaded copies. Peers hold `shared_weights` in
    common: the trained ones, or with local steps a further copy. Other threads read these dicts, so they are replaced
    and never changed.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        model: torch.nn.Module,
        extra_tensors: Sequence[torch.Tensor],
        *,
        offload: bool,
    ) -> None:
        self.optimizer, self.model, self._is_offloaded = optimizer, model, offload
        self.keeps_frozen_values = True  # A site's ranks get them from their leader.
        self._extra_tensors = _check_extra_tensors(extra_tensors)
        self._unfrozen: list[_Unfrozen] = []
        self.ever_unfrozen: set[str] = set()

        named = {id(parameter): (name, parameter) for name, parameter in model.named_parameters()}
        self._places = {name: place for place, (name, _) in enumerate(named.values())}
        self.parameters: dict[str, torch.Tensor] = {}
        self.frozen: dict[str, torch.Tensor] = {}
        parameters = {id(p): p for group in optimizer.param_groups for p in group["params"]}
        for index, parameter in enumerate(parameters.values()):
            name, _ = named.pop(id(parameter), (f"#{index}", parameter))
            (self.parameters if parameter.requires_grad else self.frozen)[name] = parameter
        self.frozen.update(named.values())
        self.first_frozen = self.frozen
        if not self.parameters:
            raise ValueError("none of the optimizer's parameters requires a gradient, so there is nothing to train")
        self.trained = self.shared_weights = offload_to_cpu(optimizer, self.parameters) if offload else self.parameters
        self.edits = Edits()
        self._note_parameters()

        # Buffers outside the state dict are caches, which may change size or differ between peers.
        # Sparse and expanded ones cannot be written in place, so they are taken for constants.
        saved = set(map(plain_name, model.state_dict(keep_vars=True)))
        self._buffer_names = [
            name
            for name, buffer in model.named_buffers()
            if plain_name(name) in saved and buffer.layout == torch.strided and not is_expanded(buffer)
        ]

    @property
    def buffers(self) -> dict[str, torch.Tensor]:
        """Looked up each time, since modules may replace a buffer in place of updating it."""
        buffers = {name: self.model.get_buffer(name) for name in self._buffer_names}
        own = {id(buffer) for buffer in buffers.values()}
        return buffers | {
            name: tensor.detach() for name, tensor in self._extra_tensors.items() if id(tensor) not in own
        }

    @property
    def unfreezings(self) -> tuple[Unfreezing, ...]:
        return tuple(unfrozen.unfreezing for unfrozen in self._unfrozen)

    @property
    def precision(self) -> list[str]:
        return sorted({str(weight.dtype) for weight in self.trained.values()})

    def check_not_sharded(self) -> None:
        if any(map(is_sharded, self.parameters.values())):
            raise ValueError(
                "sharded parameters need Optimizer(process_group=...), with an optimizer factory that uses its argument"
            )

    def frozen_terms(self, unfreezings: Sequence[Unfreezing] | None = None) -> dict[str, str]:
        """Frozen weights are neither sent nor saved, only compared. It can also tell them for other `unfreezings`."""
        frozen = self.frozen
        if unfreezings is not None:
            kept = {
                name: values for each in self._unfrozen for name, values in each.values.items() if values is not None
            }
            trained = self.names_in(*unfreezings)
            frozen = {name: kept.get(name, tensor) for name, tensor in self.first_frozen.items() if name not in trained}
        return {
            plain_name(name): f"{describe_tensor(tensor)} with hash {hash_tensors([tensor]).hex()[:16]}"
            for name, tensor in with_progress("Hashing the frozen weights", frozen)
        }

    def names_in(self, *unfreezings: Unfreezing) -> dict[str, torch.Tensor]:
        frozen, places = list(self.first_frozen.items()), [place for each in unfreezings for place in each.places]
        if max(places, default=-1) >= len(frozen):
            raise ValueError("it has unfrozen a parameter that was not frozen here when the Optimizer was made")
        return dict(frozen[place] for place in places)

    def modules_with_state(self) -> dict[str, torch.nn.Module]:
        return {
            plain_name(f"{name}._extra_state".lstrip(".")): module
            for name, module in self.model.named_modules()
            if type(module).get_extra_state is not torch.nn.Module.get_extra_state
        }

    def set_shared_weights_apart(self, are_apart: bool) -> None:
        """Local steps need a copy that they leave alone."""
        if not are_apart:
            self.shared_weights = self.trained
        elif self.shared_weights is self.trained:
            self.shared_weights = _wide_copies(self.trained)

    def update_model(self) -> None:
        _copy(self.trained, self.parameters)
        self.edits.note_own_change()

    def take_model_weights(self) -> None:
        _copy(self.parameters, self.trained)
        _copy(self.trained, self.shared_weights)

    def restart_from_shared_weights(self) -> None:
        _copy(self.shared_weights, self.trained)
        self.update_model()

    def take_model_gradients(self, loss_scale: float = 1.0) -> None:
        if self.trained is not self.parameters:
            own = {name: self.parameters[name].grad for name in self.trained}
            arriving = fetch(g.to_dense() for name, g in own.items() if g is not None and name not in self.sparse)
            for name, weight in self.trained.items():
                if (gradient := own[name]) is None or name in self.sparse:
                    weight.grad = None if gradient is None else gradient.to(weight.device, weight.dtype, copy=True)
                else:
                    weight.grad = torch.empty_like(weight).copy_(next(arriving))
        for weight in self.trained.values() if loss_scale != 1 else ():
            if weight.grad is not None:
                weight.grad.div_(loss_scale)

    def unfreeze(self, unfreezing: Unfreezing, add_group: Callable[[int, list[str]], None]) -> None:
        """Those that train already are left out. `add_group` gives the named ones to one of the optimizers."""
        member, places = unfreezing.optimizer, {name: place for place, name in enumerate(self.first_frozen)}
        added = {
            name: parameter
            for name, parameter in self.names_in(unfreezing).items()
            if name in self.frozen and (member is not None or name in self.frozen_in_optimizer)
        }
        if not added:
            return
        values: dict[str, torch.Tensor | None] = dict.fromkeys(added)
        if self.keeps_frozen_values:
            copies = spooled_copies(list(added.values()))
            digest = hash_tensors(copies)
            if unfreezing.digest in (b"", digest):  # The program may have loaded trained weights before the state.
                values, unfreezing = (
                    dict(zip(added, copies, strict=True)),
                    msgspec.structs.replace(unfreezing, digest=digest),
                )
        new = [name for name in added if name not in self.frozen_in_optimizer]
        if new and member is not None:
            add_group(member, new)
        for parameter in added.values():
            parameter.requires_grad_(True).grad = None
        trained = offload_to_cpu(self.optimizer, added) if self._is_offloaded else added
        shared = trained if self.shared_weights is self.trained else _wide_copies(trained)
        unfreezing = msgspec.structs.replace(unfreezing, places=tuple(places[name] for name in added))
        self.ever_unfrozen |= added.keys()
        self._unfrozen.append(_Unfrozen(unfreezing, values, bool(new)))
        self._replace(self.parameters | added, self.trained | trained, self.shared_weights | shared)

    def check_can_refreeze(self, count: int) -> None:
        """All but the first `count` unfreezings."""
        for name, values in (item for unfrozen in self._unfrozen[count:] for item in unfrozen.values.items()):
            if values is None and self.keeps_frozen_values:
                raise StateError(
                    f"the run has returned to before parameter {name} was unfrozen, and this peer never had its frozen "
                    "values. Start again with the run's first weights, and load a checkpoint only after that"
                )

    @torch.no_grad()
    def refreeze(self) -> None:
        """Undo the last unfreezing."""
        unfreezing, values, has_group = self._unfrozen.pop()
        originals = {id(self.trained[name]): self.parameters[name] for name in values}
        for name, frozen in values.items():
            self.optimizer.state.pop(self.trained[name], None)
            self.parameters[name].requires_grad_(False).grad = None
            if frozen is not None:
                copy_all([self.parameters[name]], [frozen])
        if has_group:
            members_of(self.optimizer)[unfreezing.optimizer or 0].param_groups.pop()
            note_groups(self.optimizer)
        for group in self.optimizer.param_groups:
            group["params"] = [originals.get(id(weight), weight) for weight in group["params"]]
        kinds = self.parameters, self.trained, self.shared_weights
        self._replace(*({name: tensor for name, tensor in kind.items() if name not in values} for kind in kinds))

    def _replace(
        self, parameters: dict[str, torch.Tensor], trained: dict[str, torch.Tensor], shared: dict[str, torch.Tensor]
    ) -> None:
        trained = trained if self._is_offloaded else parameters
        shared = trained if self.shared_weights is self.trained else shared
        self.parameters, self.trained, self.shared_weights = parameters, trained, shared
        self.frozen = {name: parameter for name, parameter in self.first_frozen.items() if name not in parameters}
        self._note_parameters()

    def _note_parameters(self) -> None:
        # As backward passes usually reach them. An optimizer's groups say little about that.
        self.backward_order = sorted(self.parameters, key=lambda name: self._places.get(name, len(self._places)))[::-1]
        grouped = {id(parameter) for group in self.optimizer.param_groups for parameter in group["params"]}
        self.frozen_in_optimizer = {name: weight for name, weight in self.frozen.items() if id(weight) in grouped}
        sparse = set(map(id, sparse_parameters(self.optimizer)))
        self.sparse = {name for name, weight in self.trained.items() if id(weight) in sparse}
        # An embedding with `max_norm` rescales rows in its forward pass, other ones on each peer.
        rescaled = {id(m.weight) for m in self.model.modules() if isinstance(m, _EMBEDDINGS) and m.max_norm}
        self.edits.watch(weight for weight in self.parameters.values() if id(weight) not in rescaled)


def _wide_copies(weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return dict(zip(weights, map(wide_copy, fetch(weights.values())), strict=True))


def _copy(sources: dict[str, torch.Tensor], targets: dict[str, torch.Tensor]) -> None:
    if targets is not sources:
        copy_all(targets.values(), [sources[name] for name in targets])


def _check_extra_tensors(tensors: Sequence[torch.Tensor]) -> dict[str, torch.Tensor]:
    if isinstance(tensors, torch.Tensor):
        raise TypeError("extra_tensors must be a list of tensors, not one tensor")
    named = {f"{EXTRA_TENSOR} {index}": tensor for index, tensor in enumerate(tensors)}
    for name, tensor in named.items():
        if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided or is_expanded(tensor):
            raise ValueError(f"{name} must be a dense tensor that can be written in place")
    return named
