"""What a trainer tells monitors of its followers, and of its queue of rollouts."""

from typing import Annotated

import msgspec

from covey.net.frames import Count
from covey.run.vitals import Label

MOST_LISTED = 64


class FollowerStatus(msgspec.Struct, array_like=True):
    id: Label
    name: Label | None
    epoch: Count | None  # None until it has whole weights.
    lag: Count | None  # In epochs, when it last spoke.


class Followers(msgspec.Struct, array_like=True):
    count: Count
    listed: Annotated[list[FollowerStatus], msgspec.Meta(max_length=MOST_LISTED)]


class QueueStatus(msgspec.Struct, array_like=True):
    workers: Count = 0
    at_workers: Count = 0  # All trainers of the run see these same items.
    claimed: Count = 0
    taken: Count = 0
    stale: Count = 0
    malformed: Count = 0
