"""When an epoch is due. Counts only trigger a round: it then takes whatever each member has."""

from covey.optim.company import Company
from covey.optim.progress import Activity, Fault, Progress
from covey.optim.roles import EpochOptions
from covey.optim.waiting import Waiting

_DISTANT_SECONDS = 0.01  # Below this round trip, grouping costs too little to be worth doing ahead.
_LEAST_PATIENCE = 0.05


class Timing:
    def __init__(self, company: Company, waiting: Waiting, options: EpochOptions) -> None:
        self._company, self._waiting, self._options = company, waiting, options

    def is_due(self) -> bool:
        ours = self._company.roster.status
        has_failed_round = ours.has_offered and ours.activity is Activity.TRAINING
        if has_failed_round or (ours.activity is Activity.CLOSING and not ours.has_offered):
            return True
        is_full = ours.steps > 0 and (self._fullness() >= 1 or any(map(self._calls_us, self._company.others())))
        return is_full and not self._waiting.is_a_group_late()

    def may_train_on(self) -> bool:
        """Whether to take more local steps while a due epoch's group forms: up to another epoch's worth."""
        options = self._options
        return (
            options.takes_local_steps and not options.overlaps and bool(self._company.others()) and self._fullness() < 2
        )

    def should_ask_ahead(self, batch_seconds: float) -> bool:
        """Whether the epoch will end within a batch and the time that grouping takes."""
        company, options, ours = self._company, self._options, self._company.roster.status
        round_trip = company.round_trip()
        if round_trip < _DISTANT_SECONDS or options.takes_local_steps or company.rotates():
            return False
        if ours.batch_seconds > options.matchmaking_time:  # Our seat would make the group wait for a whole batch.
            return False
        peers = self._counted()
        lacking = (options.target_batch_size or 0) - sum(peer.samples_accumulated for peer in peers)
        speed = sum(peer.samples_per_second for peer in peers)
        return ours.activity is Activity.TRAINING and lacking <= speed * (batch_seconds + round_trip)

    def patience(self, batch_seconds: float) -> float:
        """Time enough for a peer like us to finish its batch, and for word of that to arrive."""
        return max(2 * (batch_seconds + self._company.round_trip()), _LEAST_PATIENCE)

    def _fullness(self) -> float:
        company, options, ours = self._company, self._options, self._company.roster.status
        if options.inner_steps:
            present = [e.status for e in self._waiting.awaited().values() if e.status.is_in_step_with(ours)]
            return sum(peer.steps for peer in (ours, *present)) / (options.inner_steps * (len(present) + 1))
        samples = sum(peer.samples_accumulated for peer in self._counted())
        return samples * company.peers_for_each_heard() / (options.target_batch_size or 1)

    def _counted(self) -> list[Progress]:
        """Samples that the round is likely to leave out must not cut the others' epoch short."""
        peers = [self._company.roster.status, *self._company.fellows()]
        sound = list(filter(_is_sound, peers))
        return sound if sound or any(_is_sound(entry.status) for entry in self._waiting.awaited().values()) else peers

    def _calls_us(self, other: Progress) -> bool:
        """Whether it has begun to close the epoch that our batches are for."""
        ours = self._company.roster.status
        is_closing = other.activity in (Activity.CLOSING, Activity.AVERAGING)
        if ours.has_offered:
            return is_closing and other.epoch == ours.epoch + 1
        is_in_a_faster_group = other.epoch > ours.epoch
        return other.stamp.history == ours.stamp.history and (
            is_in_a_faster_group or (is_closing and other.epoch == ours.epoch)
        )


def _is_sound(peer: Progress) -> bool:
    return peer.fault not in (Fault.UPDATE, Fault.BATCH_SIZE) and not peer.is_auxiliary
