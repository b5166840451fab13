"""How a site's ranks enter a call together, and how the leader then tells the others what to do."""

import contextlib
import enum
import pickle
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from covey.cluster.comm.groups import ProcessGroup
from covey.errors import ClusterError, RankError, RankMismatchError
from covey.utils.text import describe

T = TypeVar("T")

_HEARTBEATS_PER_TIMEOUT = 4


class Call(enum.IntEnum):
    """Named as users know them."""

    Optimizer = enum.auto()
    step = enum.auto()
    load_state_from_peers = enum.auto()
    wait_for_delayed_updates = enum.auto()
    is_synchronized_with_peers = enum.auto()
    state_dict = enum.auto()
    load_state_dict = enum.auto()
    save_checkpoint = enum.auto()
    load_checkpoint = enum.auto()
    finish = enum.auto()
    paused = enum.auto()
    shared_weights = enum.auto()
    resume = enum.auto()
    export = enum.auto()
    change = enum.auto()
    eval = enum.auto()
    next = enum.auto()
    rollouts = enum.auto()
    get = enum.auto()


class _Kind(enum.Enum):
    COMMAND = enum.auto()
    STILL_BUSY = enum.auto()
    RETURN = enum.auto()
    RAISE = enum.auto()


class Coordinator:
    """A round or a download may outlast the group's timeout, so a busy leader sends heartbeats.

    `execute` carries out a command, on every rank.
    """

    def __init__(self, group: ProcessGroup, execute: Callable[..., Any]) -> None:
        self.comm, self._group, self._execute = group.get_global_communicator(), group, execute
        self.is_leader = self.comm.rank() == 0
        self.is_broken = self.is_leading = False
        self._lock, self._is_closed = threading.Lock(), threading.Event()
        if self.is_leader:
            threading.Thread(target=self._send_heartbeats, name="covey-site", daemon=True).start()

    def close(self) -> None:
        self._is_closed.set()

    def enter(self, call: Call, numbers: Sequence[int]) -> list[list[int]]:
        """Return each rank's numbers, of which there must be equally many in all calls."""
        with self.or_abort():
            rows = self.comm.gather_numbers([call, *numbers])
        for rank, (theirs, *_) in zip(self.comm.members, rows, strict=True):
            if theirs != rows[0][0]:
                raise RankMismatchError(
                    f"rank {self.comm.members[0]} called {Call(rows[0][0]).name}(), but rank {rank} called "
                    f"{Call(theirs).name}(); a site's ranks must all make the same calls"
                )
        return [row[1:] for row in rows]

    def lead(self, work: Callable[[], T]) -> T:
        """Run `work` on the leader, and its commands on all ranks. They all return or raise as it does."""
        if not self.is_leader:
            return self._follow()  # type: ignore[no-any-return]
        self.is_leading = True
        try:
            result = work()
        except Exception as error:
            with contextlib.suppress(RankError):
                self._end(_Kind.RAISE, _portable(error))
            raise
        except (KeyboardInterrupt, SystemExit):
            self._abort()
            raise
        self._end(_Kind.RETURN, result)
        return result

    def broadcast(self, *command: Any) -> Any:
        """From within the leader's `work`. Return what the command does there."""
        with self._lock, self.or_abort():
            self._send(_Kind.COMMAND, command)
            return self._execute(*command)

    def _follow(self) -> Any:
        with self.or_abort():
            while True:
                kind, content = self.comm.broadcast_object(None, 0)
                if kind is _Kind.COMMAND:
                    self._execute(*content)
                elif kind is not _Kind.STILL_BUSY:
                    break
        if kind is _Kind.RAISE:
            content.add_note(f"This was raised on rank {self.comm.members[0]}, which leads the site.")
            raise content
        return content

    def _end(self, kind: _Kind, content: object) -> None:
        with self._lock, self.or_abort():
            self.is_leading = False
            self._send(kind, content)

    def _send(self, kind: _Kind, content: object = None) -> None:
        self.comm.broadcast_object((kind, content), 0)

    def _send_heartbeats(self) -> None:
        with contextlib.suppress(RankError):  # The leader's next command raises it again.
            while not self._is_closed.wait(self._group.timeout / _HEARTBEATS_PER_TIMEOUT):
                with self._lock:
                    if self.is_leading:
                        self._send(_Kind.STILL_BUSY)

    @contextlib.contextmanager
    def or_abort(self) -> Iterator[None]:
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self._abort)
            yield
            on_failure.pop_all()

    def _abort(self) -> None:
        """A rank that stops halfway is out of step for good, and the others must not wait for it."""
        self.is_broken, self.is_leading = True, False
        self._group.abort("an earlier call of this site's Optimizer stopped halfway")


def _portable(error: Exception) -> Exception:
    try:
        return pickle.loads(pickle.dumps(error))  # type: ignore[no-any-return]
    except Exception:  # Its class decides what pickling raises.
        return ClusterError(describe(error))
