"""The addresses of the peers that a host has met, and a file that keeps them over a restart."""

import asyncio
import logging
from collections.abc import Iterable
from pathlib import Path

from covey.errors import AddressError
from covey.net.address import is_direct, parse_addresses
from covey.net.frames import MAX_ADDRESSES
from covey.net.identity import PeerID
from covey.utils.files import read_small_text, replacing
from covey.utils.text import reason_for

logger = logging.getLogger(__name__)

_SAVE_SECONDS = 10.0
_REMEMBERED = 1024
_SAVED = 32
_FILE_MAGIC, _FILE_VERSION = "covey-peers", "1"


class KnownPeers:
    def __init__(self) -> None:
        self._addresses: dict[PeerID, tuple[str, ...]] = {}  # The latest last.

    def note(self, peer_id: PeerID, addresses: Iterable[str]) -> None:
        self._addresses.pop(peer_id, None)
        if distinct := tuple(dict.fromkeys(addresses))[:MAX_ADDRESSES]:
            self._addresses[peer_id] = distinct
        if len(self._addresses) > _REMEMBERED:
            del self._addresses[next(iter(self._addresses))]

    def addresses_of(self, peer_id: PeerID) -> tuple[str, ...]:
        return self._addresses.get(peer_id, ())

    def dialable(self) -> dict[PeerID, tuple[str, ...]]:
        """Those who need no relay, the latest first."""
        return {peer: found for peer, found in reversed(self._addresses.items()) if all(map(is_direct, found))}

    async def keep_in(self, path: Path) -> None:
        """Save whatever changes, until cancelled, and then once more."""
        saved = None
        while True:
            try:
                await asyncio.sleep(_SAVE_SECONDS)
            finally:
                if saved != (saved := self._to_text()):
                    _write(path, saved)

    def load(self, path: Path) -> None:
        """A missing or empty file holds nobody. Any other file that is not ours raises, lest we overwrite it."""
        try:
            words = read_small_text(path).split() if path.exists() else []
        except (OSError, ValueError) as error:
            raise AddressError(f"cannot read the peers in {path}: {reason_for(error)}") from None
        if words and words[:2] != [_FILE_MAGIC, _FILE_VERSION]:
            raise AddressError(f"{path} is no file of peers: it should start with '{_FILE_MAGIC} {_FILE_VERSION}'")
        try:
            addresses = parse_addresses(words[2:])
        except AddressError as error:
            raise AddressError(f"cannot read the peers in {path}: {error}") from None
        for address in addresses:
            if address.peer_id is None:
                raise AddressError(f"{address} in {path} lacks its /p2p/ID")
            self.note(address.peer_id, [*self.addresses_of(address.peer_id), str(address.with_peer(None))])

    def _to_text(self) -> str:
        peers = sorted(list(self.dialable().items())[:_SAVED])
        lines = [f"{address}/p2p/{peer}" for peer, addresses in peers for address in addresses]
        return "\n".join([f"{_FILE_MAGIC} {_FILE_VERSION}", *lines, ""])


def _write(path: Path, text: str) -> None:
    try:
        with replacing(path) as draft:
            draft.write_text(text, encoding="utf-8")
    except OSError as error:
        logger.warning("Cannot keep the peers' addresses in %s: %s", path, reason_for(error))
