"""Bagua's backends, each of which runs the buckets that are registered under one name."""

import weakref
from collections.abc import Sequence

from covey.cluster import Bucket
from covey.cluster.buckets.scheduler import Scheduler
from covey.cluster.comm.groups import default_group

_of_models: weakref.WeakValueDictionary[str, "Backend"] = weakref.WeakValueDictionary()
_without_models: dict[str, "Backend"] = {}


class Backend:
    def __init__(self, name: str) -> None:
        self._name = name
        self._scheduler: Scheduler | None = None

    @classmethod
    def of_model(cls, name: str, scheduler: Scheduler) -> "Backend":
        backend = _of_models[name] = cls(name)
        backend._scheduler = scheduler
        return backend

    def register_ordered_buckets(self, buckets: Sequence[Bucket]) -> None:
        if self._scheduler is None:
            if not buckets:
                return
            device = buckets[0].flattened_tensor().device
            self._scheduler = Scheduler(default_group(), device, lambda: self._name, telemetry=None)
        # `register` strips the operations of all the buckets that it has, even those that are to stay.
        self._scheduler.buckets[:] = [bucket for bucket in self._scheduler.buckets if bucket not in buckets]
        self._scheduler.register(buckets)

    def wait_pending_comm_ops(self) -> None:
        if self._scheduler:
            self._scheduler.wait()


def get_backend(model_name: str) -> Backend:
    return _of_models.get(model_name) or _without_models.setdefault(model_name, Backend(model_name))
