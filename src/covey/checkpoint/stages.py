"""A pipeline's checkpoints. Each holds some stages of one version, and those of all stages join into a whole one.

Beside its `stages`, one has the entries by which an Optimizer's checkpoint is named, ranked and exported.
"""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from covey.averaging.state.snapshots import spooled_copies
from covey.checkpoint.folder import Numbered, listing, runs_in
from covey.checkpoint.format import read
from covey.errors import CheckpointError
from covey.run.version import Version
from covey.tensors.nested import flatten, unflatten

_STAGE_FOLDER = re.compile(r"stage-\d+")


def about(version: Version, count: int) -> dict[str, Any]:
    """The entries that all `count` stages have alike."""
    run = {"generation": version.generation, "provenance": {"samples": version.samples}}
    return {
        "method": "a pipeline",
        "pipeline": {"history": version.history, "count": count},
        "optimizer": {"state": {"local_epoch": version.epoch}, "covey_run": run},
    }


def joined(parts: Iterable[dict[str, Any]]) -> dict[str, Any]:
    """Only one part is in memory at a time. The tensors of a large whole lie in temporary files."""
    whole: dict[str, Any] = {}
    for part in parts:
        tensors: list[Any] = []
        tree, count = flatten(part, tensors), part["pipeline"]["count"]
        part = unflatten(tree, spooled_copies(tensors, among=count))
        del tensors
        packagings = [each["packaging"] for each in (whole, part) if each]
        whole = part | {key: whole.get(key, {}) | part[key] for key in ("model", "frozen", "stages")}
        whole["packaging"] = max(packagings, key=lambda packaging: bool(packaging["adapter"]))
    return whole


def stage_folder(folder: Path, stage: int) -> Path:
    return folder / f"stage-{stage}"


def files_in(folder: Path, run: str | None) -> list[Numbered]:
    """The pipeline's, in the folder and in those of its stages."""
    folders = [folder, *(folder / name for name in sorted(os.listdir(folder)) if _STAGE_FOLDER.fullmatch(name))]
    files = [file for each in folders if each.is_dir() for file in listing(each)]
    return [file for file in files if file.label.history and run in (None, file.label.run)]


def read_stages(folder: Path, run: str | None = None, history: bytes | None = None) -> dict[str, Any]:
    """Join the newest version of which the folder holds every stage, or the one with this history."""
    files = [file for file in files_in(folder, run) if history in (None, file.label.history)]
    if len(runs := runs_in(files)) > 1:
        raise CheckpointError(f"{folder} holds checkpoints of the runs {', '.join(runs)}")
    files.sort(key=lambda file: (file.generation, file.label.samples or 0), reverse=True)
    for newest in files:
        paths = {stage: f.path for f in files if f.label.history == newest.label.history for stage in f.label.stages}
        if len(paths) == newest.label.stage_count:
            return joined(read(path, lazily=True) for path in dict.fromkeys(paths.values()))
    present = sorted({stage for file in files for stage in file.label.stages})
    raise CheckpointError(f"{folder} holds no epoch of all the pipeline's stages, and has files of stages {present}")
