"""Checkpoints on disk: safetensors files that appear whole or not at all, and load without running code."""

import contextlib
import errno
import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import safetensors.torch
import torch
import xxhash

from covey.compression.raw import parse_dtype, to_bytes
from covey.errors import CheckpointError, ProtocolError
from covey.tensors.nested import find_unplain, flatten, unflatten
from covey.utils.files import replacing
from covey.utils.progress_bar import with_progress
from covey.utils.serialization import pack, unpack
from covey.utils.text import printable, reason_for

logger = logging.getLogger(__name__)

_FORMAT, _VERSION = "covey-checkpoint", 1
_NUMBERED = re.compile(r"(.+?-final-)?(?:generation-(\d+)-)?epoch-(\d+)(?:-(\d+))?\.safetensors")
_NO_ROOM = (os.strerror(errno.ENOSPC), "quota exceeded", "not enough space")  # safetensors gives us only text.
_INDEX, _SUFFIX = "index", ".safetensors"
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


class Numbered(NamedTuple):
    """A file that is named by its epoch. Each writer of a folder has a `slot`; those of `covey stop` are in slot 0."""

    path: Path
    generation: int
    epoch: int
    slot: int
    label: Label


class _DamagedError(CheckpointError):
    """As opposed to missing, or of a newer version."""


class _NoRoomError(CheckpointError):
    """The disk is full."""


_UNLABELLED = Label()


def write(path: Path, content: dict[str, Any], label: Label = _UNLABELLED, opener: Opener = replacing) -> None:
    if culprit := find_unplain(content):
        raise CheckpointError(
            f"could not write {path}: {printable(culprit, 300)}; a checkpoint holds only dense tensors, None, "
            "booleans, floats, 64-bit integers, strings, bytes, lists, tuples and dicts"
        )
    stored = _to_stored(content)
    metadata = {"format": _FORMAT, "version": str(_VERSION), "checksum": _checksum(stored)} | _as_metadata(label)
    try:
        with opener(path) as draft:
            safetensors.torch.save_file(stored, draft, metadata)
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        if any(words in str(error) for words in _NO_ROOM):
            raise _NoRoomError(f"could not write {path}: {error}") from error
        raise CheckpointError(f"could not write {path}: {error}; earlier checkpoints are as they were") from error


def read(path: Path) -> dict[str, Any]:
    with _reading(path), safetensors.safe_open(path, "pt") as file:
        metadata, keys = file.metadata() or {}, file.keys()
        _check_format(path, metadata)
        _label_in(metadata)
        views = {key: file.get_tensor(key) for key in keys}
        stored = {key: view.clone() for key, view in with_progress("Reading the checkpoint", views)}
        if _checksum(stored) != metadata["checksum"]:
            raise ValueError("its content does not match its checksum")
        return _from_stored(stored)


def read_any(path: Path) -> dict[str, Any]:
    return read_newest(path) if os.path.isdir(path) else read(path)


def read_newest(folder: Path) -> dict[str, Any]:
    return find_newest(folder, None)[1]


def find_newest(folder: Path, run: str | None, slot: int | None = None) -> tuple[Numbered, dict[str, Any]]:
    """Read the whole file with the most training: of `run`, or else of the only run there. Of equals, the `slot`'s."""
    while True:
        files = listing(folder)
        chosen = (of_run(files, run) if run else []) or files
        if len(runs := runs_in(chosen)) > 1:
            raise CheckpointError(f"{folder} holds checkpoints of the runs {', '.join(runs)}; name a file")
        for file in reversed(ranked(chosen, slot)):
            version = _version_of(file.path)
            try:
                return file, read(file.path)
            except CheckpointError as error:
                if version is None or version != _version_of(file.path):
                    break  # Its writer has put a newer one in its place.
                if not isinstance(error, _DamagedError):
                    raise
                logger.warning("Skipped a checkpoint: %s", error)
        else:
            raise CheckpointError(f"{folder} holds no {'undamaged ' if files else ''}file named epoch-N.safetensors")


def write_numbered(
    folder: Path,
    epoch: int,
    content: dict[str, Any],
    keep: int,
    generation: int = 0,
    label: Label = _UNLABELLED,
    slot: int = 1,
) -> Path:
    """The slot's older files go once the new one is safe, or all but one to make room. Those that are further stay."""
    new = Numbered(folder / name_of(generation, epoch, slot), generation, epoch, slot, label)
    while True:
        try:
            write(new.path, content, label)
            break
        except _NoRoomError:
            if not _make_room(new):
                raise
    try:
        for old in _older_than(new)[::-1][keep - 1 :]:
            old.unlink(missing_ok=True)
    except (OSError, CheckpointError) as error:
        logger.warning("Could not remove old checkpoints from %s: %s", folder, error)
    return new.path


def name_of(generation: int, epoch: int, slot: int = 1) -> str:
    return f"generation-{generation}-" * bool(generation) + f"epoch-{epoch:08d}" + f"-{slot}" * (slot > 1) + _SUFFIX


def numbered_files(folder: Path) -> list[Path]:
    return [file.path for file in ranked(listing(folder))]


def listing(folder: Path) -> list[Numbered]:
    while True:
        try:
            matches = [match for name in os.listdir(folder) if (match := _NUMBERED.fullmatch(name))]
        except OSError as error:
            raise CheckpointError(f"could not read {folder}: {reason_for(error)}") from None
        files = []
        for match in matches:
            path, (final, generation, epoch, slot) = folder / match[0], match.groups()
            files.append(Numbered(path, int(generation or 0), int(epoch), 0 if final else int(slot or 1), _label(path)))
        if all(os.path.lexists(file.path) for file in files):  # Or we may have missed the one that replaced it.
            return files


def runs_in(files: Iterable[Numbered]) -> list[str]:
    """Their names, as they may be shown."""
    return sorted({f"'{printable(file.label.run)}'" for file in files if file.label.run})


def of_run(files: list[Numbered], run: str | None) -> list[Numbered]:
    """A file that names no run is of the one that has gone on in its slot, or else of any."""
    taken = {file.slot for file in files if file.label.run not in (None, run)}
    return [file for file in files if (file.label.run == run if file.label.run else file.slot not in taken)]


def ranked(files: list[Numbered], slot: int | None = None) -> list[Numbered]:
    """From the least training to the most. Of equals, the `slot`'s come last."""
    return sorted(files, key=lambda file: (*training_of(file, files), file.slot == slot, file.path))


def training_of(file: Numbered, others: list[Numbered]) -> tuple[int, int, int]:
    """Its generation, samples and epoch. One that records no samples stands among the others by its epoch."""
    if (samples := file.label.samples) is None:
        earlier = [other for other in others if other.generation == file.generation and other.epoch <= file.epoch]
        samples = max((other.label.samples or 0 for other in earlier), default=0)
    return file.generation, samples, file.epoch


def _older_than(new: Numbered) -> list[Path]:
    own = [file for file in of_run(listing(new.path.parent), new.label.run) if file.slot == new.slot]
    paths = [file.path for file in ranked([file for file in own if file.path != new.path] + [new])]
    return paths[: paths.index(new.path)]


def _make_room(new: Numbered) -> bool:
    """Remove the oldest file, provided that a later one is whole."""
    older = _older_than(new)
    for later in reversed(older[1:]):
        with contextlib.suppress(CheckpointError, OSError):
            read(later)
            older[0].unlink()
            logger.warning("The disk is full, so %s was removed to make room for a newer checkpoint", older[0])
            return True
    return False


def _version_of(path: Path) -> tuple[int, int] | None:
    try:
        status = path.lstat()
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_mtime_ns


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        _check_start(path)
        yield
    except OSError as error:
        raise CheckpointError(f"could not read {path}: {reason_for(error)}") from None
    except RuntimeError as error:  # From torch, which opens the file once more.
        raise CheckpointError(f"could not read {path}: {printable(str(error), 200)}") from None
    except (safetensors.SafetensorError, ProtocolError, ValueError, LookupError, TypeError) as error:
        raise _DamagedError(f"{path} is damaged, or not a covey checkpoint: {printable(str(error), 200)}") from None


def _label(path: Path) -> Label:
    with contextlib.suppress(CheckpointError), _reading(path), safetensors.safe_open(path, "np") as file:
        return _label_in(file.metadata() or {})
    return _UNLABELLED


def _label_in(metadata: Mapping[str, str]) -> Label:
    label = Label(metadata.get("run"), int(metadata["samples"]) if "samples" in metadata else None)
    if _as_metadata(label).get("label_checksum") != metadata.get("label_checksum"):
        raise ValueError("its run and samples do not match their checksum")
    return label


def _as_metadata(label: Label) -> dict[str, str]:
    metadata = {key: str(value) for key, value in label._asdict().items() if value is not None}
    text = f"{metadata.get('samples', '')}:{metadata.get('run', '')}"
    return metadata and metadata | {"label_checksum": xxhash.xxh3_64_hexdigest(text.encode())}


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise CheckpointError(f"cannot keep checkpoints in {folder}: {reason_for(error)}") from None


def storable(tensors: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
    """safetensors refuses those that are not contiguous, or that share memory."""
    storages = {}
    for tensor in tensors:
        values = tensor.detach().resolve_conj().resolve_neg().cpu()
        if values.untyped_storage().data_ptr() in storages or values.untyped_storage().nbytes() != values.nbytes:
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
