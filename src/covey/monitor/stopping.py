"""Ends a run from outside, and saves its final state."""

import asyncio
import contextlib
import itertools
import os
import re
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any

from covey.averaging.membership.member import Member
from covey.checkpoint.export import CHECKPOINT, fetch, position_of
from covey.checkpoint.folder import name_of
from covey.checkpoint.format import Label, Opener, write
from covey.dht import DHTNode
from covey.errors import CheckpointError, CoveyError, PeerError, StateError
from covey.run.background.control import Milestone, announce, look_up, record_save
from covey.run.background.telemetry import StatusReport, StatusRequest, request_status
from covey.run.saves import Save
from covey.utils.concurrency.runtime import in_worker
from covey.utils.concurrency.tasks import Signal, Tasks
from covey.utils.files import creating, drafting
from covey.utils.text import reason_for

_POLL_SECONDS, _ANSWER_SECONDS, _STEP_SECONDS = 0.25, 15.0, 600.0
_MISSES = 2
_RETRY = "The peers that remain wait for their load_state_timeout, so run `covey stop` again"


class Output:
    """A file if its name ends in `.safetensors`, or else a folder. Making one checks that it can be written."""

    def __init__(self, path: Path, run_id: str) -> None:
        self._path, self._run_id, self._is_file = path, run_id, path.suffix == ".safetensors"
        if self._is_file and os.path.lexists(path):
            raise CheckpointError(f"{path} exists, and `covey stop` replaces nothing; choose another --output")
        try:
            with drafting(self._free_path(0, 0)):
                pass
        except OSError as error:
            raise CheckpointError(f"cannot write to {path}: {reason_for(error)}; choose another --output") from None

    def write(self, content: dict[str, Any], opener: Opener = creating) -> Path:
        generation, epoch, samples = position_of(content)
        path = self._free_path(generation, epoch)
        write(path, content, Label(self._run_id, samples), opener)
        return path

    def _free_path(self, generation: int, epoch: int) -> Path:
        if self._is_file:
            return self._path
        run = re.sub(r"[^\w-]", "_", self._run_id)[:40].lstrip("-") or "run"
        names = (f"{run}-final-{name_of(generation, epoch, copy)}" for copy in itertools.count(1))
        return next(self._path / name for name in names if not os.path.lexists(self._path / name))


class _Donors:
    """The peers that we can download from. From `hold` until `release`, they do not exit at the run's end."""

    def __init__(self, node: DHTNode, run_id: str, members: list[Member]) -> None:
        self._node, self._run_id, self._members = node, run_id, members
        self._reports: dict[Member, StatusReport] = {}
        self._misses = dict.fromkeys(members, 0)
        self._tasks, self._changed = Tasks(), Signal()

    async def hold(self) -> None:
        await asyncio.gather(*(self._ask(member, holds=True) for member in self._members))
        for member in self._members:
            self._tasks.spawn(self._keep_asking(member))

    async def release(self) -> None:
        await self.aclose()
        await asyncio.gather(*(self._ask(member, holds=False) for member in self._members))

    async def aclose(self) -> None:
        await self._tasks.aclose()

    async def await_conclusion(self, generation: int) -> bool:
        """Return whether one has the final state. All may have died, or be in no step for a long time."""

        def has_concluded() -> bool:
            return any(b.has_concluded and b.progress.version.generation == generation for b in self._reports.values())

        def is_settled() -> bool:
            if any(report.progress.version.generation > generation for report in self._reports.values()):
                raise StateError("the run was rolled back meanwhile, and goes on; run `covey stop` again")
            return has_concluded() or all(misses >= _MISSES for misses in self._misses.values())

        await self._changed.until(is_settled, _STEP_SECONDS)
        return has_concluded()

    async def _keep_asking(self, member: Member) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            await self._ask(member, holds=True)

    async def _ask(self, member: Member, *, holds: bool) -> None:
        request = StatusRequest(member, secrets.token_bytes(16), None, saves=False, holds=holds)
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                self._reports[member] = await request_status(self._node.host, self._run_id, request, member)
            self._misses[member] = 0
        except (PeerError, TimeoutError):
            self._reports.pop(member, None)
            self._misses[member] += 1
        self._changed.notify()


class Stopper:
    """`say` gets a line for the user at each stage."""

    def __init__(self, node: DHTNode, run_id: str, output: Path, say: Callable[[str], None]) -> None:
        self._node, self._run_id, self._path, self._say = node, run_id, output, say

    async def stop(self) -> None:
        self._node.host.check_is_member("stop one")
        overview, milestone = await look_up(self._node, self._run_id)
        peers = overview.furthest_first() if overview else []
        has_finished = milestone.is_end and all(peer.version.generation <= milestone.generation for _, peer in peers)
        members = [member for member, peer in peers if not (member.is_client or peer.is_auxiliary)]
        if has_finished:
            self._say(f"The run has already finished, at epoch {milestone.epoch}.")
            versions = [peer.version for member, peer in peers if member in members]
            if not any((version.generation, version.epoch) >= milestone for version in versions):
                self._say("No peer with its state remains, so nothing was saved. Look for the peers' own checkpoints.")
                return
        output = Output(self._path, self._run_id)
        async with contextlib.aclosing(_Donors(self._node, self._run_id, members)) as donors:
            await donors.hold()
            earlier = None
            if not has_finished:
                async with contextlib.AsyncExitStack() as on_failure:
                    on_failure.push_async_callback(donors.release)
                    earlier = await self._dry_run(output)
                    milestone = await self._end()
                    on_failure.pop_all()
            await self._save(output, await donors.await_conclusion(milestone.generation), earlier)
            await donors.release()

    async def _dry_run(self, output: Output) -> dict[str, Any] | None:
        """Only a real checkpoint shows that there is room for one. It also serves if all peers die before the end."""
        try:
            content: dict[str, Any] = await fetch(self._node, self._run_id, CHECKPOINT)
        except StateError:  # A run with nothing to save can still be stopped.
            return None
        try:
            await in_worker(output.write, content, drafting)
        except CheckpointError as error:
            raise CheckpointError(f"{error}. The run was not stopped; choose another --output") from error
        return content

    async def _end(self) -> Milestone:
        overview, milestone = await look_up(self._node, self._run_id)
        if overview:
            (_, furthest), *_ = peers = overview.furthest_first()
            if furthest.version.generation >= milestone.generation:
                milestone = Milestone(furthest.version.generation, furthest.epoch)
            milestone = milestone._replace(epoch=max(milestone.epoch, 0))
            await announce(self._node, self._run_id, milestone, [member for member, _ in peers if not member.is_client])
            self._say(f"Stopped the run at epoch {milestone.epoch}. Its {len(peers)} peers finish at their next step.")
        return milestone

    async def _save(self, output: Output, is_final: bool, earlier: dict[str, Any] | None) -> None:
        try:
            content = await fetch(self._node, self._run_id, CHECKPOINT)
        except CoveyError as error:
            if earlier is None:
                raise StateError(f"the run has ended, but nothing was saved: {error}. {_RETRY}") from error
            path, epoch = await in_worker(output.write, earlier), position_of(earlier).epoch
            raise StateError(
                f"no peer delivered the final state, so {path} has that of epoch {epoch}, from just before. {_RETRY}"
            ) from error
        try:
            path = await in_worker(output.write, content)
        except CheckpointError as error:
            raise CheckpointError(f"{error}. {_RETRY}, with another --output") from error
        if not is_final:
            self._say("No peer has taken its last step yet, so this is the latest state that they have.")
        generation, epoch, _ = position_of(content)
        await record_save(self._node, self._run_id, Save.at(path, generation, epoch))
        self._say(f"Saved epoch {epoch} to {path}")
