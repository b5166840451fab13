"""Groups of ranks: the default one, subgroups, and how each lies over the nodes."""

import atexit
import dataclasses
import datetime
import functools
import itertools
import os
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.nn  # Imported later, as optimizers do, its default arguments would keep torch's group alive.
from torch.distributed.distributed_c10d import PrefixStore, Store

from covey.cluster import env
from covey.cluster.comm import device_backends
from covey.cluster.comm.communicator import Communicator, Wiring, close_all
from covey.cluster.comm.copies import LeftOutOfCopies
from covey.cluster.comm.failures import FailureDetector
from covey.cluster.comm.rendezvous import open_store, roll_call, start_session
from covey.errors import NotRunningError, RankMismatchError
from covey.utils import environment
from covey.utils.checks import check_amount, check_count

_DEFAULT_TIMEOUT = 300
_NCCL_MOST_THREADS = 16


@dataclasses.dataclass(frozen=True)
class _Start:
    timeout: float
    node: int
    creator: int | None = None  # The ID of the process in which covey made torch's group.


_starts: weakref.WeakKeyDictionary[Any, _Start] = weakref.WeakKeyDictionary()  # By torch's default group.
_groups: weakref.WeakKeyDictionary[Any, "ProcessGroup"] = weakref.WeakKeyDictionary()


class ProcessGroup(LeftOutOfCopies):
    """Some of the world's ranks. Its members connect when they first ask for a communicator, which all must do.

    A communicator has `rank()`, which is -1 for a non-member, `nranks()`, and `abort()`, which makes the group's calls
    fail on all ranks. Ranks that have the same `get_node_rank()` form a node. If the launcher sets no node rank, each
    `LOCAL_WORLD_SIZE` ranks in turn form one.
    """

    def __init__(self, store: Store, ranks: Sequence[int], wiring: Wiring, node: int) -> None:
        self.ranks, self.timeout = tuple(ranks), wiring.timeout
        self._store, self._wiring, self._node, self._rank = store, wiring, node, dist.get_rank()
        self._detector = FailureDetector(store, self._rank, self.ranks, wiring.timeout)
        self._communicators: dict[tuple[int, ...], Communicator] = {}
        self._copies = itertools.count()

    @property
    def is_member(self) -> bool:
        return self._rank in self.ranks

    @functools.cached_property
    def nodes(self) -> list[tuple[int, ...]]:
        """The ranks on each node. The first of each is its leader."""
        if not self.is_member:
            return []
        store, answer = PrefixStore("nodes", self._store), f"{self._node} {self._wiring.streams}"
        answers = roll_call(store, self._rank, self.ranks, answer, self._wiring.timeout, "join the group")
        nodes: dict[str, list[int]] = {}
        for rank, (node, streams) in zip(self.ranks, map(str.split, answers), strict=True):
            if int(streams) != self._wiring.streams:
                raise RankMismatchError(f"rank {rank} has {streams} streams, but this one has {self._wiring.streams}")
            nodes.setdefault(node, []).append(rank)
        return list(map(tuple, nodes.values()))

    def get_global_communicator(self) -> Communicator:
        """Return the communicator of all the group's ranks."""
        return self._communicator(self.ranks if self.nodes else ())

    def get_intra_node_communicator(self) -> Communicator:
        """Return the communicator of the group's ranks on this node."""
        return self._communicator(next((node for node in self.nodes if self._rank in node), ()))

    def get_inter_node_communicator(self) -> Communicator:
        """Return the communicator of the first rank on each node. The other ranks are not members of it."""
        return self._communicator(tuple(node[0] for node in self.nodes))

    def duplicate(self, streams: int = 1) -> "ProcessGroup":
        """The same ranks on connections of their own, whose traffic cannot get mixed up with this group's."""
        store = PrefixStore(f"copy{next(self._copies)}", self._store)
        if self._wiring.device_backend:
            set_nccl_streams(streams)
        return ProcessGroup(store, self.ranks, dataclasses.replace(self._wiring, streams=streams), self._node)

    def abort(self, reason: str) -> None:
        self._detector.abort(reason)

    def release(self) -> None:
        """Leave its backends on the accelerator to a later group."""
        for communicator in self._communicators.values():
            communicator.release()

    def _communicator(self, members: tuple[int, ...]) -> Communicator:
        if members not in self._communicators:
            store = PrefixStore(f"{members[:2]}{len(members)}", self._store)
            self._communicators[members] = Communicator(store, self._rank, members, self._wiring, self._detector)
        return self._communicators[members]


def init_process_group(
    store: Store | None = None,
    rank: int = -1,
    world_size: int = -1,
    local_world_size: int = -1,
    *,
    backend: str | None = None,
    timeout: float | datetime.timedelta | None = None,
) -> None:
    """Wait for all ranks, and create torch's default group unless it exists.

    After torch's own function of this name, calling this one is optional. A second call raises, until
    `torch.distributed.destroy_process_group()` has been called.

    Args:
        store: Where the ranks meet. By default they meet at `MASTER_ADDR` and `MASTER_PORT`, and without a launcher
            there is one rank. With a store, the next three arguments are required.
        rank: This process's rank, by default `RANK`.
        world_size: The number of ranks, by default `WORLD_SIZE`.
        local_world_size: With a store, the number of ranks on each node.
        backend: torch's backend. The default is gloo, with the accelerator's own backend if it has one: NCCL for CUDA
            and ROCm, and XCCL for XPU. Without that, a device's tensors go through gloo on the host.
        timeout: Bounds every wait for another rank, now and later. The default is `COVEY_TIMEOUT` seconds, or 300.
    """
    if is_initialized():
        raise RuntimeError("init_process_group has already been called")
    seconds, local_size = _seconds(timeout), None
    if store is not None:
        check_count("with a store, rank", rank, minimum=0)
        check_count("with a store, world_size", world_size)
        local_size = check_count("with a store, local_world_size", local_world_size)
    rank, world_size = env.get_rank() if rank < 0 else rank, env.get_world_size() if world_size < 0 else world_size
    if rank >= world_size:
        raise ValueError(f"rank {rank} is not in a world of {world_size}")
    creator = None if dist.is_initialized() else os.getpid()
    if creator:
        if backend is None:
            backend = device_backends.default_config()
        if "nccl" in backend:
            set_nccl_streams(environment.number("COVEY_STREAMS", 1, minimum=1))
        store = start_session(store or open_store(rank, world_size, seconds), rank, world_size, seconds)
        patience = datetime.timedelta(seconds=seconds)
        dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=patience)
    _starts[dist.group.WORLD] = _Start(seconds, env.node_of_this_rank(local_size), creator)
    default_group().get_global_communicator()


def is_initialized() -> bool:
    return dist.is_initialized() and dist.group.WORLD in _starts


def default_group() -> ProcessGroup:
    _check_started()
    return from_torch_group(dist.group.WORLD)


def new_group(ranks: Iterable[int] | None = None, stream: object = None) -> ProcessGroup:
    """Every rank of the world must call it alike. `stream` is ignored: covey has streams of its own."""
    world = default_group().get_global_communicator()
    chosen = list(world.members) if ranks is None else sorted(check_count("a rank", r, minimum=0) for r in ranks)
    if difference := world.first_difference(chosen):
        raise RankMismatchError("rank 0 asks for a group of {}, but rank {} for one of {}".format(*difference))
    if not chosen or chosen[-1] >= world.nranks() or len(set(chosen)) < len(chosen):
        raise ValueError(f"ranks must be distinct numbers from 0 to {world.nranks() - 1}, not {chosen}")
    group = from_torch_group(dist.new_group(chosen, datetime.timedelta(seconds=_start().timeout)))
    group.get_global_communicator()
    return group


def from_torch_group(group: Any, stream: object = None) -> ProcessGroup:
    """Return the one covey group that has the ranks of a torch group."""
    _check_started()
    start = _start()
    if group == dist.GroupMember.NON_GROUP_MEMBER:
        return ProcessGroup(open_store(0, 1, start.timeout), (), Wiring(start.timeout), start.node)
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"expected a process group, not {type(group).__name__}")
    if not hasattr(group, "get_group_store"):
        raise ImportError(f"covey.cluster needs a newer torch than {torch.__version__}, such as 2.13")
    if group not in _groups:
        store = PrefixStore("covey", group.get_group_store())
        wiring = Wiring(start.timeout, device_backends.backend_class(group))
        _groups[group] = ProcessGroup(store, dist.get_process_group_ranks(group), wiring, start.node)
    return _groups[group]


def as_group(group: Any) -> ProcessGroup:
    """Take None for the default group, a group of torch's, or one of ours."""
    return default_group() if group is None else group if isinstance(group, ProcessGroup) else from_torch_group(group)


def set_nccl_streams(streams: int) -> None:
    """NCCL reads these once, when it first connects. A value that the user has set stays."""
    if streams > 1:
        threads = min(streams, _NCCL_MOST_THREADS)
        os.environ.setdefault("NCCL_SOCKET_NTHREADS", str(threads))
        os.environ.setdefault("NCCL_NSOCKS_PERTHREAD", str(-(-streams // threads)))


@atexit.register
def _end_gloo_threads() -> None:
    """They take the GIL to free a finished call's tensors, which aborts the process if Python is ending by then."""
    close_all()
    # Destroying an accelerator's backend can wait for other ranks, so only the program may decide on that.
    if is_initialized() and _start().creator == os.getpid() and dist.get_backend() == "gloo":
        dist.destroy_process_group()


def _start() -> _Start:
    return _starts.get(dist.group.WORLD) or _Start(_seconds(None), env.node_of_this_rank())


def _check_started() -> None:
    if not dist.is_initialized():
        raise NotRunningError("call covey.cluster.init_process_group() first")


def _seconds(timeout: float | datetime.timedelta | None) -> float:
    if timeout is None:
        return environment.number("COVEY_TIMEOUT", _DEFAULT_TIMEOUT, minimum=1)
    seconds = timeout.total_seconds() if isinstance(timeout, datetime.timedelta) else timeout
    return check_amount("timeout", seconds, allow_zero=False)
