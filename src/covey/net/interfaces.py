"""The addresses that stand behind `0.0.0.0` and `::` on this machine."""

import contextlib
import ipaddress
import socket
import struct
import sys
from pathlib import Path

_SIOCGIFADDR = 0x8915


def local_hosts(family: socket.AddressFamily) -> list[str]:
    """List this machine's addresses of one family, loopback last, without sending anything."""
    hosts = ["127.0.0.1" if family == socket.AF_INET else "::1"]
    with contextlib.suppress(OSError):
        hosts += _ask_the_system(family)
    usable = [address for address in map(ipaddress.ip_address, dict.fromkeys(hosts)) if not address.is_link_local]
    return [str(address) for address in sorted(usable, key=lambda address: address.is_loopback)]


def _ask_the_system(family: socket.AddressFamily) -> list[str]:
    if sys.platform != "linux":
        return [str(info[4][0]) for info in socket.getaddrinfo(socket.gethostname(), None, family)]
    if family == socket.AF_INET6:
        lines = Path("/proc/net/if_inet6").read_text().splitlines()
        return [str(ipaddress.IPv6Address(int(line.split()[0], 16))) for line in lines]

    import fcntl

    hosts = []
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):  # This interface has no IPv4 address.
                hosts.append(
                    socket.inet_ntoa(fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("40s", name.encode()))[20:24])
                )
    return hosts
