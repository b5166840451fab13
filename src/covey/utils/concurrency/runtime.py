"""The threads that covey adds to a process: one event loop, and workers for what would stall it."""

import asyncio
import atexit
import collections
import contextlib
import functools
import os
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from covey.utils import environment
from covey.utils.concurrency.loops import new_loop
from covey.utils.concurrency.tasks import outcome_of, settle

T = TypeVar("T")

_WORKER_IDLE_SECONDS = 5.0
_TRANSFER_SWITCH_INTERVAL = 0.0002
_MOST_IO_THREADS = 8
_EXIT_SECONDS = 30.0


class _Runtime:
    # Daemon threads, not an executor: that would refuse work once the main thread has returned,
    # while other threads may still be training.

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.loop: asyncio.AbstractEventLoop | None = None
        self.loop_thread: threading.Thread | None = None
        self.jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self.idle_workers = threading.Semaphore(0)
        self.computing: set[threading.Event] = set()  # One for each such job, set when it has ended.
        self.transfers = 0
        self.usual_switch_interval = 0.0

    def work(self) -> None:
        while True:
            try:
                self.jobs.get(timeout=_WORKER_IDLE_SECONDS)()
            except queue.Empty:
                if self.idle_workers.acquire(blocking=False):
                    return


_runtime = _Runtime()


def background_loop() -> asyncio.AbstractEventLoop:
    """Return the loop that serves every service in this process, starting it on first use."""
    with _runtime.lock:
        if _runtime.loop is None:
            _runtime.loop = new_loop()
            _runtime.loop_thread = threading.Thread(target=_run, args=[_runtime.loop], name="covey-loop", daemon=True)
            _runtime.loop_thread.start()
        return _runtime.loop


def _run(loop: asyncio.AbstractEventLoop) -> None:
    while True:
        # asyncio stops when a task raises one of these. The task has it already, and every other service must go on.
        with contextlib.suppress(SystemExit, KeyboardInterrupt):
            loop.run_forever()


def on_background_loop() -> bool:
    return threading.current_thread() is _runtime.loop_thread


def io_threads() -> int:
    """How many workers may move a fast link's data: one for each core beyond the training thread's and the loop's."""
    cores = os.cpu_count() or 1
    if sys.platform == "linux":
        cores = len(os.sched_getaffinity(0))
    return environment.number("COVEY_IO_THREADS", min(max(cores - 2, 0), _MOST_IO_THREADS))


def in_worker(function: Callable[..., T], *args: Any, only_waits: bool = False) -> asyncio.Future[T]:
    """Run a blocking function on a worker thread. Cancelling abandons its result, but does not stop it.

    The process lets it finish before it exits, unless it `only_waits`, as for the network or a lock.
    """
    loop, has_ended, computing = asyncio.get_running_loop(), threading.Event(), _runtime.computing
    future: asyncio.Future[T] = loop.create_future()
    calls = [functools.partial(function, *args)]  # Popped, so that its tensors are freed before it has ended.

    def job() -> None:
        outcome = outcome_of(calls.pop())
        _runtime.idle_workers.release()
        with contextlib.suppress(RuntimeError):  # The caller's own loop has closed meanwhile.
            loop.call_soon_threadsafe(settle, future, outcome)
        del outcome
        computing.discard(has_ended)
        has_ended.set()

    if not only_waits:
        computing.add(has_ended)
    _runtime.jobs.put(job)
    if not _runtime.idle_workers.acquire(blocking=False):
        threading.Thread(target=_runtime.work, name="covey-worker", daemon=True).start()
    return future


@atexit.register
def _let_workers_finish() -> None:
    """A thread that comes out of torch while Python is ending aborts the process. Services have shut down by now."""
    deadline, jobs = time.monotonic() + _EXIT_SECONDS, _runtime.computing.copy()
    for has_ended in jobs:
        has_ended.wait(deadline - time.monotonic())
    if jobs and _runtime.loop:
        _runtime.loop.call_soon_threadsafe((has_freed_results := threading.Event()).set)
        has_freed_results.wait(deadline - time.monotonic())


class WorkQueue:
    """Blocking jobs that run in order of submission, a few at a time."""

    def __init__(self, workers: int = 2) -> None:
        self._idle = workers
        self._waiting: collections.deque[tuple[Callable[[], Any], asyncio.Future[Any]]] = collections.deque()
        self._unfinished: set[asyncio.Future[Any]] = set()

    def submit(self, function: Callable[[], T]) -> asyncio.Future[T]:
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._waiting.append((function, future))
        self._unfinished.add(future)
        self._dispatch()
        return future

    def clear(self) -> None:
        """Cancel the jobs that have not started."""
        while self._waiting:
            self._unfinished.remove(future := self._waiting.pop()[1])
            future.cancel()

    async def join(self) -> None:
        """Wait for the jobs that have been submitted so far."""
        if self._unfinished:
            await asyncio.wait(list(self._unfinished))

    def _dispatch(self) -> None:
        while self._idle and self._waiting:
            self._idle -= 1
            function, future = self._waiting.popleft()
            in_worker(function).add_done_callback(functools.partial(self._finish, future))

    def _finish(self, future: asyncio.Future[T], job: asyncio.Future[T]) -> None:
        self._idle += 1
        self._unfinished.remove(future)
        settle(future, job.exception() or job.result())
        self._dispatch()


@contextlib.contextmanager
def prompt_gil() -> Iterator[None]:
    """Shorten the interpreter's switch interval while a transfer runs.

    Each system call gives up the GIL, and a thread in pure Python then keeps it for a whole interval.
    """
    with _runtime.lock:
        _runtime.transfers += 1
        if _runtime.transfers == 1:
            _runtime.usual_switch_interval = sys.getswitchinterval()
            sys.setswitchinterval(min(_TRANSFER_SWITCH_INTERVAL, _runtime.usual_switch_interval))
    try:
        yield
    finally:
        with _runtime.lock:
            _runtime.transfers -= 1
            if _runtime.transfers == 0:
                _restore_switch_interval()


def _restore_switch_interval() -> None:
    # The interpreter truncates to microseconds, which would lose one on each round trip.
    sys.setswitchinterval(_runtime.usual_switch_interval + 5e-7)


def _start_afresh_after_fork() -> None:
    global _runtime
    if _runtime.transfers:
        _restore_switch_interval()
    _runtime = _Runtime()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh_after_fork)
