"""What a monitor's owner can do to a run. Each returns a sentence for the page, or raises `CoveyError`.

Those that touch weights load torch, on a worker, when they are first used.
"""

import contextlib
import importlib
import math
import shutil
import sys
from pathlib import Path
from typing import Any

from covey.averaging.membership.member import Member, discharge, enlist
from covey.averaging.state.transfer import Donor, Snapshot
from covey.errors import ChangeError, CheckpointError, CoveyError, StateError
from covey.monitor.store import file_name
from covey.monitor.view import RunView
from covey.monitor.watching import Watch
from covey.run.background.changing import change_run
from covey.run.background.rollback import donor_prefix, roll_back
from covey.run.changes import Change, Setting
from covey.run.saves import Save
from covey.utils.concurrency.runtime import in_worker

_KEPT_BY_HAND = sys.maxsize  # Nobody expects a file that they asked for to be deleted.
_AT_WORK = "training", "closing", "averaging", "waiting"


class Actions:
    """`checkpoints` is the monitor's folder for them, if it has one."""

    def __init__(self, watch: Watch, checkpoints: Path | None) -> None:
        self._watch, self._node, self._run_id, self._history = watch, watch.node, watch.run_id, watch.history
        self._periodic = checkpoints and checkpoints.absolute()
        self.folder = (
            checkpoints / "by-hand" if checkpoints else Path(f"checkpoints-{file_name(self._run_id)}")
        ).absolute()

    async def restorable(self) -> list[tuple[int, int, str]]:
        """Generations, epochs and places, the newest first. What is ahead of the run is not of its past."""
        run, places = self._view, {key: str(path) for key, path in (await self._own_files()).items()}
        places |= dict.fromkeys(run.restorable, "a peer's folder")
        return sorted(
            ((*key, place) for key, place in places.items() if key <= (run.generation, run.epoch)), reverse=True
        )

    async def save(self) -> str:
        export, saving = await _load("covey.checkpoint.export"), await _load("covey.monitor.checkpoint_saver")
        content = await export.fetch(self._node, self._run_id, export.CHECKPOINT)
        async with contextlib.aclosing(saving.CheckpointSaver(None, 1, _KEPT_BY_HAND, None)) as saver:
            is_final = self._view.state == "finished"
            path = await saver.keep(self.folder, self._node, self._run_id, content, self._history, is_final=is_final)
        return f"Saved epoch {export.position_of(content).epoch} to {path}."

    async def export(self, scratch: Path) -> Path:
        """Return one file in that folder: the weights, or an archive of them with their configuration."""
        module = await _load("covey.checkpoint.export")
        try:
            found = await module.Export.of_run(self._node, self._run_id, frozen=False)
        except CoveyError as error:
            if not (path := self._final_file()):
                if self._view.state == "finished" and self._view.saves:
                    place = self._view.saves[0].place
                    raise StateError(f"no peer has the model any more. Run covey export on {place}") from error
                raise
            found = await in_worker(lambda: module.Export.of_checkpoint(path, frozen=False))
        name = f"{file_name(self._run_id).rpartition('-')[0]}-epoch-{found.epoch}"
        if not found.packaging.config:
            return Path((await in_worker(found.write, scratch / f"{name}.safetensors"))[0])
        await in_worker(found.write, scratch / name)
        return Path(await in_worker(shutil.make_archive, str(scratch / name), "tar", scratch, name))

    async def change_rate(self, rate: float, group: int | None) -> str:
        if not (math.isfinite(rate) and rate > 0):
            raise ChangeError("the learning rate must be a number above zero")
        said: list[str] = []
        await change_run(self._node, self._run_id, Change((Setting("lr", rate, group),)), said.append)
        self._history.note("milestone", said[-1])
        return f"{said[-1]}."

    async def stop(self) -> str:
        said: list[str] = []

        def say(line: str) -> None:
            said.append(line)
            self._history.note("milestone", line)

        await (await _load("covey.monitor.stopping")).Stopper(self._node, self._run_id, self.folder, say).stop()
        return " ".join(said)

    async def roll_back(self, generation: int, epoch: int) -> str:
        host, holders = self._node.host, self._history.holders_of(generation, epoch)
        path = None if holders else (await self._own_files()).get((generation, epoch))
        able = holders or [peer.id for peer in self._view.peers if peer.activity in _AT_WORK]
        members = [member for id_ in able if (member := self._watch.watcher.member(id_)) and not member.is_client]
        if not (holders or path):
            raise CheckpointError(f"no checkpoint of epoch {epoch} is left")
        if not members:
            raise StateError("no peer that can be dialled is training, so none can restore it")
        if path is None:
            await roll_back(host, self._run_id, members[0], generation, epoch, None)
        else:
            await self._serve_while_rolling_back(path, members[0], generation, epoch)
        return f"The run is back at epoch {epoch}."

    async def _serve_while_rolling_back(self, path: Path, peer: Member, generation: int, epoch: int) -> None:
        export, files = await _load("covey.checkpoint.export"), await _load("covey.checkpoint.format")
        content = await in_worker(files.read, path)
        if export.origin_of(content) not in (None, bytes.fromhex(self._view.origin)):
            raise CheckpointError(f"{path} is of an earlier run with this name, so nothing was changed")
        snapshot: Snapshot = await in_worker(lambda: export.snapshot_of(content, is_copy=True))

        async def provide(subject: bytes) -> Snapshot:
            return snapshot

        host, prefix = self._node.host, donor_prefix(self._run_id)
        me = enlist(host, prefix, client_mode=True)  # The peer is to use the link on which we ask.
        try:
            with contextlib.closing(Donor(host, prefix, me, provide)):
                await roll_back(host, self._run_id, peer, generation, epoch, me)
        finally:
            discharge(host, prefix, me)

    @property
    def _view(self) -> RunView:
        if self._watch.view is None:
            raise StateError("the monitor has not read the run yet")
        return self._watch.view

    async def _own_files(self) -> dict[tuple[int, int], Path]:
        """Of two at one epoch, the later. A pipeline goes back only to what its peers' folders hold."""

        def find() -> dict[tuple[int, int], Path]:
            files = [file for each in self._folders() for file in module.of_run(module.listing(each), self._run_id)]
            return {(file.generation, file.epoch): file.path for file in sorted(files, key=_written_at)}

        if self._view.stages or not self._folders():
            return {}
        module = await _load("covey.checkpoint.folder")
        return await in_worker(find)

    def _folders(self) -> list[Path]:
        return [folder for folder in (self._periodic, self.folder) if folder and folder.is_dir()]

    def _final_file(self) -> Path | None:
        """Only one in our own folder, since a peer may name any path."""
        run, files = self._view, (path for folder in self._folders() for path in folder.glob("*.safetensors"))
        own = {Save.at(path, 0, 0).place: path for path in files}
        places = (save.place for save in run.saves if run.state == "finished" and save.epoch == run.epoch)
        return next((own[place] for place in places if place in own), None)


def _written_at(file: Any) -> float:
    with contextlib.suppress(OSError):  # It has just made way for a newer one.
        return float(file.path.stat().st_mtime)
    return 0.0


async def _load(module: str) -> Any:
    return await in_worker(importlib.import_module, module)
