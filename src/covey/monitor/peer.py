"""One peer, as its reports have shown it."""

import msgspec

from covey.monitor.view import PeerView, Shares
from covey.run.background.telemetry import StatusReport
from covey.run.progress import Activity, Fault, Progress
from covey.run.vitals import Recent, Weights
from covey.utils.text import printable

_MAX_SPEED = 1e15  # So that no sum of what peers claim can overflow.


def short_name(id_: str) -> str:
    """All IDs begin alike."""
    return printable(id_[-8:])


class WatchedPeer:
    def __init__(self, id_: str, report: StatusReport) -> None:
        self.id, self.report, self.address = id_, report, ""
        self.metrics: dict[str, float] = {}
        self.is_silent = False  # It owes us an answer, so its report is old.

    @property
    def name(self) -> str:
        """A machine may have several peers."""
        if self.report.name or not self.report.machine:
            return printable(self.report.name or "") or short_name(self.id)
        return f"{printable(self.report.machine)}/{short_name(self.id)[-4:]}"

    @property
    def progress(self) -> Progress:
        return self.report.progress

    @property
    def recent(self) -> Recent:
        return self.report.recent

    @property
    def is_at_work(self) -> bool:
        return (
            not self.is_silent and self.progress.activity <= Activity.AVERAGING and not self.progress.version.is_final
        )

    @property
    def speed(self) -> float:
        """While it computes. Only the first stage of a pipeline counts batches."""
        speed = self.progress.samples_per_second if self.progress.place else self.recent.speed
        return 0.0 if self.is_silent else min(speed, _MAX_SPEED)

    @property
    def differs(self) -> bool:
        return self.recent.weights >= Weights.ODD or self.recent.fault is Fault.WEIGHTS

    @property
    def shares(self) -> Shares:
        spent = self.recent.spent
        return Shares(*(seconds / (spent.total or 1) for seconds in msgspec.structs.astuple(spent)))

    def rate_of(self, amount: float) -> float:
        """Of something that it has lately done, for each second, waiting included."""
        return 0.0 if self.is_silent else min(amount / max(self.recent.spent.total, 1e-3), _MAX_SPEED)

    def view(self, held_up_seconds: float, held_up_lately: float) -> PeerView:
        report, progress, recent = self.report, self.progress, self.recent
        return PeerView(
            id=self.id,
            name=self.name,
            address=self.address,
            activity="silent" if self.is_silent else progress.occupation,
            left_out_because=progress.fault.description or None,
            reachability=report.reachability,
            generation=progress.version.generation,
            epoch=progress.epoch,
            samples=progress.samples_accumulated,
            samples_per_second=self.speed,
            shares=self.shares,
            bytes_sent=report.bytes_sent,
            bytes_received=report.bytes_received,
            sent_per_second=self.rate_of(recent.bytes_sent),
            received_per_second=self.rate_of(recent.bytes_received),
            fingerprint=report.fingerprint.hex()[:8],
            is_compared=recent.weights is not Weights.UNKNOWN,
            differs=self.differs,
            held_up_seconds=held_up_seconds,
            held_up_lately=held_up_lately,
            metrics=dict(self.metrics),
            non_finite=list(map(printable, recent.non_finite)),
            stage=progress.place.stage if progress.place else None,
        )
