"""The Optimizer's calls for a long run: evaluating, leaving and resuming, rolling back, finishing and exporting."""

import atexit
import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Any

from covey.errors import CheckpointError
from covey.optim.checkpoint_policy import Scaler
from covey.optim.guard import Guard
from covey.optim.peer import Peer
from covey.optim.strategies import Strategy
from covey.optim.training.display import Average
from covey.optim.training.hyperparameters import GivenOverrides
from covey.optim.training.inner_optimizer import model_groups
from covey.utils.checks import check_count
from covey.utils.signals import TERMINATION

if TYPE_CHECKING:
    from covey.optim.site import Site

EpochCallback = Callable[[int, int], object]


class Left(SystemExit):
    """This peer has handed over, saved and left, as it was asked to. Uncaught, it ends the program as SIGTERM would."""

    def __init__(self) -> None:
        super().__init__(128 + signal.SIGTERM)


class Lifecycle:
    """A base of `Optimizer`. It also wraps each call that may move the run on, such as `step`, in `_training`."""

    _peer: "Peer | Site"

    def __init__(self, strategy: Strategy) -> None:
        self._guard = Guard(*self._peer.states, strategy, self._peer.is_alive)
        self._callbacks: list[tuple[EpochCallback, int]] = []
        self._reported = self._place()
        self._is_reporting = self._shows_shared_weights = self._is_signalled = False
        self._pauser: threading.Thread | None = None
        self._average: Average | None = None  # That the model holds, in place of its own weights.
        self._calls = 0  # That are under way.
        self._save_failure: str | None = None  # As last raised.

    @property
    def finished(self) -> bool:
        """Whether the run has ended. `step` then does nothing."""
        return self._peer.status.is_finished

    @property
    def generation(self) -> int:
        """It grows with each rollback, and when a finished run is extended."""
        return self._peer.status.generation

    def finish(self) -> None:
        """End the run for all peers, at its last whole epoch. Return once those that are live have the same weights."""
        with self._training():
            self._peer.run("finish", Peer.finish)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Nobody waits for this peer during the block. At its end, the peer catches up."""
        if self._pauser:
            yield
            return
        with self._changing_state():
            self._peer.run("paused", Peer.pause)
        self._raise_if_left()
        self._pauser = threading.current_thread()
        try:
            yield
        except _PauseInterrupted:
            pass
        finally:
            self._pauser = None
        with self._changing_state():
            self._peer.run("paused", Peer.go_on if not self._shows_shared_weights else Peer.leave_if_asked)
        self._conclude_call()

    @contextlib.contextmanager
    def shared_weights(self) -> Iterator[None]:
        """During the block the model has the weights and buffers that the peers last agreed on, not its local ones."""
        if self._shows_shared_weights or self.finished:
            yield
            return
        with self._changing_state():
            self._peer.run("shared_weights", Peer.show_shared_weights)
        self._shows_shared_weights = True
        try:
            self._end_pause_if_signalled()
            yield
        finally:
            self._shows_shared_weights = False
            if self._peer.is_alive():
                with self._changing_state():
                    self._peer.run("shared_weights", Peer.hide_shared_weights)
        self._end_pause_if_signalled()

    @contextlib.contextmanager
    def ema_weights(self) -> Iterator[None]:
        """During the block the model has the moving average of the shared weights. It needs `ema_decay`."""
        before = self._average
        self._show(Average.EMA)
        try:
            yield
        finally:
            if not self._peer.status.has_left:
                self._show(before)

    def eval(self) -> None:
        """With a schedule-free optimizer, give the model the weights to evaluate. With any other, do nothing."""
        if self._peer.states[1].is_schedule_free and self._average is None:
            self._show(Average.SCHEDULE_FREE)

    def train(self) -> None:
        """Undo `eval`."""
        if self._average is Average.SCHEDULE_FREE:
            self._show(None)

    def _show(self, average: Average | None) -> None:
        self._calls += 1
        try:
            with self._guard.calling():
                self._peer.run("eval", lambda peer: peer.display.show(average))
            self._average = average
        finally:
            self._calls -= 1

    def add_epoch_callback(self, callback: EpochCallback, every: int = 1) -> None:
        """Call `callback(previous, epoch)` on reaching or jumping a multiple of `every`, and after a rollback."""
        if not callable(callback):
            raise TypeError(f"callback must be a function of (previous, epoch), not {callback!r}")
        self._callbacks.append((callback, check_count("every", every)))

    def request_leave(self) -> None:
        """Make the present or the next `step` hand over, save, shut down and raise `Left`. Safe in a signal handler."""
        self._peer.request_leave()

    def leave_on_signal(self, *numbers: int) -> None:
        """From now on, answer these signals with `request_leave`. Call it on the main thread.

        The default is SIGTERM, and on Windows also Ctrl-Break.
        """
        earlier = {number: signal.getsignal(number) or signal.SIG_DFL for number in numbers or TERMINATION}

        def handle(number: int, _: object) -> None:
            if not self._is_signalled:
                if not self._peer.is_alive():  # No step will answer it, and the program must not become deaf.
                    signal.signal(number, earlier[number])
                    signal.raise_signal(number)
                    return
                self._is_signalled = True
                _tolerate_dead_workers()
                atexit.register(self._shut_down)  # The program may end without another step.
            self.request_leave()
            self._end_pause_if_signalled()

        for number in earlier:
            signal.signal(number, handle)

    def resume(
        self, folder: str | os.PathLike[str], *, every: int = 10, keep: int = 3, scaler: Scaler | None = None
    ) -> None:
        """Load the folder's newest checkpoint, if any. Then save there periodically, on leaving, and at the end."""
        with self._training():
            self._peer.save_periodically(Path(folder), every, keep, scaler)
            if self._peer.run("resume", Peer.prepare_to_resume):
                self._peer.load_checkpoint(Path(folder), scaler)
                self._reported = self._place()
                self._peer.run("resume", Peer.end_if_due)

    def roll_back(
        self,
        path: str | os.PathLike[str],
        hyperparameters: GivenOverrides | None = None,
        *,
        scaler: Scaler | None = None,
    ) -> Any:
        """Restore a checkpoint as a new generation, which all peers adopt. Return its `extra`.

        `hyperparameters` replace the optimizer's: a dict for all groups, or a list with one for each. A new `lr`
        rescales a schedule.
        """
        with self._training():
            return self._peer.load_checkpoint(Path(path), scaler, hyperparameters or {})

    def export(self, output: str | os.PathLike[str], *, frozen: bool = False, ema: bool = False) -> list[Path]:
        """Write the shared weights, or their moving average, as `covey export` does. Return the files.

        Raises:
            CheckpointError: A different file is in the way, or this peer lacks the run's latest state.
        """
        with self._guard.calling():
            return self._peer.run("export", lambda peer: peer.export(Path(output).expanduser(), frozen, ema))

    @contextlib.contextmanager
    def _training(self, *, is_step: bool = False) -> Iterator[None]:
        """Around a call that may move the run on."""
        if self._shows_shared_weights:
            raise RuntimeError("inside shared_weights() the model lacks its local steps, so it cannot train or load")
        if is_step and self._average:
            raise RuntimeError("after eval(), or inside ema_weights(), the model holds weights that cannot train")
        with self._changing_state(is_step=is_step):
            yield
        self._conclude_call()

    @contextlib.contextmanager
    def _changing_state(self, *, is_step: bool = False) -> Iterator[None]:
        self._peer.check_alive()
        self._calls += 1
        try:
            with self._guard.calling(is_step=is_step):
                yield
        finally:
            self._calls -= 1
            self._mirror_inner_optimizer()

    def _mirror_inner_optimizer(self) -> None:
        """Loading a state replaces these objects."""
        own, inner = self._peer.states
        self.state = inner.optimizer.state
        self.param_groups = model_groups(inner.groups, inner.trained, own.parameters)

    def _end_pause_if_signalled(self) -> None:
        """An evaluation could take longer than we have. A site's ranks would be stopped at different places."""
        is_evaluating = self._pauser is threading.current_thread() and not self._calls
        if self._is_signalled and is_evaluating and isinstance(self._peer, Peer):
            self._pauser = None
            raise _PauseInterrupted

    def _leave_if_asked(self) -> None:
        """Outside a step, so a site's ranks cannot agree on it."""
        if self._peer.is_alive():
            with self._guard.calling():
                self._peer.leave_if_asked()
            self._raise_if_left()

    def _raise_if_left(self) -> None:
        if self._peer.status.has_left:
            self._peer.shutdown()
            self._raise_if_unsaved()
            raise Left

    def _raise_if_unsaved(self) -> None:
        """Once, so that a program that catches it can go on to save or export elsewhere."""
        known, self._save_failure = self._save_failure, self._peer.status.save_failure
        if self._save_failure not in (None, known):
            raise CheckpointError(self._save_failure)

    def _shut_down(self) -> None:
        atexit.unregister(self._shut_down)
        try:
            with contextlib.suppress(Left):
                self._leave_if_asked()  # The signal may have ended the loop by killing its workers.
            if isinstance(self._peer, Peer):  # A site's ranks need not shut down together.
                self._peer.learner.withdraw_prediction()
        finally:
            self._guard.close()
            self._peer.shutdown()

    def _conclude_call(self) -> None:
        self._raise_if_left()
        if not self._is_reporting:  # A callback may pause, and so move on. That is reported after it.
            self._is_reporting = True
            try:
                self._report_epochs()
            finally:
                self._is_reporting = False
            self._raise_if_unsaved()

    def _report_epochs(self) -> None:
        """A pause that takes longer than its period must not keep this peer from ever training."""
        with self._true_weights() if self._due_callbacks() else contextlib.nullcontext():
            due, (_, previous), self._reported = self._due_callbacks(), self._reported, self._place()
            for callback in due:
                callback(previous, self._reported[1])
        if self._callbacks and self.finished and self._reported != self._place():  # No later step would report this.
            self._report_epochs()

    def _due_callbacks(self) -> list[EpochCallback]:
        if not self._callbacks:
            return []
        (generation, previous), (new_generation, epoch) = self._reported, self._place()
        return [
            callback
            for callback, every in self._callbacks
            if new_generation != generation or epoch // every != previous // every
        ]

    @contextlib.contextmanager
    def _true_weights(self) -> Iterator[None]:
        """In place of predicted ones. They may turn out to be a later epoch's."""
        if not self._peer.status.local_progress.has_offered:
            yield
            return
        with self._changing_state():
            self._peer.run("eval", Peer.hide_prediction)
        yield
        if self._peer.is_alive():
            with self._changing_state():
                self._peer.run("eval", Peer.show_prediction)

    def _place(self) -> tuple[int, int]:
        status = self._peer.status
        return status.generation, status.local_epoch


class _PauseInterrupted(Left):
    """Ends a pause from a signal handler."""


def _tolerate_dead_workers() -> None:
    """Schedulers signal a DataLoader's workers too. torch then raises wherever we are, which may be in the save."""
    if hasattr(signal, "SIGCHLD") and callable(earlier := signal.getsignal(signal.SIGCHLD)):

        def handle(number: int, frame: FrameType | None) -> None:
            with contextlib.suppress(RuntimeError):
                earlier(number, frame)

        signal.signal(signal.SIGCHLD, handle)
