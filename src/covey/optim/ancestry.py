"""The states that led to this one, by which a peer tells a lag from a fork. No torch here."""

from covey.optim.progress import Stamp

_KEY_BYTES = 6
_REMEMBERED_EPOCHS = 4096


class Ancestry:
    """`keys` names the state at each of the latest epochs, oldest first. A download brings the donor's."""

    def __init__(self) -> None:
        self.keys = b""

    def begin(self, stamp: Stamp) -> None:
        """At a state that nothing would be lost with: a fresh one, or one that is in a checkpoint."""
        self.keys = stamp.key[:_KEY_BYTES]

    def extend(self, stamp: Stamp) -> None:
        self.keys = self.keys[-_KEY_BYTES * _REMEMBERED_EPOCHS :] + stamp.key[:_KEY_BYTES]

    def adopt(self, keys: bytes, stamp: Stamp) -> None:
        """After a download. A donor whose update runs in the background has yet to list its newest state."""
        self.keys = keys
        if not (stamp.phase or stamp.is_final or stamp.revision or stamp.key[:_KEY_BYTES] in _split(keys)):
            self.extend(stamp)

    def has_training_beyond(self, others: bytes) -> bool:
        """Whether two or more of our epochs did not lead to the state with these keys.

        A single epoch is what any cut link can cost, and is not worth a file.
        """
        ours, theirs = _split(self.keys[-3 * _KEY_BYTES :]), _split(others)
        return len(ours) == 3 and not any(key in theirs for key in ours[1:])


def _split(keys: bytes) -> list[bytes]:
    return [keys[start : start + _KEY_BYTES] for start in range(0, len(keys), _KEY_BYTES)]
