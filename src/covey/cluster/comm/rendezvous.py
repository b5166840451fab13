"""Meeting through torch's store, in ways that can say who did not come."""

import contextlib
import datetime
import secrets
import socket
import time
from collections.abc import Iterator, Sequence

import torch.distributed as dist
from torch.distributed.distributed_c10d import PrefixStore, Store

from covey.errors import RankError, RankMismatchError
from covey.utils import environment

_MOST_NAMED = 16


def name_ranks(ranks: Sequence[int]) -> str:
    rest = f" and {len(ranks) - _MOST_NAMED} more" if len(ranks) > _MOST_NAMED else ""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:_MOST_NAMED]))}{rest}"


def open_store(rank: int, world_size: int, timeout: float) -> Store:
    """The store at MASTER_ADDR and MASTER_PORT, which torchrun serves, or else rank 0."""
    if world_size == 1:
        return dist.HashStore()  # type: ignore[attr-defined, no-any-return, unused-ignore]
    host, port = environment.text("MASTER_ADDR"), environment.number("MASTER_PORT", 0)
    if not host or not 0 < port < 1 << 16:
        raise ValueError(f"{world_size} ranks need MASTER_ADDR and MASTER_PORT; start them with `covey run`")
    is_server = rank == 0 and environment.text("TORCHELASTIC_USE_AGENT_STORE") != "True"
    if not is_server:
        _wait_for_server(host, port, timeout)
    patience = datetime.timedelta(seconds=timeout)
    return dist.TCPStore(host, port, None, is_server, patience, wait_for_workers=False, multi_tenant=True)  # type: ignore[attr-defined]


def start_session(store: Store, rank: int, world_size: int, timeout: float) -> Store:
    """Wait for every rank, and return a part of the store that nobody has used.

    torchrun's store outlives a restart, and with it the addresses of dead workers. So rank 0 makes up a name, and
    the others believe it only once it answers a token that they have just made up.
    """
    store, token = PrefixStore("covey", store), secrets.token_hex(8)
    if rank == 0:
        store.set("session", token)
        for guest in roll_call(PrefixStore(token, store), 0, range(world_size), token, timeout, "start"):
            store.set(f"welcome/{guest}", f"{token} {world_size}")
    else:
        _wait_for_welcome(store, rank, world_size, token, timeout)
    session, size = store.get(f"welcome/{token}").decode().split()
    if int(size) != world_size:
        raise RankMismatchError(f"rank {rank} expects {world_size} ranks, but rank 0 expects {size}")
    return PrefixStore(f"{session}/run", store)


def roll_call(store: Store, rank: int, ranks: Sequence[int], answer: str, timeout: float, what: str) -> list[str]:
    """Return every rank's answer, or name those who did not do `what`."""
    if absent := absentees(store, rank, ranks, answer, timeout):
        raise _absence(absent, what, timeout)
    return [value.decode() for value in store.multi_get([str(other) for other in ranks])]


def absentees(store: Store, rank: int, ranks: Sequence[int], answer: str, timeout: float) -> list[int]:
    """Answer, and return those who have not when the time is up. Raise `RankError` if the store has gone."""
    absent, has_looked = list(ranks), False
    try:
        store.set(str(rank), answer)
        for _ in _polls(timeout, len(ranks)):
            absent, has_looked = _lacking(store, absent), True
            if not absent:
                break
    except dist.DistError as error:
        if not has_looked:  # Otherwise its server has most likely given up on the same ranks, just before us.
            raise RankError("rank 0 has gone, or the launcher on its node: its store does not answer") from error
    return absent


def _wait_for_welcome(store: Store, rank: int, world_size: int, token: str, timeout: float) -> None:
    absent = [0]
    with contextlib.suppress(dist.DistError):
        for _ in _polls(timeout, world_size):
            if store.check([f"welcome/{token}"]):
                return
            if store.check(["session"]):
                session = PrefixStore(store.get("session").decode(), store)
                session.set(str(rank), token)
                absent = _lacking(session, range(world_size)) or [0]
    raise _absence(absent, "start", timeout)


def _wait_for_server(host: str, port: int, timeout: float) -> None:
    """torch's own retries take twice the timeout, and fill the log."""
    for _ in _polls(timeout, 1):
        try:
            socket.create_connection((host, port), timeout=min(timeout, 5)).close()
        except OSError as error:
            reason = error
        else:
            return
    raise RankError(f"rank 0 did not start within {timeout:g} s, or cannot be reached at {host}:{port}: {reason}")


def _lacking(store: Store, ranks: Sequence[int]) -> list[int]:
    keys = [str(rank) for rank in ranks]
    return [] if store.check(keys) else [rank for rank, key in zip(ranks, keys, strict=True) if not store.check([key])]


def _polls(seconds: float, ranks: int) -> Iterator[None]:
    """Yield until the time is up, ever more rarely. A wait in the store could not be interrupted, nor say for whom."""
    deadline, pause = time.monotonic() + seconds, 0.001
    yield
    while (remaining := deadline - time.monotonic()) > 0:
        time.sleep(min(pause, remaining))
        pause = min(2 * pause, 0.05 + 0.002 * ranks)
        yield


def _absence(ranks: Sequence[int], what: str, timeout: float) -> RankError:
    return RankError(f"{name_ranks(ranks)} did not {what} within {timeout:g} s. Read the logs there")
