"""The releases that one trainer has made of one edition, and whom it has given which blocks."""

import asyncio
import collections
import dataclasses
import math
from collections.abc import Callable, Container
from typing import NamedTuple

from covey.follow.blocks import Blocks
from covey.follow.messages import Edition, Manifest, Piece, Refusal, Want, to_bits
from covey.net import Host
from covey.net.auth.attestation import Attestation
from covey.net.frames import encode
from covey.run.version import Version
from covey.utils.concurrency.runtime import in_worker

_MOST_RELEASES = 4
_SPREADING_SECONDS = 1.0  # A block that left within this time is still on its way among the followers.


class Copy(NamedTuple):
    """A trainer's agreed weights, in bytes that nobody else holds."""

    version: Version
    description: bytes
    buffer: memoryview
    part: int = 0
    parts: int = 1


Take = Callable[[Edition], Copy]


@dataclasses.dataclass
class _Published:
    serial: int
    signed: Attestation
    blocks: Blocks
    # When each block last left, apart for those that left as patches. Who has it whole cannot pass a patch on.
    sent_at: dict[bool, dict[int, float]] = dataclasses.field(default_factory=lambda: collections.defaultdict(dict))
    seeded_at: float = -math.inf  # When any last left for the first time.


class Series:
    """`take` runs on a worker."""

    def __init__(self, host: Host, run_id: str, edition: Edition, take: Take) -> None:
        self.name, self.version = host.rng.randbytes(8), Version()  # The run's, as of the newest release.
        self._host, self._edition, self._purpose, self._take = host, edition, edition.purpose(run_id), take
        self._releases: list[_Published] = []
        self._now = asyncio.get_running_loop().time

    @property
    def stamp(self) -> tuple[bytes, int]:
        return self.name, self._releases[-1].serial if self._releases else 0

    @property
    def signed(self) -> Attestation:
        """Anew once our token has been renewed, since followers refuse what has only an expired one."""
        newest, gate = self._releases[-1], self._host.gate
        if gate and gate.certificate(self._host.peer_id) != newest.signed.certificate:
            newest.signed = self._sign(newest.signed.body)
        return newest.signed

    async def publish(self, version: Version) -> None:
        """One at a time. The weights may be of a later version by the time that they are copied."""
        copy = await in_worker(self._take, self._edition)
        blocks = await in_worker(Blocks.of, copy.buffer, self._releases[-1].blocks if self._releases else None)
        serial, sizes = self.stamp[1] + 1, (len(copy.buffer), blocks.block_bytes, b"".join(blocks.digests))
        manifest = Manifest(self.name, serial, copy.part, copy.parts, copy.version, copy.description, *sizes)
        self._releases.append(_Published(serial, self._sign(encode(manifest)), blocks))
        self.version = version

    def trim(self, fetched: Container[tuple[bytes, int]]) -> None:
        """Of too many, the oldest stay. Then even the slowest follower's turn comes, however fast the run goes."""
        older = [each for each in self._releases[:-1] if (self.name, each.serial) in fetched]
        self._releases = [*older[:-1][: _MOST_RELEASES - 2], *older[-1:], *self._releases[-1:]]

    def forget_gifts(self) -> None:
        """Those who got the blocks have gone."""
        for release in self._releases:
            release.sent_at.clear()

    def give(self, want: Want) -> Piece | Refusal:
        """Each block leaves once, unless the followers cannot get it from each other."""
        release = next((each for each in reversed(self._releases) if each.blocks.has(want.index, want.digest)), None)
        if release is None:
            return Refusal()
        now, is_patch = self._now(), bool(release.blocks.patches_from(want.index, want.base))
        sent_at, may_repeat = (
            release.sent_at[is_patch],
            want.is_urgent and now - release.seeded_at > _SPREADING_SECONDS / 2,
        )
        since = now - _SPREADING_SECONDS if may_repeat else -math.inf
        if sent_at.get(want.index, -math.inf) > since:
            return Refusal(to_bits(sum(1 << index for index, time in sent_at.items() if time > since)))
        if want.index not in sent_at:
            release.seeded_at = now
        sent_at[want.index] = release.sent_at[False][want.index] = now
        return release.blocks.piece(want.index, want.base)

    def _sign(self, manifest: bytes) -> Attestation:
        return Attestation.of(manifest, self._purpose, self._host.identity, self._host.gate)
