"""A C program's place among the ranks."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import ClassVar

import torch.distributed as dist

from covey import cluster
from covey.cluster.c.errors import InUseError
from covey.cluster.c.handles import Resource, handles
from covey.cluster.comm.groups import default_group


class Communicator(Resource):
    """It is torch's default group, of which a process has one."""

    _is_connecting: ClassVar[bool] = False
    _stores: ClassVar[list[object]] = []  # Rank 0 goes on listening, since others may meet there again before it does.

    def __init__(self, rank: int, nranks: int, address: tuple[str, int] | None, timeout: float | None) -> None:
        super().__init__()
        if Communicator._is_connecting or dist.is_initialized():
            raise InUseError("this process already has a communicator; several backends can share it")
        variables = {"MASTER_ADDR": address[0], "MASTER_PORT": str(address[1])} if address else {}
        with contextlib.ExitStack() as if_failed:
            if_failed.callback(_leave)
            with self._connecting(), _environment(variables):
                cluster.init_process_group(rank=rank, world_size=nranks, timeout=timeout)
            if_failed.pop_all()
        self.group, self.rank, self.nranks = default_group(), cluster.get_rank(), cluster.get_world_size()
        self._stores.append(dist.group.WORLD.get_group_store())  # type: ignore[union-attr]

    def close(self) -> None:
        self.group.abort("the communicator was destroyed")
        _leave()

    @contextlib.contextmanager
    def _connecting(self) -> Iterator[None]:
        Communicator._is_connecting = True
        try:
            with handles.waiting():
                yield
        finally:
            Communicator._is_connecting = False


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


@contextlib.contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    """The rendezvous reads its address there."""
    previous = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(previous)
