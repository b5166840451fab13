"""Whose link holds a run back."""

import statistics

from covey.monitor.peer import WatchedPeer

_CONGESTED_SHARE = 0.15


def thin_end(peers: list[WatchedPeer]) -> WatchedPeer | None:
    """The one peer that all congested connections have in common.

    Who waits for whom would not tell, since all wait for a slice's owner, and it for the slowest sender.
    """
    by_id = {peer.id: peer for peer in peers}
    shares = [
        ({peer, by_id[id_]}, share) for peer in peers for id_, share in peer.report.congested.items() if id_ in by_id
    ]
    least = max(_CONGESTED_SHARE, max((share for _, share in shares), default=0.0) / 2)
    pairs = [pair for pair, share in shares if share >= least]
    if len(peers) < 3 or not pairs or not (common := set.intersection(*pairs)):
        return None
    # Of a single pair, the one that moves more for the others has shown that it can.
    return min(common, key=lambda peer: (peer.rate_of(peer.recent.bytes_sent + peer.recent.bytes_received), peer.id))


def cost_of(thin: WatchedPeer, peers: list[WatchedPeer]) -> float:
    """The share of their time in which the others do not compute."""
    return statistics.median(peer.shares.sending + peer.shares.waiting for peer in peers if peer is not thin)
