"""Hivemind's services are processes or threads, and programs treat them so."""

import functools
import threading

from covey.utils.concurrency.service import Service
from covey.utils.signals import wait_for


class ProcessLike(Service):
    def start(self) -> None:
        self.run_in_background(await_ready=False)

    def terminate(self) -> None:
        self.shutdown()

    def kill(self) -> None:
        self.shutdown()

    def join(self, timeout: float | None = None) -> None:
        """Wait until it has been shut down."""
        with self._life_lock:
            has_ended = self._has_ended
        wait_for(has_ended, timeout)

    @functools.cached_property
    def _has_ended(self) -> threading.Event:
        return threading.Event()

    async def _wind_down(self) -> None:
        try:
            await super()._wind_down()
        finally:
            with self._life_lock:
                self._has_ended.set()
