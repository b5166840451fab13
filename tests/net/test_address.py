import ipaddress
import socket

import pytest

from covey.errors import AddressError
from covey.net import Identity, Multiaddr
from covey.net.address import parse_addresses
from covey.net.tcp.interfaces import local_hosts

PEER = Identity(bytes(32)).peer_id


@pytest.mark.parametrize(
    ("text", "canonical"),
    [
        ("192.0.2.1:80", "/ip4/192.0.2.1/tcp/80"),
        ("0.0.0.0:*", "/ip4/0.0.0.0/tcp/0"),
        ("[2001:DB8:0::1]:65535", "/ip6/2001:db8::1/tcp/65535"),
        ("[fe80::1%eth0.7]:1", "/ip6/fe80::1%eth0.7/tcp/1"),
        ("LocalHost:1", "/dns/localhost/tcp/1"),
        ("bücher.example:1", "/dns/xn--bcher-kva.example/tcp/1"),
        ("\ufeff/dns4/a.example/tcp/1/\r\n", "/dns4/a.example/tcp/1"),
        (f" /ip6/::1/tcp/1/p2p/{PEER} ", f"/ip6/::1/tcp/1/p2p/{PEER}"),
    ],
)
def test_spellings(text, canonical):
    assert str(Multiaddr(text)) == canonical
    assert len({Multiaddr(text), Multiaddr(canonical), Multiaddr(Multiaddr(text))}) == 1


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no port"),
        ("host", "no port"),
        ("[::1]", "no port"),
        ("::1:80", "needs brackets"),
        ("host:65536", "0 to 65535"),
        ("host:-1", "0 to 65535"),
        ("host:\uff18\uff10", "0 to 65535"),
        (":80", "not a host name"),
        ("two words:80", "not a host name"),
        ("192.0.2.256:80", "256"),
        ("http://host:80", "URL"),
        ("/ip4/192.0.2.1/udp/1/quic", "only TCP"),
        ("/ip4/192.0.2.1", "parts"),
        ("/ip5/192.0.2.1/tcp/1", "none of"),
        ("/ip6/::1%a..b/tcp/1", "not an IPv6 address"),
        (f"/ip4/192.0.2.1/tcp/1/p2p/{str(PEER)[:-3]}", "copied whole"),
        ("a" * 500 + ":1", "longer than"),
        (("host", 80), "must be a string"),
    ],
)
def test_malformed(text, cause):
    with pytest.raises(AddressError, match=cause):
        Multiaddr(text)


def test_errors_do_not_echo_control_characters():
    with pytest.raises(AddressError) as caught:
        Multiaddr("\x1b[2J\n:1")
    assert str(caught.value).isprintable()


def test_changing_one_part_keeps_the_others():
    address = Multiaddr("[::1]:1").with_peer(PEER).with_port(2)
    assert (address.protocol, address.host, address.port, address.peer_id) == ("ip6", "::1", 2, PEER)


def test_one_address_or_several():
    assert parse_addresses(None) == []
    assert parse_addresses("a:1") == [Multiaddr("a:1")]
    assert parse_addresses(iter(["b:1", "a:1", "/dns/b/tcp/1"])) == [Multiaddr("b:1"), Multiaddr("a:1")]
    with pytest.raises(AddressError, match="not a bytes"):
        parse_addresses(b"a:1")


@pytest.mark.parametrize("family", [socket.AF_INET, socket.AF_INET6])
def test_a_wildcard_stands_for_dialable_addresses_with_loopback_last(family):
    hosts = [ipaddress.ip_address(host) for host in local_hosts(family)]
    assert hosts[-1].is_loopback
    assert not any(host.is_link_local or host.is_unspecified for host in hosts)
