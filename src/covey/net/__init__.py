"""Identities, addresses, admission, and encrypted connections that carry typed calls."""

from covey.net.address import Multiaddr
from covey.net.authority import Authority
from covey.net.authorizer import AccessToken, TokenAuthorizerBase
from covey.net.calls import Method, Stream
from covey.net.host import Host
from covey.net.identity import Identity, PeerID
from covey.net.invitation import Invitation
from covey.net.limits import Limits

__all__ = [
    "AccessToken",
    "Authority",
    "Host",
    "Identity",
    "Invitation",
    "Limits",
    "Method",
    "Multiaddr",
    "PeerID",
    "Stream",
    "TokenAuthorizerBase",
]
