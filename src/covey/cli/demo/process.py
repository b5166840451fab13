"""A peer process, as its supervisor sees it."""

import collections
import contextlib
import os
import queue
import subprocess
import sys
import threading
from typing import IO, cast

import msgspec

from covey.cli.demo.messages import Joined, Order, Report, Result, Status, to_line

_KEPT_LOG_LINES = 30


class PeerProcess:
    """Starts a peer. Its reports go to `inbox`, followed by None once it has ended."""

    def __init__(self, name: str, inbox: "queue.SimpleQueue[tuple[PeerProcess, Report | None]]") -> None:
        self.name = name
        self.joined: Joined | None = None
        self.status: Status | None = None
        self.result: Result | None = None
        self.was_killed = False
        self.log: collections.deque[str] = collections.deque(maxlen=_KEPT_LOG_LINES)
        self._inbox = inbox
        self._process = subprocess.Popen(
            # -P keeps the working directory off the import path. The name is for `ps`.
            [sys.executable, "-P", "-m", "covey.cli.demo.peer", name],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env={**os.environ, "OMP_NUM_THREADS": "1", "COVEY_COLORS": "0", "PYTHONIOENCODING": "utf-8"},
            # Ctrl-C goes to the supervisor alone, which then ends its peers.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        self._orders = cast(IO[bytes], self._process.stdin)
        threading.Thread(target=self._forward_reports, daemon=True).start()

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def samples_counted(self) -> int:
        return self.status.samples_counted if self.status else 0

    @property
    def state(self) -> str:
        if self.was_killed:
            return "killed"
        if self.result:
            return "done"
        if self._process.returncode:
            return "failed"
        if self.samples_counted:
            return "training"
        return "joining" if self.joined else "starting"

    @property
    def exit_status(self) -> int:
        return self._process.wait()

    def tell(self, order: Order) -> None:
        with contextlib.suppress(OSError):  # If it has died, the inbox will say so.
            self._orders.write(to_line(order))
            self._orders.flush()

    def record(self, report: Report) -> None:
        match report:
            case Joined():
                self.joined = report
            case Status():
                self.status = report
            case Result():
                self.result = report

    def kill(self) -> None:
        """Send SIGKILL, which leaves the peer no chance to say goodbye."""
        self.was_killed = True
        self._process.kill()
        self._process.wait()
        with contextlib.suppress(OSError):
            self._orders.close()

    def _forward_reports(self) -> None:
        log_reader = threading.Thread(target=self._keep_log, daemon=True)
        log_reader.start()
        decoder = msgspec.json.Decoder(Report)
        with cast(IO[bytes], self._process.stdout) as lines:
            for line in lines:
                try:
                    self._inbox.put((self, decoder.decode(line)))
                except ValueError:  # Some library printed it.
                    self._add_to_log(line)
        log_reader.join()
        self._process.wait()
        self._inbox.put((self, None))

    def _keep_log(self) -> None:
        with cast(IO[bytes], self._process.stderr) as lines:
            for line in lines:
                self._add_to_log(line)

    def _add_to_log(self, line: bytes) -> None:
        if text := line.decode(errors="replace").rstrip():
            self.log.append(text)
