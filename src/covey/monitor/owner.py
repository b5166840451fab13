"""What only the monitor's owner may ask of its server. The owner shows a key, which the monitor has printed."""

import asyncio
import concurrent.futures
import contextlib
import secrets
import tempfile
import threading
from collections.abc import Coroutine
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec

from covey.errors import CoveyError
from covey.monitor.actions import Actions
from covey.monitor.watching import Watch
from covey.net.frames import Count

T = TypeVar("T")

_MOST_DOWNLOADS, _ACTION_SECONDS = 2, 3600.0


class Request(msgspec.Struct):
    action: Literal["look", "save", "download", "change_rate", "stop", "roll_back"]
    rate: float = 0.0
    group: Count | None = None
    generation: Count = 0
    epoch: Count = 0


class Owner:
    """Its methods block, and are for the server's threads."""

    def __init__(self, checkpoints: Path | None) -> None:
        self.key, self._checkpoints = secrets.token_urlsafe(18), checkpoints
        self.invitation: str | None = None
        self.loop: asyncio.AbstractEventLoop | None = None  # The monitor's, once it has joined.
        self._downloads: dict[str, tuple[tempfile.TemporaryDirectory[str], Path]] = {}
        self._acting = threading.Lock()

    def admits(self, authorization: str) -> bool:
        return secrets.compare_digest(authorization.encode(), f"Bearer {self.key}".encode())

    def close(self) -> None:
        while self._downloads:
            self._downloads.popitem()[1][0].cleanup()

    def answer(self, watch: Watch | None, request: Request) -> dict[str, Any]:
        actions = Actions(watch, self._checkpoints) if watch else None
        if request.action == "look":
            about = {"folder": str(actions.folder), "restorable": self._run(actions.restorable())} if actions else {}
            return {"invitation": self.invitation, **about}
        if actions is None:
            raise CoveyError("this monitor watches no such run")
        if request.action == "stop":  # It must work while another action waits for a run that hangs.
            return {"message": self._run(actions.stop())}
        if not self._acting.acquire(blocking=False):
            raise CoveyError("another action is still under way")
        try:
            match request.action:
                case "save":
                    return {"message": self._run(actions.save())}
                case "change_rate":
                    return {"message": self._run(actions.change_rate(request.rate, request.group))}
                case "roll_back":
                    return {"message": self._run(actions.roll_back(request.generation, request.epoch))}
            return self._prepare_download(actions)
        finally:
            self._acting.release()

    def take_download(self, ticket: str) -> tuple[tempfile.TemporaryDirectory[str], Path] | None:
        """A browser cannot show the key when it saves a file, so it shows a ticket, which works once."""
        return self._downloads.pop(ticket, None)

    def _prepare_download(self, actions: Actions) -> dict[str, Any]:
        while len(self._downloads) >= _MOST_DOWNLOADS:
            self._downloads.pop(next(iter(self._downloads)))[0].cleanup()
        with contextlib.ExitStack() as on_failure:
            on_failure.callback((scratch := tempfile.TemporaryDirectory(prefix="covey-")).cleanup)
            path = self._run(actions.export(Path(scratch.name)))
            self._downloads[ticket := secrets.token_urlsafe(18)] = scratch, path
            on_failure.pop_all()
        return {"message": f"The download of {path.name} has begun.", "ticket": ticket}

    def _run(self, work: Coroutine[Any, Any, T]) -> T:
        if self.loop is None:
            work.close()
            raise CoveyError("the monitor is still joining the swarm")
        try:
            return asyncio.run_coroutine_threadsafe(asyncio.wait_for(work, _ACTION_SECONDS), self.loop).result()
        except TimeoutError:
            raise CoveyError("the run has not done that within an hour") from None
        except concurrent.futures.CancelledError:
            raise CoveyError("the monitor is shutting down") from None
