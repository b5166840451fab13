"""Where a round's time and bytes went, as one member saw it."""

import dataclasses

from covey.net import PeerID


@dataclasses.dataclass(kw_only=True)
class MemberReport:
    """One member of a round. Bytes and seconds are those between it and the member that reports.

    Attributes:
        weight: Its weight, or None if it is not in the result.
        share: The part of the data that it reduced in the last attempt.
        bandwidth: Its speed in Mbit/s, as it declared or measured before the round.
        streams: The number of data connections on which we sent to it.
        sending_seconds: The time in which our data for it was queued.
        waiting_seconds: The time in which we had nothing to send, and needed its data next.
        loss: The reason for which it was lost, if it was.
    """

    weight: float | None = None
    share: float = 0.0
    bandwidth: float | None = None
    streams: int = 0
    bytes_sent: int = 0
    bytes_received: int = 0
    sending_seconds: float = 0.0
    waiting_seconds: float = 0.0
    loss: str | None = None


@dataclasses.dataclass(kw_only=True)
class RoundReport:
    """Where a round's time and bytes went. `COVEY_LOGLEVEL=DEBUG` logs each report.

    Attributes:
        members: A report for each member, by peer ID.
        last_to_ask: The member for whom the group waited, or None if its window ended.
        is_standing: Whether the group of the round before met again, without a word to its leader.
        early_bytes: The part of `bytes_sent` that was on its way before `step`, during the backward pass.
        attempts: One, and one more for each restart after a member was lost.
        grouping_seconds: The time spent on finding a group, or on waiting for the members of a standing one.
        sending_seconds: The part of the transfer in which this member had data queued.
        waiting_seconds: The rest of the transfer.
        applying_seconds: The time spent on decoding what was left, and writing the tensors.
        error: Why the round failed, if it did.
    """

    members: dict[PeerID, MemberReport]
    last_to_ask: PeerID | None = None
    is_standing: bool = False
    early_bytes: int = 0
    attempts: int = 1
    grouping_seconds: float = 0.0
    sending_seconds: float = 0.0
    waiting_seconds: float = 0.0
    applying_seconds: float = 0.0
    error: str | None = None

    @property
    def bytes_sent(self) -> int:
        """Payload alone, after the codec."""
        return sum(member.bytes_sent for member in self.members.values())

    @property
    def bytes_received(self) -> int:
        return sum(member.bytes_received for member in self.members.values())

    @property
    def transfer_seconds(self) -> float:
        return self.sending_seconds + self.waiting_seconds

    @property
    def waited_for(self) -> PeerID | None:
        """The member on whom we spent the most time, sending or waiting."""
        spent = {id_: member.sending_seconds + member.waiting_seconds for id_, member in self.members.items()}
        return max(spent, key=spent.__getitem__) if any(spent.values()) else None

    def __str__(self) -> str:
        grouping = f"{self.last_to_ask} asked last" if self.last_to_ask else "the window ended"
        lines = [
            f"{len(self.members)} members, attempt {self.attempts}{f', failed: {self.error}' if self.error else ''}; "
            f"grouping {self.grouping_seconds:.3f} s ({grouping}), sending {self.sending_seconds:.3f} s, "
            f"waiting {self.waiting_seconds:.3f} s, applying {self.applying_seconds:.3f} s; "
            f"sent {self.bytes_sent:,} bytes, received {self.bytes_received:,}"
        ]
        for id_, member in self.members.items():
            speed = "unknown speed" if member.bandwidth is None else f"{member.bandwidth:.4g} Mbit/s"
            lines.append(
                f"  {id_}: weight {member.weight}, {speed}, slice {member.share:.0%}, streams {member.streams}, "
                f"sending {member.sending_seconds:.3f} s, waiting {member.waiting_seconds:.3f} s"
                + (f", lost: {member.loss}" if member.loss else "")
            )
        return "\n".join(lines)
