"""A SOCKS or HTTP proxy for outbound connections."""

import socket
import urllib.parse

from covey.errors import AddressError, UnreachableError
from covey.net.address import Multiaddr
from covey.utils.extras import import_extra
from covey.utils.text import printable

_SCHEMES = {"socks5": "socks5", "socks5h": "socks5", "socks4": "socks4", "socks4a": "socks4", "http": "http"}


class Proxy:
    """Its URL may hold a password, so no message repeats it."""

    def __init__(self, url: str) -> None:
        try:
            parts = urllib.parse.urlsplit(url.strip())
            # A bare / ? or # in a password would make the user name pass for the host.
            is_whole = parts.scheme in _SCHEMES and parts.hostname and parts.port
            is_whole = is_whole and url.count("@") == parts.netloc.count("@")
        except (ValueError, AttributeError):
            is_whole = False
        if not is_whole:
            raise AddressError(
                "a proxy must be socks5://HOST:PORT, socks4://... or http://..., with any USER:PASSWORD@ URL-encoded"
            )
        self._url = parts._replace(scheme=_SCHEMES[parts.scheme]).geturl()
        self._name = printable(parts.netloc.rpartition("@")[2])
        self._library = import_extra("python_socks", "proxy")
        self._client = import_extra("python_socks.async_.asyncio", "proxy").Proxy

    async def connect(self, target: Multiaddr) -> socket.socket:
        library = self._library
        try:
            sock: socket.socket = await self._client.from_url(self._url, rdns=True).connect(target.host, target.port)
        except library.ProxyConnectionError:
            raise UnreachableError(f"the proxy at {self._name} cannot be reached; is it running?") from None
        except (library.ProxyError, library.ProxyTimeoutError, OSError, EOFError, ValueError) as error:
            raise UnreachableError(f"the proxy at {self._name} did not connect us ({printable(str(error))})") from None
        return sock
