"""How a run is changed from outside, and how the DHT remembers that a finished one was extended."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Protocol

import msgspec

from covey.averaging.membership.member import Member
from covey.dht import DHTNode
from covey.errors import ChangeError, LimitError, PeerError
from covey.net import Host, Method, PeerID
from covey.net.frames import Count, Message
from covey.run.background.control import Milestone, Overview, look_up
from covey.run.background.records import ANSWER_SECONDS, read_records, record
from covey.run.changes import Amendments, Change, Layout, Requests
from covey.run.membership import Membership
from covey.run.progress import Activity
from covey.utils.concurrency.runtime import in_worker
from covey.utils.text import printable

_POLL_SECONDS = 0.25


class _Answer(Message):
    epoch: Count | None = None  # From which the change holds, once that is agreed.
    refusal: str | None = None


def _change(run_id: str, member: Member) -> Method[Change, _Answer]:
    return Method(f"{run_id}/change/{member.index}", Change, _Answer)


def _layout(run_id: str, member: Member) -> Method[None, Layout]:
    return Method(f"{run_id}/layout/{member.index}", type(None), Layout)


class Amendable(Protocol):
    """The part of a `Learner` that takes changes."""

    @property
    def amendments(self) -> Amendments: ...

    def check_change(self, change: Change) -> Change: ...


class ChangeServer:
    """One peer's end of `change_run`. It also tells auxiliary peers what the run's rounds carry."""

    def __init__(self, host: Host, membership: Membership, learner: Amendable, requests: Requests) -> None:
        self._host, self._membership, self._learner, self._requests = host, membership, learner, requests
        self._run_id = membership.config.run_id
        host.serve(_change(self._run_id, membership.roster.me), self._take)
        host.serve(_layout(self._run_id, membership.roster.me), self._give_layout)

    async def aclose(self) -> None:
        for method in (_change, _layout):
            self._host.stop_serving(method(self._run_id, self._membership.roster.me))

    async def fetch_layout(self) -> Layout | None:
        """That of the peer which is furthest on, unless it is ours."""
        best = self._membership.furthest_trainer()
        if best and best.status.layout != self._learner.amendments.layout.name:
            with contextlib.suppress(PeerError, TimeoutError):
                async with asyncio.timeout(ANSWER_SECONDS):
                    return await best.watch.link.call(_layout(self._run_id, best.member), None)
        return None

    async def _take(self, change: Change, caller: PeerID) -> _Answer:
        if known := self._learner.amendments.log.find(change.id):
            return _Answer(known.epoch)
        try:
            if not self._requests.has(change.id):
                self._requests.add(await in_worker(self._learner.check_change, change))
        except (ChangeError, LimitError) as error:
            return _Answer(refusal=str(error))
        return _Answer()

    async def _give_layout(self, request: None, caller: PeerID) -> Layout:
        return self._learner.amendments.layout


async def change_run(node: DHTNode, run_id: str, change: Change, say: Callable[[str], object]) -> None:
    """Return once the run has agreed on it. It is repeated until then, since the peer that has it may die."""
    node.host.check_is_member("change one")
    change = msgspec.structs.replace(change, id=node.host.rng.randbytes(8))
    has_asked = False
    while True:
        overview, milestone = await look_up(node, run_id)
        last = _later_end_in(change, run_id, milestone) if milestone.is_end else None
        if overview and (answer := await _ask(node.host, run_id, overview, change)):
            if answer.epoch is not None:
                say(f"Run '{run_id}' has {change} from epoch {answer.epoch} on")
                return
            if answer.refusal is not None:
                raise ChangeError(printable(answer.refusal, 500))
        if last is not None:
            await record_extension(node, run_id, milestone.generation, last)
            say(f"Run '{run_id}' had finished. It goes on with {change} when its peers resume from their checkpoints")
            return
        if not has_asked:
            has_asked = True
            say("Waiting for the run's next round")
        await asyncio.sleep(_POLL_SECONDS)


async def _ask(host: Host, run_id: str, overview: Overview, change: Change) -> _Answer | None:
    trainers = [(member, own) for member, own in overview.furthest_first() if not own.is_auxiliary]
    for member, _ in sorted(trainers, key=lambda peer: peer[1].activity > Activity.AVERAGING):
        with contextlib.suppress(PeerError, TimeoutError):
            async with asyncio.timeout(ANSWER_SECONDS):
                return await (await member.connect(host)).call(_change(run_id, member), change)
    return None


def _later_end_in(change: Change, run_id: str, end: Milestone) -> int:
    """No peer may be left to check any other setting."""
    settings = {setting.name: setting.value for setting in change.settings}
    last = settings.pop("max_epochs", None)
    if settings or change.epoch or type(last) is not int or last <= end.epoch:
        raise ChangeError(
            f"run '{run_id}' finished at epoch {end.epoch}; first extend it, with a larger max_epochs and nothing else"
        )
    return last


async def record_extension(node: DHTNode, run_id: str, generation: int, max_epochs: int | None) -> None:
    """The generation that has finished goes on, as the next."""
    await record(node, f"{run_id}.extensions", generation, (generation, max_epochs))


async def read_extensions(node: DHTNode, run_id: str) -> dict[int, int | None]:
    """The new `max_epochs`, for each generation that was extended."""
    return dict(await read_records(node, f"{run_id}.extensions", tuple[int, int | None]))
