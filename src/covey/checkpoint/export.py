"""A run's weights or its checkpoint, from a file or from a live peer, for someone who lacks the model's code."""

import asyncio
import contextlib
import json
import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import msgspec
import safetensors
import safetensors.torch
import torch

from covey.averaging.membership.member import Member
from covey.averaging.state.snapshots import CopiedState, decode_state, encode_state, spooled_copies
from covey.averaging.state.transfer import Download, Snapshot
from covey.checkpoint.folder import read_any
from covey.checkpoint.format import EMA, EXTRA_TENSOR, HAS_EMA, read, read_label, storable
from covey.checkpoint.stages import files_in, joined, read_stages
from covey.compression import NoCompression
from covey.compression.raw import to_bytes
from covey.dht import DHTNode
from covey.errors import CheckpointError, ProtocolError, StateError
from covey.net.frames import Count
from covey.run.background.control import look_up
from covey.run.background.transfer import export_prefix
from covey.run.progress import Progress, furthest_first, stages_of
from covey.run.version import Version
from covey.tensors.nested import flatten, unflatten
from covey.utils.concurrency.runtime import in_worker
from covey.utils.files import creating, replacing

logger = logging.getLogger(__name__)

CHECKPOINT = b"checkpoint"  # The subject of a download. Any other is weights, with any of the next two.
WITH_FROZEN, WITH_EMA = b"with frozen weights", b"as a moving average"
NO_EMA = "the run keeps no moving average; that needs ema_decay"

_AT, _EPOCH, _VERSION = b"@", "covey_epoch", "covey_version"
_STALL_SECONDS = 600.0
_TRIES_FOR_ONE_VERSION = 5


class Packaging(msgspec.Struct):
    """What Transformers and PEFT need beside the weights. `config` is JSON: the adapter's, if there is one."""

    config: str | None = None
    adapter: str | None = None

    @classmethod
    def of(cls, model: Any) -> Self:
        model = getattr(model, "_orig_mod", model)
        if len(adapters := getattr(model, "peft_config", None) or {}) == 1:
            [(name, config)] = adapters.items()
            return cls(json.dumps(config.to_dict(), indent=2, default=_as_json), name)
        config = getattr(model, "config", None)
        return cls(config.to_json_string()) if config is not None and hasattr(config, "to_json_string") else cls()


class Export(NamedTuple):
    weights: Mapping[str, torch.Tensor]
    epoch: int
    left_out: int  # How many frozen weights.
    packaging: Packaging
    version: Version | None = None  # Only a follower's has it.

    @classmethod
    def of_checkpoint(cls, path: Path, *, frozen: bool, ema: bool = False) -> Self:
        if path.is_dir() and files_in(path, None):
            content = read_stages(path)
        elif (label := read_label(path)).history:
            if len(label.stages) < label.stage_count:
                raise CheckpointError(f"{path} holds one stage of a pipeline; name the folder that has them all")
            content = joined([read(path, lazily=True)])
        else:
            content = read_any(path)
        return cls.of_content(content, str(path), frozen=frozen, ema=ema)

    @classmethod
    def of_content(cls, content: dict[str, Any], source: str, *, frozen: bool, ema: bool = False) -> Self:
        try:
            own, stored = content["optimizer"].get("covey", {}).get("tensors", {}), content["model"]
            left_out = {name for name in content.get("frozen", {}) if not frozen or name not in stored}
            if frozen and left_out:
                raise CheckpointError(f"{source} was saved without its frozen weights; export them from a live run")
            if ema and not any(name.startswith(f"shared/{EMA}") for name in own):
                raise CheckpointError(f"{source} cannot give that: {NO_EMA}")
            prefix = f"shared/{EMA}" if ema and own[f"shared/{HAS_EMA}"] else "outer/"
            weights = {
                name: own.get(prefix + name, content.get("evaluation", {}).get(name, tensor)).to(tensor.dtype)
                for name, tensor in stored.items()
                if name not in left_out and not name.startswith(EXTRA_TENSOR)
            }
            packaging = msgspec.convert(content.get("packaging", {}), Packaging)
            return cls(weights, content["optimizer"]["state"]["local_epoch"], len(left_out), packaging)
        except (LookupError, TypeError, AttributeError, msgspec.ValidationError):
            raise CheckpointError(f"{source} is not the checkpoint of an Optimizer") from None

    @classmethod
    async def of_run(cls, node: DHTNode, run_id: str, *, frozen: bool, ema: bool = False) -> Self:
        found = await fetch(node, run_id, WITH_FROZEN * frozen + WITH_EMA * ema)
        if isinstance(found, dict):  # A pipeline's.
            return cls.of_content(found, "the run", frozen=frozen)
        try:
            return cls(*msgspec.convert(found, tuple[dict[str, torch.Tensor], int, int, Packaging]))
        except msgspec.ValidationError as error:
            raise ProtocolError(f"the peer's export is malformed: {error}") from None

    def plain(self) -> list[Any]:
        return [dict(self.weights), self.epoch, self.left_out, msgspec.to_builtins(self.packaging)]

    def write(self, output: Path, *, replaces: bool = False) -> list[Path]:
        """Return the files, which appear all or not at all. Only equal ones may exist, unless it `replaces` weights."""
        weights, (path, *config) = self.weights, files_for(output, self.packaging)
        if self.packaging.adapter and config:
            weights = _as_peft_saves_them(weights, self.packaging.adapter)
        elif self.left_out and not replaces:
            logger.warning("The export lacks the model's %d frozen tensors; --frozen adds them", self.left_out)
        if not replaces and any(name.startswith("#") for name in weights):
            logger.warning("Some tensors have only numbers for names; pass model= to the Optimizer")
        tensors = dict(zip(weights, storable(weights.values()), strict=True))
        text, metadata = self.packaging.config or "", {"format": "pt", _EPOCH: str(self.epoch)}
        if self.version:
            metadata[_VERSION] = msgspec.json.encode(self.version).decode()
        try:
            with contextlib.ExitStack() as on_failure:
                with replacing(path) if replaces else _unless_there(path, lambda: _holds(path, tensors)) as draft:
                    if draft:
                        safetensors.torch.save_file(tensors, draft, metadata)
                    if config:
                        with _unless_there(config[0], lambda: config[0].read_text("utf-8") == text) as config_draft:
                            if config_draft:
                                config_draft.write_text(text, encoding="utf-8", newline="\n")
                        if config_draft and not path.exists():
                            on_failure.callback(config[0].unlink)
                on_failure.pop_all()
        except (OSError, ValueError, safetensors.SafetensorError) as error:
            raise CheckpointError(f"could not write {output}: {error}") from error
        return [path, *config]


class Position(NamedTuple):
    generation: Count
    epoch: Count
    samples: Count | None


def position_of(checkpoint: Any) -> Position:
    """How far a fetched checkpoint has got, by its own account."""
    try:
        state, run = checkpoint["optimizer"]["state"], checkpoint["optimizer"].get("covey_run", {})
        samples = run.get("provenance", {}).get("samples")
        return msgspec.convert([run.get("generation", 0), state["local_epoch"], samples], Position)
    except (LookupError, TypeError, AttributeError, msgspec.ValidationError) as error:
        raise ProtocolError(f"the peer's checkpoint is malformed: {error}") from None


def origin_of(checkpoint: Any) -> bytes | None:
    """None for a pipeline's, or one without training."""
    origin = (checkpoint["optimizer"].get("covey_run", {}).get("provenance") or {}).get("origin")
    return msgspec.convert(origin, bytes) if origin else None


def snapshot_of(content: Any, *, is_copy: bool = False) -> Snapshot:
    """It copies the tensors in a nested value, unless nobody else holds them."""
    tensors: list[Any] = []
    tree = flatten(content, tensors)
    return encode_state(CopiedState(tree, tensors if is_copy else spooled_copies(tensors), ()), NoCompression())


def value_of(snapshot: Snapshot, max_bytes: int) -> Any:
    """Undo `snapshot_of`."""
    tree, tensors = decode_state(snapshot, NoCompression(), max_bytes)
    try:
        return unflatten(tree, tensors)
    except (ValueError, TypeError, LookupError) as error:
        raise ProtocolError(f"the peer's state is malformed: {error}") from None


async def fetch(node: DHTNode, run_id: str, subject: bytes) -> Any:
    """Return the nested value that the peers who are furthest on give for a subject."""
    overview, milestone = await look_up(node, run_id)
    if overview and any(peer.place for _, peer in overview.peers):
        return await fetch_stages(node, run_id, overview.peers, subject, overview.furthest_first()[0][1].epoch)
    least = milestone if milestone.is_end else (milestone.generation, 0)
    tiers: dict[bytes, list[Member]] = {}
    for member, peer in overview.furthest_first() if overview else ():
        if not (member.is_client or peer.is_auxiliary) and (peer.version.generation, peer.epoch) >= least:
            tiers.setdefault(peer.version.key, []).append(member)
    download = Download(
        node.host, export_prefix(run_id), [*tiers.values()], subject=subject, stall_timeout=_STALL_SECONDS
    )
    if (snapshot := await download.run()) is None:
        raise StateError(f"no peer that can be dialled has the latest weights of run '{run_id}'; export a checkpoint")
    return await in_worker(value_of, snapshot, node.host.limits.state_bytes)


async def fetch_stages(
    node: DHTNode, run_id: str, peers: Sequence[tuple[Member, Progress]], subject: bytes, epoch: int
) -> dict[str, Any]:
    """Join one version of all of a pipeline's stages. If the run is quicker than we are, we ask for a later epoch."""

    async def download(stage: int, epoch: int) -> Snapshot:
        donors = [[member] for member, own in furthest_first(peers, lambda peer: peer[1]) if _holds_stage(own, stage)]
        asked, prefix = subject + _AT + epoch.to_bytes(8), export_prefix(run_id)
        options: dict[str, Any] = {"subject": asked, "stall_timeout": _STALL_SECONDS, "among": len(stages)}
        if snapshot := await Download(node.host, prefix, donors, **options).run():
            return snapshot
        raise StateError(f"no peer has stage {stage} of run '{run_id}'; export a folder with all stages' checkpoints")

    def parts(snapshots: list[Snapshot]) -> Iterator[dict[str, Any]]:
        while snapshots:
            part = value_of(snapshots.pop(0), node.host.limits.state_bytes)
            versions[part["pipeline"]["history"]] = position_of(part).epoch
            yield part

    stages = stages_of(own for _, own in peers)
    for tries in range(_TRIES_FOR_ONE_VERSION):
        versions: dict[bytes, int] = {}
        downloads = [asyncio.ensure_future(download(each.stage, epoch)) for each in stages]
        try:
            whole = await in_worker(joined, parts(list(await asyncio.gather(*downloads))))
        except (LookupError, TypeError) as error:
            raise ProtocolError(f"a peer's stage is malformed: {error}") from None
        finally:
            for task in downloads:
                task.cancel()
        if len(versions) == 1 and len(whole["stages"]) == len(stages):
            return whole
        epoch = max(versions.values()) + 4**tries
    raise StateError(
        f"the stages of run '{run_id}' kept moving, or are at different epochs: {sorted(versions.values())}"
    )


def _holds_stage(peer: Progress, stage: int) -> bool:
    return peer.place is not None and peer.place.stage == stage


def split_epoch(subject: bytes) -> tuple[bytes, int]:
    """Of a request to a pipeline's peer: what is wanted, and the earliest epoch that will do."""
    subject, _, epoch = subject.partition(_AT)
    return subject, int.from_bytes(epoch)


def files_for(output: Path, packaging: Packaging) -> list[Path]:
    """A name that ends in `.safetensors` is one file. Any other is a folder, as Hugging Face lays them out."""
    if output.suffix == ".safetensors":
        return [output]
    prefix = "adapter_" if packaging.adapter else ""
    return [output / f"{prefix}model.safetensors", *([output / f"{prefix}config.json"] if packaging.config else [])]


def version_in(path: Path) -> Version | None:
    """None unless the file is an export. Unless a follower wrote it, it has only its epoch."""
    flaws = OSError, safetensors.SafetensorError, KeyError, ValueError, msgspec.DecodeError
    with contextlib.suppress(*flaws), safetensors.safe_open(path, "pt") as file:
        if _VERSION in (metadata := file.metadata() or {}):
            return msgspec.json.decode(metadata[_VERSION], type=Version)
        return Version(epoch=int(metadata[_EPOCH]))
    return None


def refuse_existing(paths: list[Path]) -> None:
    if existing := next(filter(os.path.lexists, paths), None):
        raise CheckpointError(f"{existing} exists, and an export replaces nothing; choose another place")


@contextlib.contextmanager
def _unless_there(path: Path, is_equal: Callable[[], bool]) -> Iterator[Path | None]:
    """Yield a path to write, or None if the file exists. Another peer may be writing the same at this moment."""

    def check() -> None:
        with contextlib.suppress(OSError, ValueError, safetensors.SafetensorError):
            if path.is_file() and is_equal():
                return
        raise CheckpointError(f"{path} exists with other content, and an export replaces nothing; choose another place")

    if os.path.lexists(path):
        check()
        yield None
        return
    path.parent.mkdir(parents=True, exist_ok=True)  # Its FileExistsError is not about our file.
    try:
        with creating(path) as draft:
            yield draft
    except FileExistsError:
        check()


def _holds(path: Path, tensors: Mapping[str, torch.Tensor]) -> bool:
    def facts(tensor: torch.Tensor) -> tuple[object, ...]:
        return tensor.dtype, tensor.shape, to_bytes(tensor)

    with safetensors.safe_open(path, "pt") as file:
        return set(file.keys()) == set(tensors) and all(
            facts(file.get_tensor(n)) == facts(t) for n, t in tensors.items()
        )


def _as_peft_saves_them(weights: Mapping[str, torch.Tensor], adapter: str) -> dict[str, torch.Tensor]:
    """Its files do not name the adapter."""
    return {
        f"{name}.".replace(f".modules_to_save.{adapter}.", ".").replace(f".{adapter}.", ".")[:-1]: weight
        for name, weight in weights.items()
    }


def _as_json(value: object) -> object:
    return sorted(value) if isinstance(value, set) else str(value)
