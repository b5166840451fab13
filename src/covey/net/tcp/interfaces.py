"""The addresses that stand behind `0.0.0.0` and `::` on this machine."""

import contextlib
import ipaddress
import socket

import ifaddr


def local_hosts(family: socket.AddressFamily) -> list[str]:
    """List this machine's addresses of one family, loopback last, without sending anything."""
    loopback = ipaddress.ip_address("127.0.0.1" if family == socket.AF_INET else "::1")
    found = [loopback]
    with contextlib.suppress(OSError):  # A sandbox may forbid the question.
        ips = [entry.ip for adapter in ifaddr.get_adapters() for entry in adapter.ips]
        found += [ipaddress.ip_address(ip if isinstance(ip, str) else ip[0]) for ip in ips]
    usable = [ip for ip in dict.fromkeys(found) if ip.version == loopback.version and not ip.is_link_local]
    return [str(ip) for ip in sorted(usable, key=lambda ip: ip.is_loopback)]
