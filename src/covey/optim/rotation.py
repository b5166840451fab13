"""Who averages with whom, when a run has more peers than one group holds."""

import hashlib

from covey.net import PeerID

WHOLE_RUN = ""


def bucket_of(member: PeerID, epoch: int, population: int, group_size: int) -> str:
    """Deal the peers anew for each epoch, into groups of half to all of `group_size` on average.

    The number of groups is a power of two, so peers whose counts of the run differ a little mostly agree on it.
    """
    bits = (-(-population // group_size) - 1).bit_length()
    if not bits:
        return WHOLE_RUN
    lot = int.from_bytes(hashlib.blake2b(epoch.to_bytes(8) + member.to_bytes(), digest_size=8).digest())
    return f"{lot % (1 << bits):0{bits}b}.{epoch}"


def groups_beside(bucket: str) -> int:
    """How many groups share an epoch with this bucket's, itself included."""
    return 1 << len(bucket.partition(".")[0])


def most_companions(group_size: int) -> int:
    """Up to this many peers all hear one another's progress. Beyond it, each hears only a sample."""
    return group_size + max(group_size // 2, 16)
