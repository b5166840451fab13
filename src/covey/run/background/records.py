"""What the DHT remembers of a run for good. Only the entries that a member has signed count."""

import asyncio
import contextlib
from typing import Any

from covey.dht import DHTNode
from covey.errors import ProtocolError
from covey.net.auth.attestation import Attestation
from covey.net.frames import decode, encode

ANSWER_SECONDS = 10.0

_RECORD_SECONDS = 365 * 86400.0


async def record(node: DHTNode, key: str, subject: object, value: object) -> None:
    """It replaces the entry on that subject. Every node that we know gets it, since any of them may be the last."""
    entry = encode(Attestation.of(encode(value), key, node.host.identity, node.host.gate))
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(ANSWER_SECONDS):
            await node.store(key, entry, node.wall_clock() + _RECORD_SECONDS, subkey=encode(subject), everywhere=True)


async def read_records(node: DHTNode, key: str, kind: Any) -> list[Any]:
    found, values = await node.get(key, latest=True), []
    for entry in found.value.values() if found and isinstance(found.value, dict) else ():
        if isinstance(signed := getattr(entry, "value", None), bytes):
            with contextlib.suppress(ProtocolError):
                attestation: Attestation = decode(signed, Attestation)
                values.append(decode(attestation.checked(key, node.host.gate, may_have_expired=True), kind))
    return values
