"""What a run needs from the model that it trains. `optim/training/learner.py` provides it for torch."""

from typing import NamedTuple, Protocol

from covey.averaging.round.workload import Outcome, Source
from covey.averaging.state.transfer import Snapshot
from covey.run.changes import Amendments, Change
from covey.run.config import RunConfig
from covey.run.progress import Fault
from covey.run.screening import Measures, Sketch
from covey.run.version import Version


class Update(NamedTuple):
    """A round's result, which takes the shared state from the version `before` to the version `after`."""

    outcome: Outcome
    before: Version
    after: Version
    fault: Fault  # If set, the round has left our input out, and whatever led to that input must go.
    is_replayed: bool = False  # We were not there, and have fetched it from a peer.
    groups: int = 1  # That shared the epoch.


class Learner(Protocol):
    """The *shared state* is what all peers hold alike, such as the weights and the optimizer's moments.

    Its methods are called on the training thread, unless they say otherwise.
    """

    @property
    def config(self) -> RunConfig:
        """This peer's settings, with the changes that the state has."""

    @property
    def amendments(self) -> Amendments:
        """Any thread may ask."""

    @property
    def fingerprint(self) -> bytes:
        """A hash of the shared weights. It may wait for a device."""

    @property
    def comparable_fingerprint(self) -> bytes:
        """For monitors, at once and on any thread. It is empty if it is not known yet, or is bound to differ."""

    @property
    def had_odd_weights(self) -> bool:
        """Whether ours were not those of most members in the last round."""

    def has_unshared_epochs(self, version: Version) -> bool:
        """Whether the last round before `version` left the peers' local steps out, for a later one to carry."""

    def check_change(self, change: Change) -> Change:
        """On any thread: return the settings as they are to travel, or raise `ChangeError`."""

    def accumulate(self, batch_size: int) -> None:
        """Count a batch: add its gradient to the others, or take a local step."""

    def discard(self) -> None:
        """Forget the accumulated gradients."""

    def set_aside(self) -> None:
        """Make what has been accumulated the basis of the epoch's rounds."""

    def contribute(self, version: Version, *, is_alone: bool) -> Measures:
        """Fill the source of the round that follows `version`, and describe the input. May raise `NonFiniteError`.

        If this peer `is_alone`, and its group is too, the result will not be kept, and so need not hold its values.
        """

    def withdraw_prediction(self) -> None:
        """While training goes on during a round, `contribute` gives the model a guess at its result. That has ended."""

    def source(self, version: Version) -> Source:
        """The data of the round that follows `version`, which the round replaces. Any thread may ask."""

    def expect_result(self, version: Version) -> None:
        """A result that we missed is about to be put into that source."""

    def update(self, update: Update) -> None:
        """Advance the shared state. With `delays_update` this runs on a worker, and must leave the model alone."""

    def reject(self, fault: Fault) -> None:
        """Undo whatever led to our input, after a round that counted nobody."""

    def refresh_model(self) -> bool:
        """Bring the model up to the epoch that `update` ended. Return whether the members' weights had differed.

        It replaces any prediction, and applies the changes that are due. A new layout drops the accumulated gradients.
        """

    def offer_weights(self) -> tuple[Source, Sketch]:
        """Copy the shared weights, for a round that averages them."""

    def take_weights(self) -> None:
        """Take the mean that this round has left in the copies."""

    def recover(self) -> bool:
        """Drop whatever local work held NaN or infinity, and return whether the shared weights are sound."""

    def conclude(self) -> bytes:
        """At the run's end: drop whatever is this peer's alone, and return a hash of the shared state."""

    def set_version(self, version: Version) -> None:
        """The shared state has this name from now on."""

    def snapshot_bytes(self) -> int:
        """Roughly. Any thread may ask."""

    def snapshot(self) -> Snapshot:
        """On a worker: copy the shared state and its version, for a joiner."""

    def load(self, snapshot: Snapshot, instead_of: Version, max_bytes: int) -> Version | None:
        """Take all of a donor's state if it may replace ours, and return its version; or else change nothing."""
