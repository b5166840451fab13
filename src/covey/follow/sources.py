"""A follower's dealings with the trainers: one for each part, which it asks for releases."""

import asyncio
import contextlib
import logging
import math
from collections.abc import Callable

import msgspec

from covey.averaging.membership.member import Member
from covey.dht import DHTNode
from covey.errors import MismatchError, PeerError, ProtocolError, StateError, UnknownRunError
from covey.follow.messages import Answer, Ask, Door, Edition, Manifest, Part, Release, Wish, ask_method
from covey.follow.publisher import sources_among
from covey.net.address import heard_from
from covey.net.auth.attestation import Attestation
from covey.net.frames import decode
from covey.run.background.control import Milestone, look_up, read_milestones
from covey.utils.text import printable

logger = logging.getLogger(__name__)

_SHUNNED_SECONDS, _MOST_REFERRALS, _TRIES_FOR_ONE_VERSION = 10.0, 2, 8
_FAREWELL_SECONDS, _STAGE_SECONDS = 1.0, 5.0


class RunHasEnded(StateError):
    """No peer of it remains."""


class Sources:
    """`describe` makes the question for a wish, and `on_doors` hears of other followers."""

    def __init__(
        self,
        node: DHTNode,
        run_id: str,
        edition: Edition,
        describe: Callable[[Wish], Ask],
        on_doors: Callable[[list[Door]], None],
    ) -> None:
        self.period, self.has_seat = 0.0, False  # As of the last answers.
        self.members: list[Member] = []
        self.milestone = Milestone(0, -1)  # As of the last search for them.
        self._node, self._host, self._run_id, self._purpose = node, node.host, run_id, edition.purpose(run_id)
        self._describe, self._on_doors, self._now = describe, on_doors, asyncio.get_running_loop().time
        self._failed_at: dict[Member, float] = {}

    def checked(self, signed: Attestation, *, with_right: bool = True) -> Part:
        """Raise `ProtocolError` unless it is signed for this run and edition, and `with_right` by a member."""
        manifest: Manifest = decode(signed.checked(self._purpose, self._host.gate if with_right else None), Manifest)
        if manifest.nbytes * manifest.parts > self._host.limits.state_bytes:
            raise ProtocolError("its weights are larger than Limits.state_bytes")
        return Part(manifest, signed)

    async def ask(self, wish: Wish) -> Release | None:
        """Return None if the wish's patience has run out. Raise `PeerError` if a source has failed."""
        parts = await self._ask_all(wish)
        for tries in range(_TRIES_FOR_ONE_VERSION):
            if not (found := [part for part in parts if part]) and not tries:
                return None
            if Release.is_whole(found):
                return Release(found)
            # A pipeline is quicker than we are, so all its stages are to wait for one later epoch.
            lead = 2**tries - 1 if len(found) == len(parts) else 0
            epoch = max((part.manifest.version.epoch for part in found), default=0) + lead
            parts = await self._ask_all(Wish(epoch, patience=_STAGE_SECONDS))
        self.members = []
        raise StateError(f"the stages of run '{self._run_id}' kept moving, or are at different epochs")

    def shun(self, member: Member) -> None:
        self._failed_at[member], self.members = self._now(), []

    async def leave(self) -> None:
        farewell = msgspec.structs.replace(self._describe(Wish()), leaves=True)
        with contextlib.suppress(PeerError, TimeoutError):
            async with asyncio.timeout(_FAREWELL_SECONDS):
                for member in self.members:
                    if link := self._host.link_to(member.contact.peer_id):
                        await link.call(ask_method(self._run_id, member), farewell)

    async def _ask_all(self, wish: Wish) -> list[Part | None]:
        members = self.members = self.members or await self._find()
        asks = [asyncio.ensure_future(self._ask(members, part, wish)) for part in range(len(members))]
        try:
            answers = await asyncio.gather(*asks)
        finally:
            for task in asks:
                task.cancel()
        self.period, self.has_seat = (
            min(each.period for each, _ in answers),
            all(each.has_waited for each, _ in answers),
        )
        return [part for _, part in answers]

    async def _ask(self, members: list[Member], part: int, wish: Wish) -> tuple[Answer, Part | None]:
        question, referrals = self._describe(wish), 0
        while True:
            member = members[part]
            try:
                link = await member.connect(self._host)
                answer = await link.call(ask_method(self._run_id, member), question)
                found = self.checked(answer.manifest) if answer.manifest else None
                if found and found.manifest.part != part:
                    raise StateError("it has moved to another stage")
            except PeerError:
                self.shun(member)
                raise
            if answer.refusal is not None:
                raise MismatchError(f"peer {member.id} cannot be followed: {printable(answer.refusal, 300)}")
            if answer.better is None or question.insists:
                is_local = link.route.is_local
                self._on_doors([Door(d.peer, d.nonce, heard_from(is_local, d.addresses)) for d in answer.doors])
                return answer, found
            if (referrals := referrals + 1) > _MOST_REFERRALS or self._is_shunned(answer.better):
                question.insists = True
            else:
                members[part] = answer.better

    def _is_shunned(self, member: Member) -> bool:
        return self._now() - self._failed_at.get(member, -math.inf) < _SHUNNED_SECONDS

    async def _find(self) -> list[Member]:
        try:
            overview, end = await look_up(self._node, self._run_id)
        except UnknownRunError:  # It may have been extended, and then lost its peers.
            self.milestone = max(self.milestone, (await read_milestones(self._node, self._run_id)).latest([]))
            raise
        self.milestone = end
        sources = sources_among(overview.peers if overview else ())
        self._failed_at = {member: time for member, time in self._failed_at.items() if self._is_shunned(member)}
        least = end if end.is_end else (end.generation, 0)
        is_outdated = not overview or all((own.version.generation, own.epoch) < least for _, own in overview.peers)
        if end.is_end and (is_outdated or not all(sources)):
            raise RunHasEnded(
                f"run '{self._run_id}' finished at epoch {end.epoch}, and no peer with its weights remains; "
                "export one of its checkpoints"
            )
        if not all(sources):
            lacking = f"stage {sources.index([])}" if len(sources) > 1 else "the latest weights"
            raise StateError(f"no peer that can be dialled has {lacking} of run '{self._run_id}'")
        return [min(own, key=self._is_shunned) for own in sources]
