"""One request to average, as the protocol code sees it."""

import dataclasses
import enum
import math
from collections.abc import Callable, Collection

from covey.averaging.report import RoundReport
from covey.averaging.round.workload import Screen
from covey.net import PeerID
from covey.utils.concurrency.tasks import Signal


class AveragingStage(enum.Enum):
    """How far a step has come."""

    IDLE = 0
    LOOKING_FOR_GROUP = 1
    AWAITING_TRIGGER = 2
    RUNNING_ALLREDUCE = 3
    FINISHED = 4


@dataclasses.dataclass(kw_only=True, eq=False)
class Step:
    """Times are on the loop's clock. Whoever changes a field then notifies `changed`, on the loop."""

    weight: float
    gather: bytes = b""
    claim: bytes = b""  # Like the weight, it may be set until the trigger.
    screen: Screen | None = None  # All members must have the same one.
    tag: bytes = b""  # Only members with equal tags are grouped.
    window_end: float | None = None  # By default, one window after the search starts.
    deadline: float = math.inf
    allow_retries: bool = True
    is_triggered: bool = True
    may_stand: bool = False  # Its source may be locked, and be sent, before the others have come.
    is_drafted: bool = False  # Before the trigger, a standing group gets whatever its source has drafted.
    is_passive: bool = False  # It joins a group that others start, and never starts one itself.
    awaited: Callable[[], Collection[PeerID]] | None = None  # By default, every live member.
    excused: Callable[[], Collection[PeerID]] = tuple  # Those whom that default leaves out.
    is_wanted: Callable[[], bool] = lambda: True  # Once False, the search for a group stops.
    is_informed: Callable[[], bool] = lambda: True  # While False, `awaited` may lack members, and no group forms.
    may_time_out: Callable[[], bool] = lambda: True  # While False, the window stays open past its end.
    on_search: Callable[[], object] = lambda: None
    on_group: Callable[[], object] = lambda: None
    commit: Callable[[], object] = lambda: None  # Called just before the first change; may raise to prevent it.
    stage: AveragingStage = AveragingStage.IDLE
    began_allreduce: bool = False
    absent: Collection[PeerID] = ()  # Those who were awaited in vain until the window ended.
    report: RoundReport | None = None  # Of its latest round.
    changed: Signal = dataclasses.field(default_factory=Signal)
