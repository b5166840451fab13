"""A peer cannot see itself from outside, so it asks another to dial it."""

import asyncio
from typing import Annotated

import msgspec

from covey.errors import UnreachableError
from covey.net.address import Multiaddr
from covey.net.frames import Address, Message, Name
from covey.net.links.calls import Method, Stream
from covey.net.links.link import Link
from covey.net.tcp.transport import TcpTransport
from covey.net.transport import Way

DIAL_BACK_SECONDS = 2.5

Port = Annotated[int, msgspec.Meta(ge=0, le=65535)]


class Sighting(Message):
    address: Address  # Where the asker's connection comes from, with the port that was tried.
    failure: Name | None


DIAL_BACK: Method[int, Sighting] = Method("covey.dial_back", Port, Sighting, is_open=True)


async def dial_back(transport: TcpTransport, stream: Stream[int, Sighting]) -> None:
    """Only the asker's own address is ever dialled, so nobody can aim us at a third machine."""
    port, link = await stream.receive(), Link.of(stream)
    if link.route.way is not Way.DIRECT or link.route.far_end is None:
        raise UnreachableError("it does not see where our connection comes from")
    if link.dialled:  # So we can.
        await stream.send(Sighting(str(link.route.far_end), None), last=True)
    else:
        address = link.route.far_end.with_port(port)
        await stream.send(Sighting(str(address), await _failure_at(transport, address, link)), last=True)


async def _failure_at(transport: TcpTransport, address: Multiaddr, link: Link) -> str | None:
    if not address.port:
        return "it listens only on loopback"
    try:
        async with asyncio.timeout(DIAL_BACK_SECONDS + 3 * link.liveness.round_trip):
            channel = await transport.dial(address)
    except TimeoutError:
        return "no answer"
    except UnreachableError as error:
        return str(error).removeprefix(f"{address}: ").partition(";")[0]
    channel.close()
    return None if channel.peer_id == link.peer_id else "another peer answers there"
