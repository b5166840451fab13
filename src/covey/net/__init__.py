"""Identities, addresses, and encrypted connections that carry typed calls."""

from covey.net.address import Multiaddr
from covey.net.calls import Method, Stream
from covey.net.host import Host
from covey.net.identity import Identity, PeerID
from covey.net.limits import Limits

__all__ = ["Host", "Identity", "Limits", "Method", "Multiaddr", "PeerID", "Stream"]
