"""This peer's stage under the name of its version, and how it comes to the version that a plan aims at."""

import logging
from collections.abc import Sequence
from typing import Any, Literal

import msgspec

from covey.averaging.state.transfer import Snapshot
from covey.checkpoint import export
from covey.checkpoint.folder import save_abandoned
from covey.checkpoint.stages import about
from covey.errors import CheckpointError, MismatchError, NotRunningError, PeerError, StateError
from covey.follow.layout import write_out
from covey.follow.messages import Edition
from covey.follow.publisher import Publisher
from covey.follow.series import Copy
from covey.net import PeerID
from covey.net.frames import decode, encode
from covey.pipeline.checkpoints import Checkpoints
from covey.pipeline.plan import Plan, is_staged_in, plain
from covey.pipeline.reports import Commit, Staged
from covey.pipeline.service import PipelineService
from covey.pipeline.stage import Recipe, Stage
from covey.run.background.transfer import export_prefix
from covey.run.progress import Activity, Place
from covey.run.saves import Save
from covey.run.version import Version, new_origin
from covey.tensors.nested import map_tensors
from covey.utils.concurrency.runtime import in_worker

logger = logging.getLogger(__name__)

_HISTORY_BYTES = 16
_DOWNLOAD_TRIES = 5

_Kind = Literal["state", "spare", "tied", "terms"]


class _Subject(msgspec.Struct, array_like=True):
    """Of a download."""

    kind: _Kind
    stage: int  # The donor may have moved to another.
    history: bytes
    tie: int = 0


class Replica:
    """`staged` is a gradient for `version`. Others may commit it, so it stays until another attempt begins."""

    version: Version
    commit: Commit | None  # That led to the version.
    staged: Staged | None
    _stage: Stage | None

    def __init__(self, service: PipelineService, recipe: Recipe, index: int) -> None:
        self._service, self._recipe, self._membership = service, recipe, service.membership
        run_id, self._me = recipe.config.run_id, service.membership.roster.me.id
        origin = new_origin(run_id, b"pipeline")
        arrivals = [other.version.arrival for other in self._membership.others() if other.version.arrival is not None]
        self._start = Version(
            history=origin.ljust(_HISTORY_BYTES), origin=origin, arrival=max(arrivals, default=-1) + 1
        )
        self.checkpoints, self._failed_downloads = Checkpoints(run_id, origin), 0
        self._membership.publish(activity=Activity.PAUSED, place=Place(index, len(recipe.split)))
        self.become(index)
        service.call(lambda: service.serve(run_id, self._provide))
        service.call(lambda: service.serve(export_prefix(run_id), self._provide_export))
        self.publisher = service.call(lambda: Publisher.start(service, self._copy_for_followers))

    @property
    def stage(self) -> Stage:
        if (stage := self._stage) is None:
            raise NotRunningError(f"this peer has not built stage {self.index} yet")
        return stage

    def become(self, index: int) -> None:
        """A replica of that stage, as it is at the start. The old one goes first, to make room."""
        self._stage, self.index = None, index
        self.version, self.commit, self.staged = self._start, None, None
        self._service.publish_place(stage=index)
        self._membership.publish(version=self._start, samples_per_second=0.0)
        (stage := Stage(self._recipe, index)).note_start()
        self._stage = stage
        self._name(self._start, None)

    def reach(self, plan: Plan) -> bool:
        """Return whether we have the plan's version now."""
        aim, stage = plan.target or plan.best, self.stage
        if self._me in plan.misfits:
            terms = self._download([plan.misfits[self._me]], _Subject("terms", stage.index, aim.history))
            stage.check_terms([(name, text) for name, text in terms or stage.terms], f"peer {plan.misfits[self._me]}")
            return False
        if not (holders := plan.holders[stage.index]):
            return plan.target is not None and self._replace_state(aim, plan.commit, plan.keepers[stage.index], "spare")
        if self._me in holders and self.version.history == aim.history:
            self._name(aim, self.commit)
        elif self._me in holders and plan.commit and is_staged_in(plan.commit, self.staged):
            with stage.lock:
                self._name(
                    Version(arrival=self._start.arrival), None, publishes=False
                )  # In case the step is cut short.
                stage.step(plan.commit)
                self._name(aim, plan.commit)
        elif not self._replace_state(aim, plan.commit, holders, "state"):
            return False
        return not plan.target or self._copy_ties(plan, aim)

    def reach_the_end(self) -> None:
        """Our program may have stood still while the others finished. They are then in no plan, but may still serve."""
        finals = {
            id_: plain(entry.status.version)
            for id_, entry in self._membership.entries().items()
            if entry.status.version.is_final and entry.status.place and entry.status.place.stage == self.index
        }
        ours, aim = self.version, max(finals.values(), key=lambda version: version.rank, default=self.version)
        if (aim.generation, aim.samples) > (ours.generation, ours.samples):
            self._replace_state(aim, None, [id_ for id_ in finals if finals[id_] == aim], "state")

    def restore_buffers(self) -> None:
        """Forward passes that no epoch has counted may have changed them."""
        if self._stage:
            self._stage.restore_buffers()

    def save(self) -> None:
        if (version := self.version).epoch and (folder := self.checkpoints.folder):
            with self._service.busy():
                if self.checkpoints.save(self.stage.index, version, self.content):
                    self._service.note_save(Save.at(folder, version.generation, version.epoch))

    def try_to_save(self) -> None:
        try:
            self.save()
        except CheckpointError as error:
            logger.error("Training goes on without a checkpoint of epoch %d: %s", self.version.epoch, error)

    def content(self, *, resumable: bool = True, frozen: bool = False) -> dict[str, Any]:
        """On any thread."""
        with (stage := self.stage).lock:
            return stage.content(resumable=resumable, frozen=frozen) | about(self.version, len(self._recipe.split))

    def _name(self, version: Version, commit: Commit | None, *, publishes: bool = True) -> None:
        is_same = version.history == self.version.history
        self.staged = self.staged if is_same else None
        self.version = msgspec.structs.replace(plain(version), arrival=self._start.arrival)
        self.commit = commit
        if publishes:
            self._membership.config = config = self.stage.amender.config
            self._membership.publish(version=self.version, max_epochs=config.max_epochs)
            self._service.announce_version()

    def _replace_state(self, aim: Version, commit: Commit | None, donors: Sequence[PeerID], kind: _Kind) -> bool:
        def restore(content: dict[str, Any]) -> None:
            with self.stage.lock:
                before = self.version, self.commit
                self._name(Version(), None, publishes=False)
                try:
                    self.stage.restore(content)
                except (StateError, MismatchError):  # It has changed nothing.
                    self._name(*before)
                    raise
                self._name(aim, commit)

        def restore_from_a_file(content: dict[str, Any]) -> None:
            """The optimizer keeps the tensors that it is given."""
            restore(content | {"stages": map_tensors(lambda tensor: tensor.clone(), content["stages"])})

        self._save_if_given_up(aim)
        if self._me in donors:
            with self._service.busy():
                return self.checkpoints.load(self.stage.index, aim.history, restore_from_a_file)
        if (content := self._download(donors, _Subject(kind, self.index, aim.history))) is None:
            return False
        with self._service.busy():
            restore(content)
        logger.info("Loaded stage %d of epoch %d from the swarm", self.stage.index, aim.epoch)
        return True

    def _save_if_given_up(self, aim: Version) -> None:
        ours, run_id = self.version, self._recipe.config.run_id
        is_given_up = ours.samples > aim.samples or (ours.epoch and ours.generation < aim.generation)
        if is_given_up:
            with self._service.busy():
                is_saved = self.checkpoints.has(self.stage.index, ours) and ours.generation == aim.generation
                name, folder = f"{run_id}-stage-{self.stage.index}", self.checkpoints.folder
                place = folder if is_saved else save_abandoned(self.content, name, ours, folder)
            logger.warning(
                "The run returns from epoch %d to %d. This stage is saved in %s", ours.epoch, aim.epoch, place
            )

    def _copy_ties(self, plan: Plan, aim: Version) -> bool:
        firsts = {number: min(self._recipe.split.tied[number]) for number in self.stage.ties}
        for number in plan.stale_ties(self.stage.index, firsts):
            subject = _Subject("tied", firsts[number], aim.history, number)
            if (content := self._download(plan.holders[firsts[number]][:1], subject)) is None:
                return False
            with self.stage.lock:
                self.stage.restore_tied(number, content)
        return True

    def _download(self, donors: Sequence[PeerID], subject: _Subject) -> Any:
        """Return None if the donors have gone, or have gone on."""
        service = self._service
        try:
            snapshot = service.wait(lambda: service.download(donors, encode(subject)))
            with service.busy():
                content = snapshot and export.value_of(snapshot, service.node.host.limits.state_bytes)
        except PeerError as error:
            self._failed_downloads += any(id_ in self._membership.roster.members for id_ in donors)
            if self._failed_downloads >= _DOWNLOAD_TRIES:
                raise StateError(f"could not download stage {self.stage.index}: {error}") from error
            return None
        self._failed_downloads = 0
        return content

    # On the event loop.

    async def _provide(self, encoded: bytes) -> Snapshot | None:
        """The asker may have heard of a commit before we have applied it."""
        subject: _Subject = decode(encoded, _Subject)
        if subject.kind == "spare":
            return await in_worker(self._take_spare_copy, subject)
        if (stage := self._stage) is None or stage.index != subject.stage:
            return None
        if subject.kind == "terms":
            return export.snapshot_of(list(stage.terms))
        await self._service.await_version(lambda version: version.history == subject.history, self._service.is_reaching)

        def take() -> Snapshot | None:
            with stage.lock:
                if self._stage is not stage or self.version.history != subject.history:
                    return None
                if subject.kind == "tied":
                    return export.snapshot_of(stage.tied_content(subject.tie))
                return export.snapshot_of(self.content(), is_copy=True)

        return await in_worker(take)

    def _take_spare_copy(self, subject: _Subject) -> Snapshot | None:
        """On a worker."""
        snapshots = []
        self.checkpoints.load(subject.stage, subject.history, lambda own: snapshots.append(export.snapshot_of(own)))
        return snapshots.pop() if snapshots else None

    def _copy_for_followers(self, edition: Edition) -> Copy:
        """On a worker."""
        with (stage := self.stage).lock:
            content, version = self.content(resumable=False, frozen=edition.frozen), self._membership.version
        weights = export.Export.of_content(content, "a pipeline", frozen=False, ema=edition.ema)
        description, buffer = write_out(weights._replace(weights=content["model"]), stage.frozen_weights(), edition)
        return Copy(version, description, buffer, stage.index, len(self._recipe.split))

    async def _provide_export(self, subject: bytes) -> Snapshot | None:
        subject, epoch = export.split_epoch(subject)
        if export.WITH_EMA in subject:
            raise CheckpointError(export.NO_EMA)
        await self._service.await_version(lambda version: version.epoch >= epoch, self._service.is_training)

        def take() -> Snapshot:
            content = self.content(resumable=subject == export.CHECKPOINT, frozen=export.WITH_FROZEN in subject)
            return export.snapshot_of(content, is_copy=True)

        return await in_worker(take)
