"""The objects that a C program holds, and who is using each.

A handle is a number that is never given out again, not an address, so a stale or made-up one does no harm.
"""

import contextlib
import itertools
import threading
from collections.abc import Iterator
from typing import TypeVar

from covey.cluster.c.errors import HandleError, InUseError


class Resource:
    """What a handle stands for."""

    def __init__(self, name: str = "") -> None:
        self.name = name
        self.is_busy = False  # A thread is waiting for other ranks on its behalf.
        self.users: list[Resource] = []

    def __str__(self) -> str:
        kind = type(self).__name__.lower()
        return f"{kind} {self.name}" if self.name else f"the {kind}"

    def check_unused(self) -> None:
        if self.users:
            raise InUseError(f"{self} is in use by {self.users[0]}")

    def close(self) -> None:
        """Let go of what it uses."""


R = TypeVar("R", bound=Resource)


class Handles:
    """Each call holds `lock`, but not while it waits for other ranks."""

    def __init__(self) -> None:
        self.lock = threading.Condition(threading.Lock())
        self._resources: dict[int, Resource] = {}
        self._numbers = itertools.count(0xC0FE0001)  # Far from the small integers that a mistake would give.

    def add(self, resource: Resource) -> int:
        self._resources[number := next(self._numbers)] = resource
        return number

    def get(self, number: int, kind: type[R]) -> R:
        wanted, resource = kind.__name__.lower(), self._resources.get(number)
        if resource is None:
            raise HandleError(f"the {wanted} handle {'was destroyed, or never created' if number else 'is null'}")
        if not isinstance(resource, kind):
            raise HandleError(f"expected a {wanted}, but the handle is that of {resource}")
        if resource.is_busy:
            raise InUseError(f"{resource} is in use by another thread, which is waiting for other ranks")
        return resource

    def all(self, kind: type[R]) -> list[R]:
        return [resource for resource in self._resources.values() if isinstance(resource, kind)]

    def destroy(self, number: int, kind: type[Resource]) -> None:
        resource = self.get(number, kind)
        resource.check_unused()
        resource.close()
        del self._resources[number]

    @contextlib.contextmanager
    def waiting(self, *resources: Resource) -> Iterator[None]:
        """Let other threads go on, with anything but these."""
        for resource in resources:
            resource.is_busy = True
        self.lock.release()
        try:
            yield
        finally:
            self.lock.acquire()
            for resource in resources:
                resource.is_busy = False
            self.lock.notify_all()


handles = Handles()
