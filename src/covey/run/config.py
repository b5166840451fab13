"""The settings of one peer in a run."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from covey.averaging.membership.member import check_prefix
from covey.averaging.membership.terms import Terms
from covey.averaging.peer import PeerOptions
from covey.averaging.round.group import MAX_CHUNK_BYTES, MAX_GROUP_SIZE
from covey.errors import LimitError
from covey.run.metrics import check_label
from covey.utils.checks import check_amount, check_count

OBSERVER_SUFFIX = "_state_averager"  # Hivemind's observers download a run's state under this prefix.

_DEFAULT_GROUP_SIZE = 256

check_positive = functools.partial(check_amount, allow_zero=False)
_check_run_id = functools.partial(check_prefix, spare=len(OBSERVER_SUFFIX))


def setting(default: Any, check: Callable[[str, Any], object] | None = None, *, compared: bool = False) -> Any:
    """Declare a field. `check(name, value)` returns the value to keep. Peers must agree on a `compared` one."""
    return dataclasses.field(default=default, metadata={"check": check, "compared": compared})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Mode:
    """What makes up an epoch, and which of its parts run while training goes on."""

    inner_steps: int | None = None  # An epoch is this many steps for each peer, in place of `target_batch_size`.
    rounds_per_epoch: int = 1
    takes_local_steps: bool = False
    delays_round: bool = False
    delays_update: bool = False
    delays_weights: bool = False
    is_automatic: bool = False  # The run chooses another once it has measured its links.

    @property
    def may_take_local_steps(self) -> bool:
        return self.takes_local_steps or self.is_automatic

    @property
    def overlaps(self) -> bool:
        """Whether the next epoch's batches begin before this one's result is applied."""
        return self.delays_round or self.delays_update


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunConfig:
    """Making one checks it. Times are in seconds."""

    run_id: str = setting(dataclasses.MISSING, _check_run_id)
    """The name of the run within its swarm, without dots."""
    target_batch_size: int | None = setting(None, check_count, compared=True)
    """The samples of an epoch, over all peers and in whole batches. Omit it if the strategy has `inner_steps`."""
    max_epochs: int | None = setting(None, check_count, compared=True)
    """The epoch at which the run ends."""
    peer_name: str | None = setting(None, check_label)
    """What monitors call this peer."""
    client_mode: bool | None = None
    """Accept no connections. The default is the DHT's own mode."""
    auxiliary: bool = False
    """Train nothing, and only help to reduce each round. Pass the run's model and settings all the same."""

    min_group_size: int = setting(1, check_count)
    """With fewer peers than this, an epoch stays open and keeps its gradients."""
    target_group_size: int | None = setting(None, functools.partial(check_count, minimum=2), compared=True)
    """A run with more peers averages in groups that change with each epoch. It is 256 by default, and at most 1,024."""
    max_slowdown: float | None = None
    """Go on without a peer whose link makes rounds more than this many times as long."""
    average_state_every: int = setting(1, check_count, compared=True)
    """Average weights, those of local updates and those that have drifted apart, only at multiples of this epoch."""

    matchmaking_time: float = setting(15.0, check_amount)
    """How long the end of an epoch waits for a live peer that does not step. Slow batches lengthen it by themselves."""
    averaging_timeout: float = setting(60.0, check_positive)
    """How long one step searches for a group."""
    load_state_timeout: float = setting(600.0, check_positive)
    """How long a peer from which this one downloads may send nothing."""
    shutdown_timeout: float = setting(5.0, check_amount)
    """How long a peer that shuts down serves a round's result to those that still lack it."""
    performance_ema_alpha: float = 0.1
    """The weight of the latest batch in the reported speed."""

    allow_state_sharing: bool | None = None
    """Whether observers, which are no peers of the run, may download the state. The run's own peers always may."""
    declare_state_period: float = setting(30.0, check_positive)
    """How often that offer is renewed in the DHT."""
    bandwidth: float | None = None
    """This link's speed in Mbit/s, by default measured. It and the rest are as in `DecentralizedAverager`."""
    allreduce_timeout: float | None = None
    next_chunk_timeout: float | None = None
    sender_timeout: float | None = None
    reducer_timeout: float | None = None
    request_timeout: float = 3.0
    part_size_bytes: int = MAX_CHUNK_BYTES
    min_vector_size: int = 0

    mode: Mode = Mode()
    """The Optimizer works this out from the strategy and the delays. It is not an argument."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value, check = getattr(self, field.name), field.metadata.get("check")
            if check and (value is not None or field.default is not None):
                object.__setattr__(self, field.name, check(field.name, value))
        size = check_count("target_group_size", self.group_size, max(self.min_group_size, 2))
        if size > MAX_GROUP_SIZE:
            raise LimitError(f"target_group_size can be at most {MAX_GROUP_SIZE}, not {size}")
        object.__setattr__(self, "target_group_size", size)
        self.round_options()

    @property
    def group_size(self) -> int:
        return self.target_group_size or max(_DEFAULT_GROUP_SIZE, self.min_group_size)

    def terms(self) -> Terms:
        """The settings that all peers of a run must share."""
        compared = [field.name for field in dataclasses.fields(self) if field.metadata.get("compared")]
        return [(name, repr(getattr(self, name))) for name in compared]

    def round_options(self) -> PeerOptions:
        """They have no `target_group_size`, since the run assigns peers to groups itself."""
        names = "auxiliary min_group_size max_slowdown bandwidth request_timeout part_size_bytes min_vector_size"
        names += " allreduce_timeout next_chunk_timeout sender_timeout reducer_timeout"
        same = {name: getattr(self, name) for name in names.split()}
        return PeerOptions.checked(target_group_size=None, min_matchmaking_time=self.matchmaking_time, **same)
