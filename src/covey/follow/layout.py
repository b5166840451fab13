"""How named tensors lie in a release's bytes, and whether a follower's model can take them."""

import collections
import math
from collections.abc import Iterator, Mapping
from typing import Annotated, NamedTuple, Self

import msgspec
import torch

from covey.averaging.arguments import is_expanded
from covey.checkpoint.export import Export, Packaging
from covey.compression.raw import from_bytes, hash_tensors, parse_dtype
from covey.errors import MismatchError, ProtocolError
from covey.follow.messages import Edition, Manifest
from covey.net.frames import Count, Name, decode, encode
from covey.tensors.kinds import is_sharded
from covey.tensors.names import plain_name
from covey.tensors.transfer import copy_all, fetch
from covey.utils.spool import Spool
from covey.utils.text import printable

_ALIGNMENT, _SAMPLED_VALUES = 64, 1024


class Described(msgspec.Struct, array_like=True, frozen=True):
    name: Name
    dtype: Name
    shape: Annotated[tuple[Count, ...], msgspec.Meta(max_length=64)]
    sample: bytes = b""  # Of a frozen tensor, which does not travel: a hash of some of its values.

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * parse_dtype(self.dtype).itemsize


class Description(msgspec.Struct, array_like=True):
    tensors: list[Described]
    frozen: list[Described]
    packaging: Packaging

    @classmethod
    def of(cls, manifest: Manifest) -> Self:
        description: Self = decode(manifest.description, cls)
        if sum(_padded(each.nbytes) for each in description.tensors) != manifest.nbytes:
            raise ProtocolError("the trainer's tensors do not match its bytes")
        return description

    def views(self, buffer: memoryview) -> Iterator[tuple[str, torch.Tensor]]:
        start = 0
        for each in self.tensors:
            flat = from_bytes(buffer[start : start + each.nbytes], parse_dtype(each.dtype), math.prod(each.shape))
            yield each.name, flat.view(each.shape)
            start += _padded(each.nbytes)


def write_out(export: Export, frozen: Mapping[str, torch.Tensor], edition: Edition) -> tuple[bytes, memoryview]:
    """On a trainer: return the description and the bytes. Large ones lie in temporary files."""
    dtypes = dict(edition.exceptions)

    def describe(name: str, tensor: torch.Tensor) -> Described:
        return Described(name, str(_rounded(tensor.dtype, dtypes.get(name, edition.dtype))), tuple(tensor.shape))

    base = [describe(name, tensor) for name, tensor in frozen.items() if name not in export.weights]
    base = [msgspec.structs.replace(each, sample=own) for each, own in zip(base, _samples(base, frozen), strict=True)]
    description = Description([describe(*item) for item in export.weights.items()], base, export.packaging)
    nbytes = sum(_padded(each.nbytes) for each in description.tensors)
    buffer = Spool(nbytes).allocate(nbytes)
    for (_, target), source in zip(description.views(buffer), fetch(export.weights.values()), strict=True):
        target.copy_(source.detach())
    return encode(description), buffer


class Model(NamedTuple):
    """A follower's model, under the names that the run knows. A tied tensor has several."""

    tensors: dict[str, torch.Tensor]
    parameters: list[torch.Tensor]

    @classmethod
    def of(cls, model: torch.nn.Module) -> Self:
        if not isinstance(model, torch.nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, or None, not a {type(model).__name__}")
        model = model.module if isinstance(model, torch.nn.parallel.DistributedDataParallel) else model
        named = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
        if odd := next((name for name, tensor in named if is_sharded(tensor) or tensor.is_meta), None):
            raise ValueError(f"the model's {odd} is sharded, or has no memory; pass no model, and load named_tensors()")
        tensors = {plain_name(name): t for name, t in named if t.layout == torch.strided and not is_expanded(t)}
        return cls(tensors, list(model.parameters()))

    def edition(self) -> Edition:
        floats = {name: tensor for name, tensor in self.tensors.items() if tensor.is_floating_point()}
        sizes = collections.Counter[torch.dtype]()
        for tensor in floats.values():
            sizes[tensor.dtype] += tensor.numel()
        usual = max(sizes, key=sizes.__getitem__, default=None)
        exceptions = sorted((name, str(tensor.dtype)) for name, tensor in floats.items() if tensor.dtype != usual)
        return Edition(str(usual) if usual else None, tuple(exceptions))

    def check_takes(self, parts: list[Description], *, has_base: bool) -> None:
        """Unless it `has_base`, its frozen weights may be of any kind, as when they are quantized."""
        theirs = [each for part in parts for each in (*part.tensors, *(part.frozen if has_base else ()))]
        for each in theirs:
            ours, dtype = self.tensors.get(each.name), parse_dtype(each.dtype)
            if each.name.startswith("#"):
                raise _mismatch("some of its tensors have no names, so pass model= to the trainers' Optimizers")
            if ours is None or ours.shape != each.shape or not _can_hold(ours.dtype, dtype):
                here = "absent" if ours is None else _shown(ours.dtype, tuple(ours.shape))
                raise _mismatch(f"{printable(each.name, 200)} is {here} here, and {_shown(dtype, each.shape)} there")
        known = {id(self.tensors[each.name]) for each in theirs}
        if has_base and (extra := next((p for p in self.parameters if id(p) not in known), None)) is not None:
            name = next(name for name, tensor in self.tensors.items() if tensor is extra)
            raise _mismatch(f"{name} exists only here")

    def check_base(self, frozen: list[Described]) -> None:
        if name := self._first_unlike(frozen):
            raise _mismatch(f"its frozen {name} has other values. Load the trainers' base, or pass check_frozen=False")

    def check_refrozen(self, frozen: list[Described]) -> None:
        if name := self._first_unlike(frozen):
            raise _mismatch(f"the run has returned to before {name} was unfrozen. Load its base, or pass frozen=True")

    def check_ties(self, weights: Mapping[str, torch.Tensor], parts: list[Description]) -> None:
        """Names that share memory here must have the same values there, as those of a pipeline's tied weights do."""

        def place_of(name: str) -> tuple[object, ...]:
            return (tensor := self.tensors[name]).device, tensor.data_ptr(), tensor.shape, tensor.stride()

        firsts: dict[tuple[object, ...], str] = {}
        frozen = [each.name for part in parts for each in part.frozen if each.name in self.tensors]
        for name in (name for name in (*weights, *frozen) if self.tensors[name].numel()):
            first = firsts.setdefault(place_of(name), name)
            if first == name or first not in weights:
                continue
            if name not in weights or hash_tensors([weights[first]]) != hash_tensors([weights[name]]):
                raise _mismatch(f"{first} and {name} are tied here, and differ there")

    def _first_unlike(self, frozen: list[Described]) -> str | None:
        samples = zip(frozen, _samples(frozen, self.tensors), strict=True)
        return next((each.name for each, sample in samples if sample != each.sample), None)

    def take(self, weights: Mapping[str, torch.Tensor]) -> None:
        targets = [self.tensors[name] for name in weights]
        with torch.inference_mode(any(target.is_inference() for target in targets)):
            try:
                copy_all(targets, weights.values())
            except KeyboardInterrupt:  # Half of the old weights are gone, so the only way to a whole model is on.
                self.take(weights)
                raise


def _rounded(dtype: torch.dtype, wanted: str | None) -> torch.dtype:
    """A follower whose dtype is wider gets the trainers', and widens it by itself."""
    if wanted is None or not dtype.is_floating_point:
        return dtype
    theirs = parse_dtype(wanted)
    return theirs if theirs.is_floating_point and theirs.itemsize <= dtype.itemsize else dtype


def _can_hold(ours: torch.dtype, theirs: torch.dtype) -> bool:
    return ours == theirs or (ours.is_floating_point and theirs.is_floating_point)


def _samples(described: list[Described], tensors: Mapping[str, torch.Tensor]) -> list[bytes]:
    """Enough values to tell another base model, at little cost for each release."""
    flats = [tensors[each.name].detach().reshape(-1) for each in described]
    values = fetch(flat[:: len(flat) // _SAMPLED_VALUES + 1].contiguous() for flat in flats)
    return [hash_tensors([own.to(parse_dtype(each.dtype))])[:8] for each, own in zip(described, values, strict=True)]


def _padded(nbytes: int) -> int:
    return nbytes + -nbytes % _ALIGNMENT


def _shown(dtype: torch.dtype, shape: tuple[int, ...]) -> str:
    return f"{str(dtype).removeprefix('torch.')}{list(shape)}"


def _mismatch(cause: str) -> MismatchError:
    return MismatchError(f"this follower's model is not the run's: {cause}")
