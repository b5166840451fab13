"""How a run is rolled back from outside. One peer restores the checkpoint, between two of its steps."""

import asyncio
from typing import NamedTuple

from covey.averaging.membership.member import Member
from covey.averaging.state.transfer import Download, Snapshot
from covey.errors import CheckpointError
from covey.net import Host, Method, PeerID
from covey.net.frames import Count, Message
from covey.utils.concurrency.tasks import settle
from covey.utils.text import printable

_STALL_SECONDS = 600.0


class _Request(Message):
    generation: Count
    epoch: Count
    donor: Member | None  # Without one, the peer's own folder has the checkpoint.


class Order(NamedTuple):
    generation: int
    epoch: int
    checkpoint: Snapshot | None
    done: asyncio.Future[str | None]

    def settle(self, failure: Exception | None) -> None:
        """On any thread."""
        self.done.get_loop().call_soon_threadsafe(settle, self.done, failure and str(failure))


def donor_prefix(run_id: str) -> str:
    return f"{run_id}/rollback"


def _method(run_id: str, member: Member) -> Method[_Request, str | None]:
    return Method(f"{run_id}/roll_back/{member.index}", _Request, str | None)  # type: ignore[arg-type]


class RollbackServer:
    """One peer's end of `roll_back`."""

    def __init__(self, host: Host, run_id: str, me: Member) -> None:
        self._host, self._run_id, self._method = host, run_id, _method(run_id, me)
        self._orders: list[Order] = []
        host.serve(self._method, self._answer)

    async def aclose(self) -> None:
        self._host.stop_serving(self._method)

    def take(self) -> Order | None:
        """On the training thread. One whose caller has gone is void."""
        while self._orders:
            if not (order := self._orders.pop(0)).done.done():
                return order
        return None

    async def _answer(self, request: _Request, caller: PeerID) -> str | None:
        checkpoint = None
        if request.donor:
            download = Download(self._host, donor_prefix(self._run_id), [[request.donor]], stall_timeout=_STALL_SECONDS)
            checkpoint = await download.run()
        done: asyncio.Future[str | None] = asyncio.get_running_loop().create_future()
        self._orders.append(Order(request.generation, request.epoch, checkpoint, done))
        return await done


async def roll_back(host: Host, run_id: str, peer: Member, generation: int, epoch: int, donor: Member | None) -> None:
    """Return once that peer has begun the new generation."""
    link = await peer.connect(host)
    if failure := await link.call(_method(run_id, peer), _Request(generation, epoch, donor)):
        raise CheckpointError(printable(failure, 500))
