"""One checkpoint on disk: a safetensors file that appears whole or not at all, and loads without running code."""

import contextlib
import errno
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import safetensors
import safetensors.torch
import torch
import xxhash

from covey.compression.raw import parse_dtype, to_bytes
from covey.errors import CheckpointError, ProtocolError
from covey.tensors.nested import find_unplain, flatten, unflatten
from covey.tensors.transfer import fetch
from covey.utils.files import replacing
from covey.utils.progress_bar import with_progress
from covey.utils.serialization import pack, unpack
from covey.utils.text import printable, reason_for

EXTRA_TENSOR = "extra tensor"  # Begins the names of the stored tensors that are no part of the model.
EMA, HAS_EMA = "ema/", "ema has begun"  # In the shared state: a prefix for the moving average's tensors, and its flag.

_FORMAT, _VERSION = "covey-checkpoint", 1
_NO_ROOM = (os.strerror(errno.ENOSPC), "quota exceeded", "not enough space")  # safetensors gives us only text.
_INDEX = "index"
_TORCH_SAVE_MARKS = (b"PK\x03\x04", b"\x80\x02\x8a\x0a")
# Every version of safetensors knows these. Other tensors are stored as their bytes.
_NATIVE_DTYPES = frozenset(
    {torch.float64, torch.float32, torch.float16, torch.bfloat16}
    | {torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool}
)


Opener = Callable[[Path], contextlib.AbstractContextManager[Path]]


class Label(NamedTuple):
    """What a file says about itself in its header. Older files, and experts', say nothing."""

    run: str | None = None
    samples: int | None = None
    history: bytes | None = None  # This and the rest only for a pipeline, and `write` takes them from the content.
    stages: tuple[int, ...] = ()  # Those that it holds.
    stage_count: int = 0


class DamagedError(CheckpointError):
    """As opposed to missing, or of a newer version."""


class NoRoomError(CheckpointError):
    """The disk is full."""


UNLABELLED = Label()


def write(path: Path, content: dict[str, Any], label: Label = UNLABELLED, opener: Opener = replacing) -> None:
    if culprit := find_unplain(content):
        raise CheckpointError(
            f"could not write {path}: {printable(culprit, 300)}; a checkpoint holds only dense tensors, None, "
            "booleans, floats, 64-bit integers, strings, bytes, lists, tuples and dicts"
        )
    stored = _to_stored(content)
    metadata = {"format": _FORMAT, "version": str(_VERSION), "checksum": _checksum(stored)} | _as_metadata(label)
    if pipeline := content.get("pipeline"):
        metadata["pipeline"] = msgspec.json.encode(
            [pipeline["history"], [*content["stages"]], pipeline["count"]]
        ).decode()
    try:
        with opener(path) as draft:
            safetensors.torch.save_file(stored, draft, metadata)
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        if any(words in str(error) for words in _NO_ROOM):
            raise NoRoomError(f"could not write {path}: {error}") from error
        raise CheckpointError(f"could not write {path}: {error}; earlier checkpoints are as they were") from error


def read(path: Path, *, lazily: bool = False) -> dict[str, Any]:
    """`lazily` leaves the tensors in the file, and is for a caller that copies what it keeps."""
    with _reading(path), safetensors.safe_open(path, "pt") as file:
        metadata, keys = file.metadata() or {}, file.keys()
        _check_format(path, metadata)
        _label_in(metadata)
        views = {key: file.get_tensor(key) for key in keys}
        stored = (
            views if lazily else {key: view.clone() for key, view in with_progress("Reading the checkpoint", views)}
        )
        if _checksum(stored) != metadata["checksum"]:
            raise ValueError("its content does not match its checksum")
        return _from_stored(stored)


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        _check_start(path)
        yield
    except OSError as error:
        raise CheckpointError(f"could not read {path}: {reason_for(error)}") from None
    except RuntimeError as error:  # From torch, which opens the file once more.
        raise CheckpointError(f"could not read {path}: {printable(str(error), 200)}") from None
    except (
        safetensors.SafetensorError,
        ProtocolError,
        ValueError,
        LookupError,
        TypeError,
        msgspec.DecodeError,
    ) as error:
        raise DamagedError(f"{path} is damaged, or not a covey checkpoint: {printable(str(error), 200)}") from None


def read_label(path: Path) -> Label:
    with contextlib.suppress(CheckpointError), _reading(path), safetensors.safe_open(path, "np") as file:
        return _label_in(file.metadata() or {})
    return UNLABELLED


def _label_in(metadata: Mapping[str, str]) -> Label:
    label = Label(metadata.get("run"), int(metadata["samples"]) if "samples" in metadata else None)
    if _as_metadata(label).get("label_checksum") != metadata.get("label_checksum"):
        raise ValueError("its run and samples do not match their checksum")
    if "pipeline" in metadata:
        history, stages, count = msgspec.json.decode(metadata["pipeline"], type=tuple[bytes, tuple[int, ...], int])
        return label._replace(history=history, stages=stages, stage_count=count)
    return label


def _as_metadata(label: Label) -> dict[str, str]:
    metadata = {key: str(value) for key, value in [("run", label.run), ("samples", label.samples)] if value is not None}
    text = f"{metadata.get('samples', '')}:{metadata.get('run', '')}"
    return metadata and metadata | {"label_checksum": xxhash.xxh3_64_hexdigest(text.encode())}


def storable(tensors: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
    """safetensors refuses those that are not contiguous, or that share memory."""
    storages, tensors = {}, list(tensors)
    for tensor, fetched in zip(tensors, fetch(tensors), strict=True):
        values = fetched.detach().resolve_conj().resolve_neg()
        storage = values.untyped_storage()
        # What a device sends lies in pinned memory, which torch would never give back if we held all of it at once.
        if storage.data_ptr() in storages or storage.nbytes() != values.nbytes or not tensor.is_cpu:
            values = values.clone()
        storages[values.untyped_storage().data_ptr()] = values = values.contiguous()
        yield values


def _to_stored(content: dict[str, Any]) -> dict[str, torch.Tensor]:
    """The model's tensors keep their names, so that any safetensors reader can take them out."""
    tensors: list[torch.Tensor] = []
    tree = flatten(content, tensors)
    names = {id(tensor): f"model/{name}" for name, tensor in content["model"].items()}
    stored, table = {}, []
    for number, (tensor, values) in enumerate(zip(tensors, storable(tensors), strict=True)):
        key = names.pop(id(tensor), str(number))
        stored[key] = values if values.dtype in _NATIVE_DTYPES else values.reshape(-1).view(torch.uint8)
        table.append([key, str(tensor.dtype), list(tensor.shape)])
    index = bytearray(pack({"tree": tree, "tensors": table}))
    return stored | {_INDEX: torch.frombuffer(index, dtype=torch.uint8)}


def _from_stored(stored: Mapping[str, torch.Tensor]) -> dict[str, Any]:
    index = unpack(bytes(to_bytes(stored[_INDEX])))
    tensors = []
    for key, name, shape in index["tensors"]:
        values, dtype = stored[key], parse_dtype(name)
        try:
            tensors.append((values.view(dtype) if values.numel() else values.new_empty(0, dtype=dtype)).view(shape))
        except RuntimeError:
            raise ValueError(f"its tensor {key} is not the {name}{shape} that its index lists") from None
    return dict(unflatten(index["tree"], tensors))


def _check_start(path: Path) -> None:
    """These errors say more than those of safetensors."""
    if path.exists() and not path.is_file():
        raise ValueError("it is not a regular file")
    with path.open("rb") as file:
        start = file.read(4)
    if not start:
        raise ValueError("it is empty")
    if start in _TORCH_SAVE_MARKS:
        raise ValueError("it looks like a file of torch.save; read that with torch.load, for load_state_dict")


def _check_format(path: Path, metadata: dict[str, str]) -> None:
    if metadata.get("format") != _FORMAT:
        raise ValueError("it was not written by save_checkpoint")
    version = metadata.get("version", "")
    if not metadata.get("checksum", "").startswith(f"{version}:"):  # Or one flipped bit could pass for a new version.
        raise ValueError("its version does not match its checksum")
    if int(version) > _VERSION:
        raise CheckpointError(
            f"{path} has format version {int(version)}, and this covey reads up to {_VERSION}; upgrade covey"
        )


def _checksum(stored: Mapping[str, torch.Tensor]) -> str:
    digest = xxhash.xxh3_128()
    for key, tensor in with_progress("Hashing the checkpoint", {key: stored[key] for key in sorted(stored)}):
        digest.update(f"{key} {tensor.dtype}{list(tensor.shape)}".encode())
        digest.update(to_bytes(tensor))
    return f"{_VERSION}:{digest.hexdigest()}"
