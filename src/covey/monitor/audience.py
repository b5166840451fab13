"""A run's followers and its queue of rollouts, from what its trainers say of them."""

from covey.monitor.peer import WatchedPeer, short_name
from covey.monitor.view import FollowerView, QueueView
from covey.run.audience import MOST_LISTED
from covey.utils.text import printable


def followers_of(trainers: list[WatchedPeer]) -> tuple[int, list[FollowerView]]:
    """Their number, and those that lag most. A pipeline's followers are those of each of its stages."""
    reports = [
        peer.report.followers
        for peer in trainers
        if peer.report.followers and not (peer.progress.place and peer.progress.place.stage)
    ]
    listed = sorted((each for report in reports for each in report.listed), key=lambda each: -(each.lag or 0))
    views = [FollowerView(printable(each.name or "") or short_name(each.id), each.epoch, each.lag) for each in listed]
    return sum(report.count for report in reports), views[:MOST_LISTED]


def queue_of(trainers: list[WatchedPeer]) -> QueueView | None:
    if not (queues := [peer.report.queue for peer in trainers if peer.report.queue]):
        return None
    return QueueView(
        workers=max(each.workers for each in queues),
        waiting=max(each.at_workers for each in queues) + sum(each.claimed for each in queues),
        taken=sum(each.taken for each in queues),
        stale=sum(each.stale for each in queues),
        malformed=sum(each.malformed for each in queues),
    )
