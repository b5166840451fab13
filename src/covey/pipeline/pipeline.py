"""The public class. It checks each call, and `peer.py` carries it out."""

import atexit
import contextlib
import math
import os
import signal
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, SupportsFloat

import torch

from covey.checkpoint import export
from covey.checkpoint.stages import read_stages
from covey.compression import CompressionBase
from covey.compression.adaptive import concrete_codecs
from covey.compression.registry import check_is_codec, known_codecs
from covey.dht import DHT
from covey.errors import CheckpointError, NotRunningError, StageError
from covey.net import PeerID
from covey.optim import Left
from covey.optim.config import Config, configure
from covey.optim.lifecycle import EpochCallback
from covey.optim.training.change_checks import check_number_of, settings_from
from covey.optim.training.inner_optimizer import OptimizerSpec, has_instances
from covey.optim.training.schedule import SchedulerSpec
from covey.pipeline.attempt import Loss, Rules
from covey.pipeline.feeder import Sizer, batch_from
from covey.pipeline.peer import Peer
from covey.pipeline.split import Factory, Split
from covey.pipeline.stage import Recipe
from covey.run.changes import Change
from covey.run.progress import Activity
from covey.run.saves import Save
from covey.run.service import LoopThread
from covey.run.version import Version
from covey.utils.checks import check_count
from covey.utils.signals import TERMINATION

_SETTINGS = {
    *("max_epochs", "max_grad_norm", "grad_compression", "offload_optimizer", "peer_name", "bandwidth"),
    *("matchmaking_time", "averaging_timeout", "load_state_timeout", "shutdown_timeout"),
}


class Pipeline:
    """Trains a model of which this peer holds one stage, together with every peer that has the same `run_id`.

    In each epoch, all stages take one step on the same batches, as one machine would. Peers may join, leave or die at
    any time, as long as each stage keeps a replica or a checkpoint.

    Args:
        dht: The swarm.
        run_id: The name of the run within the swarm.
        stages: A function for each stage that builds its module, or a `Split`. A peer calls only that of its own stage.
        loss: From the last stage's output and a batch's targets to the batch's mean loss.
        optimizer: A function from a stage's parameters to an optimizer, or to a list of them.
        target_batch_size: The samples of an epoch, in whole batches.
        stage: This peer's stage. With None it goes to the slowest, and moves when the balance changes.
        scheduler: A function from an optimizer to a scheduler, which is stepped once for each epoch.
        batch_size: From a batch's inputs and targets to the number of items that its loss is the mean over, such as
            tokens. By default it is the length of the batch's first tensor.
        activation_compression: The codec in which this peer sends activations and their gradients.
        max_in_flight: How many batches' activations this peer keeps at most. By default it is twice the number of
            peers in its stage and the later ones, shared among its stage's replicas.
        **settings: As for the Optimizer: `max_epochs`, `max_grad_norm`, `grad_compression`, `offload_optimizer`,
            `peer_name`, `bandwidth`, `matchmaking_time`, `averaging_timeout`, `load_state_timeout` and
            `shutdown_timeout`.
    """

    def __init__(
        self,
        *,
        dht: DHT,
        run_id: str,
        stages: Sequence[Factory] | Split,
        loss: Loss,
        optimizer: OptimizerSpec,
        target_batch_size: int,
        stage: int | None = None,
        scheduler: SchedulerSpec | None = None,
        batch_size: Sizer | None = None,
        activation_compression: CompressionBase | None = None,
        max_in_flight: int | None = None,
        **settings: Any,
    ) -> None:
        if unknown := sorted(settings.keys() - _SETTINGS):
            raise TypeError(f"Pipeline() got an unexpected keyword argument {unknown[0]!r}")
        if has_instances(optimizer) or isinstance(scheduler, torch.optim.lr_scheduler.LRScheduler):
            raise TypeError("optimizer and scheduler must be functions that make them, since a peer builds its stage")
        if not callable(loss):
            raise TypeError(f"loss must be a function of the last stage's output and the targets, not {loss!r}")
        split = stages if isinstance(stages, Split) else Split(stages)
        settings |= {"run_id": run_id, "target_batch_size": target_batch_size}
        config = configure(settings, can_offload=True, has_narrow_weights=False)
        in_flight = None if max_in_flight is None else check_count("max_in_flight", max_in_flight)
        rules = Rules(loss, activation_compression and _check_known(activation_compression), in_flight)
        index = None if stage is None else split.index_of(stage)

        self.run_id, self._size_of, self._thread = run_id, batch_size, LoopThread(dht, config.shutdown_timeout)
        self._callbacks: list[tuple[EpochCallback, int]] = []
        self._peer = Peer(self._thread, Recipe(split, optimizer, scheduler, config), rules, index, batch_size)
        self._peer.on_version = self._report_epoch
        atexit.register(self.shutdown)
        self._thread.resources.callback(atexit.unregister, self.shutdown)

    @property
    def module(self) -> torch.nn.Module:
        """This peer's stage. A peer that moves gets another."""
        return self._peer.replica.stage.module

    @property
    def stage(self) -> int:
        return self._peer.replica.index

    @property
    def local_epoch(self) -> int:
        """How many epochs lie behind this stage's weights."""
        return self._peer.replica.version.epoch

    @property
    def generation(self) -> int:
        """It grows with each rollback."""
        return self._peer.replica.version.generation

    @property
    def finished(self) -> bool:
        return self._peer.is_finished

    @property
    def config(self) -> Config:
        """The settings, with the run's changes."""
        return self._peer.replica.stage.amender.config

    @property
    def peer_id(self) -> PeerID:
        return self._peer.id

    @property
    def last_round(self) -> dict[PeerID, int]:
        """Whose samples, and how many, made the last epoch. It is empty after loading a checkpoint."""
        commit = self._peer.replica.commit
        return {PeerID(id_): samples for id_, samples in commit.shares} if commit else {}

    @property
    def last_loss(self) -> float:
        """The mean over the last epoch's samples, or NaN if that is not known."""
        commit = self._peer.replica.commit
        return commit.loss / commit.tally.samples if commit else math.nan

    def fit(self, batches: Iterable[tuple[Any, Any]] | None = None) -> None:
        """Train until the run ends. Only a peer of the first stage reads its `batches`, which are inputs and targets.

        It passes over them again and again. An iterator is read once, and the run ends when all peers' have run out.

        Raises:
            StageError: This peer's stage, or its data, fails on every batch, or keeps giving absurd gradients.
            MismatchError: The run has other settings, or its replicas of this stage differ from this one.
            StateError: Five downloads of the stage in a row have failed.
            CheckpointError: The save at the run's end, or on leaving, has failed.
            Left: The peer has left, as it was asked to.
        """
        self._peer.feeder.feed_from(batches)
        with self._taking_part():
            self._peer.fit()

    def evaluate(self, batches: Iterable[tuple[Any, Any]]) -> float:
        """Return the mean loss on these batches, with all stages in eval mode. Call it on any peer.

        The other stages serve it while they are in `fit` or in `evaluate`, and the run trains on afterwards.

        Raises:
            StageError: A stage has raised, or has not been there within `averaging_timeout`.
        """
        if not (own := [batch for pair in batches if (batch := batch_from(pair, self._size_of)).size]):
            raise ValueError("there are no batches to evaluate")
        with self._taking_part():
            results = self._peer.evaluate(own)
        if error := next(filter(None, (result.error for result in results)), None):
            raise StageError(f"a batch could not be evaluated, because {error}")
        return math.fsum(each.loss * each.samples for each in results) / sum(each.samples for each in results)

    def add_epoch_callback(self, callback: EpochCallback, every: int = 1) -> None:
        """Call `callback(previous, epoch)` on reaching or jumping a multiple of `every`, and after a rollback."""
        if not callable(callback):
            raise TypeError(f"callback must be a function of (previous, epoch), not {callback!r}")
        self._callbacks.append((callback, check_count("every", every)))

    def publish_metrics(self, *, weight: float | None = None, **metrics: SupportsFloat) -> None:
        """Offer numbers to the run's monitors, which get the loss anyway."""
        self._peer.service.log.add_metrics(metrics, weight)

    def change(self, *, at_epoch: int = 0, **settings: Any) -> None:
        """Change `target_batch_size`, `max_epochs` or the optimizer's hyperparameters, as the Optimizer's does."""
        change = Change(settings_from(settings), epoch=check_number_of("at_epoch", at_epoch, 0))
        requests = self._peer.service.requests
        requests.add(requests.name(self._peer.check_change(change), self.local_epoch))

    def resume(self, folder: str | os.PathLike[str], *, every: int = 10, keep: int = 3) -> None:
        """Offer the run what the folder holds, and save this stage there periodically, on leaving, and at the end.

        `fit` then goes on from the newest epoch that every stage has, in a live peer or in a folder.
        """
        self._peer.replica.checkpoints.use(Path(folder), every, keep)
        self._peer.follow_checkpoints()

    def roll_back(self, epoch: int, hyperparameters: Mapping[str, Any] | None = None) -> None:
        """Return all stages to their checkpoints of this epoch, as a new generation, with any new hyperparameters."""
        if hyperparameters:
            self._peer.check_change(Change(settings_from(hyperparameters)))
        with self._taking_part():
            self._peer.roll_back(check_count("epoch", epoch))
        if hyperparameters:
            self.change(**hyperparameters)

    def finish(self) -> None:
        """End the run for all peers, at its last whole epoch."""
        with self._taking_part():
            self._peer.finish()

    def export(self, output: str | os.PathLike[str], *, frozen: bool = False) -> list[Path]:
        """Join the stages of this peer's epoch, as `covey export` does, and return the files.

        They come from this peer's folder if it has them all, and otherwise from the other peers.
        """
        peer, version = self._peer, self._peer.replica.version
        if self.finished and (end := peer.service.control.milestone) > (version.generation, version.epoch):
            raise CheckpointError(f"the run finished at epoch {end.epoch}, and this peer has epoch {version.epoch}")
        folder, content = peer.replica.checkpoints.folder, None
        if folder and not frozen:
            with contextlib.suppress(CheckpointError):
                content = read_stages(folder, self.run_id, version.history)
        if content is None:
            self._check_alive()
            with peer.service.busy():
                content = peer.service.call(lambda: peer.service.fetch_stages(export.WITH_FROZEN * frozen))
        files = export.Export.of_content(content, "the run", frozen=frozen).write(path := Path(output).expanduser())
        peer.service.note_save(Save.at(path, version.generation, version.epoch, is_export=True))
        return files

    def request_leave(self) -> None:
        """Make `fit` hand over, save, shut down and raise `covey.optim.Left`. Safe in a signal handler."""
        self._peer.request_leave()

    def leave_on_signal(self, *numbers: int) -> None:
        """From now on, answer these signals with `request_leave`. The default is SIGTERM."""
        earlier = {number: signal.getsignal(number) or signal.SIG_DFL for number in numbers or TERMINATION}

        def handle(number: int, _: object) -> None:
            if self.is_alive() and not self.finished:
                self.request_leave()
            else:
                signal.signal(number, earlier[number])
                signal.raise_signal(number)

        for number in earlier:
            signal.signal(number, handle)

    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def shutdown(self) -> None:
        """Save if there is a folder, and leave. After the run's end, stay for peers that export. Safe to repeat."""
        peer = self._peer
        try:
            if self.is_alive():
                peer.service.membership.publish(activity=Activity.AWAY)
                peer.replica.try_to_save()
                if self.finished:
                    peer.service.call(peer.service.await_exporters)
        finally:
            self._thread.shutdown()
            peer.replica.checkpoints.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.shutdown()

    def __repr__(self) -> str:
        return f"Pipeline(run_id={self.run_id!r}, stage={self.stage}, local_epoch={self.local_epoch})"

    @contextlib.contextmanager
    def _taking_part(self) -> Iterator[None]:
        self._check_alive()
        try:
            with contextlib.ExitStack() as on_failure:
                on_failure.callback(self._peer.replica.try_to_save)  # No other peer may have this stage.
                yield
                on_failure.pop_all()
        finally:
            if self._peer.has_left:
                self.shutdown()
        if self._peer.has_left:
            raise Left

    def _check_alive(self) -> None:
        if not self.is_alive():
            raise NotRunningError("this Pipeline, or its DHT, was shut down")

    def _report_epoch(self, before: Version) -> None:
        now = self._peer.replica.version
        for callback, every in list(self._callbacks):
            if now.generation != before.generation or now.epoch // every != before.epoch // every:
                callback(before.epoch, now.epoch)


def _check_known(codec: CompressionBase) -> CompressionBase:
    """A receiver knows a codec by its number alone."""
    chosen = concrete_codecs(check_is_codec("activation_compression", codec))
    if not set(map(repr, chosen)) <= set(map(repr, known_codecs())):
        raise ValueError(f"activation_compression must be built in, or registered on all peers, unlike {codec!r}")
    return codec
