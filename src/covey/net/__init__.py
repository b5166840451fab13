"""Identities, addresses, admission, and encrypted connections that carry typed calls."""

from covey.net.address import Multiaddr
from covey.net.auth.authority import Authority
from covey.net.auth.authorizer import AccessToken, TokenAuthorizerBase
from covey.net.auth.invitation import Invitation
from covey.net.host import Host
from covey.net.identity import Identity, PeerID
from covey.net.limits import Limits
from covey.net.links.calls import Method, Stream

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
