"""TCP hole punching: both ends connect at once, from the ports whose outside addresses a relay has just seen.

Each one's first packet opens its own NAT or firewall for the other's (Ford, Srisuresh and Kegel, 2005).
"""

import asyncio
import contextlib
import socket

from covey.net.address import Multiaddr
from covey.net.tcp.sockets import adopt, closed_on_failure, endpoint, far_end, new_socket, tuned
from covey.utils.concurrency.tasks import first_result

_RETRY_SECONDS = 0.1


async def punch(own: Multiaddr, other: Multiaddr, seconds: float, *, listens: bool = True) -> socket.socket | None:
    """The socket at `own` must share its port. Our two attempts have the same ends, so at most one connects."""
    family, local = endpoint(own)
    if other.protocol != own.protocol:
        return None

    async def connect() -> socket.socket:
        while True:
            # A NAT that has not yet seen its own side's packet may answer with a reset.
            with contextlib.suppress(OSError), closed_on_failure(new_socket(family, local)) as sock:
                await asyncio.get_running_loop().sock_connect(sock, endpoint(other)[1])
                return tuned(sock)
            await asyncio.sleep(_RETRY_SECONDS)

    async def accept() -> socket.socket:
        with new_socket(family, local) as listener:
            listener.listen(1)
            sock, _ = await asyncio.get_running_loop().sock_accept(listener)
        with closed_on_failure(adopt(sock)):
            if far_end(sock).host != other.host:
                raise ConnectionError("someone else has connected")
            return tuned(sock)

    with contextlib.suppress(OSError):
        async with asyncio.timeout(seconds):
            return await first_result([accept(), connect()] if listens else [connect()], discard=socket.socket.close)
    return None
