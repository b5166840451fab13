"""Bounds on everything that another peer controls."""

import dataclasses

from covey.utils.checks import check_count

MiB = 1 << 20


@dataclasses.dataclass(frozen=True, kw_only=True)
class Limits:
    """What one node accepts from others. Pass it to `covey.DHT` as `limits`.

    The defaults, given in brackets, are far above ordinary use. Each node enforces its own limits, so give all peers of
    a run the same ones. Limits count by peer ID, and IDs cost nothing to make: they contain a faulty peer, but not an
    attacker with many identities.

    Some bounds are fixed. Values nest at most 32 deep, an address has at most 400 characters, and 16 host names are
    resolved at a time. A group has at most 1,024 members, of which at most 256 share a peer, and a member's `gather`
    value takes at most 64 KiB. All entries of a DHT key must fit in `message_bytes` less 2 MiB, or in three quarters of
    it if that is more.

    Attributes:
        message_bytes: (16 MiB) The size of one frame. Sending more raises `LimitError`, and receiving more ends the
            link.
        buffered_bytes: (256 MiB) The messages of one link that are unread here, and likewise those that wait to leave.
            Beyond it, the link ends. Backpressure works for each stream and not across calls, so send large data as a
            stream, and not as many concurrent calls.
        connections: (512) Linked peers. Beyond it, the link that has been idle longest closes. If all are in use,
            newcomers are refused.
        handshakes: (256) Unfinished handshakes, and likewise connections that have yet to introduce themselves. Beyond
            it, the oldest is closed.
        streams: (1,024) Calls that are served at once for one peer. A further call gets `RemoteError`. Callers queue
            their own calls beyond half of this.
        requests_per_second: (20,000) New calls from one peer. A further call gets `RemoteError`.
        messages_per_second: (50,000) Frames of any kind from one peer. Beyond it, that connection is not read for the
            rest of the second, and nothing is dropped.
        relayed_peers: (256) Peers for which this one is a relay. Further ones are refused, and ask another.
        relay_circuits: (256) Connections that are relayed at once, at most half of them for one peer. A further dial
            fails.
        relay_bytes_per_second: (128 MiB) What is relayed from one peer. Beyond it, the sender waits.
        key_bytes: (1,024) A packed DHT subkey; keys travel as hashes. Beyond it, `store` raises `LimitError`, and other
            nodes refuse the record.
        value_bytes: (13 MiB) A packed DHT value, with the same consequences.
        subkeys: (16,384) Entries under one DHT key. New subkeys are then refused, but existing ones can be updated.
        stored_bytes: (256 MiB) The DHT records that are held, at most half of them from one sender. New records are
            then refused, and copies from other holders already at three quarters of either amount. The cache has the
            same size again, and drops its oldest keys.
        members: (4,096) Members that an averager or an optimizer keeps track of. Further ones are turned away, with a
            warning.
        state_bytes: (256 GiB) A downloaded training state. A larger offer is refused.
        state_downloads: (4) Downloads that an averager serves at once, one for each peer. Further ones wait.
    """

    message_bytes: int = 16 * MiB
    buffered_bytes: int = 256 * MiB
    connections: int = 512
    handshakes: int = 256
    streams: int = 1024
    requests_per_second: int = 20_000
    messages_per_second: int = 50_000
    relayed_peers: int = 256
    relay_circuits: int = 256
    relay_bytes_per_second: int = 128 * MiB
    key_bytes: int = 1024
    value_bytes: int = 13 * MiB
    subkeys: int = 16_384
    stored_bytes: int = 256 * MiB
    members: int = 4096
    state_bytes: int = 1 << 38
    state_downloads: int = 4

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            check_count(f"Limits.{field.name}", getattr(self, field.name))
