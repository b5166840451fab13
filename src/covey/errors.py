"""Every error that covey raises on its own account. The type says whose fault it was."""

__all__ = [
    "AddressError",
    "AdmissionError",
    "AveragingError",
    "ChangeError",
    "CheckpointError",
    "ClusterError",
    "CoveyError",
    "CredentialError",
    "EvictedError",
    "ExpertNotFoundError",
    "GroupingError",
    "IdentityError",
    "IdentityInUseError",
    "LimitError",
    "ListenError",
    "MismatchError",
    "MissingExtraError",
    "NonFiniteError",
    "NotRunningError",
    "OriginError",
    "PeerError",
    "ProtocolError",
    "RankError",
    "RankMismatchError",
    "RemoteError",
    "StageError",
    "StateError",
    "TooFewExpertsError",
    "TooSlowError",
    "UnknownRunError",
    "UnreachableError",
    "VersionError",
    "ZeroWeightError",
]


class CoveyError(Exception):
    """The base of all the errors below."""


class AddressError(CoveyError, ValueError):
    """An address or a peer ID is malformed."""


class IdentityError(CoveyError, ValueError):
    """An identity file cannot be read, written or used."""


class CredentialError(CoveyError, ValueError):
    """A secret, an invitation, a token or an authority cannot be read or used."""


class CheckpointError(CoveyError):
    """A checkpoint cannot be written or read, or does not fit. Nothing was changed, on disk or in the model."""


class ChangeError(CoveyError, ValueError):
    """A change to a run names a setting that cannot change, or a value that it cannot have. Nothing was changed."""


class ListenError(CoveyError, OSError):
    """This machine does not let us listen on an address."""


class LimitError(CoveyError, ValueError):
    """What the caller wants to send is past a documented limit."""


class MissingExtraError(CoveyError, ImportError):
    """A feature needs a package that is not installed. The message has the command."""


class NotRunningError(CoveyError, RuntimeError):
    """A service was used before it started or after it shut down."""


class PeerError(CoveyError):
    """Something went wrong at another peer, or on the way to it."""


class UnreachableError(PeerError, ConnectionError):
    """A peer could not be reached, or the connection to it ended."""


class VersionError(UnreachableError):
    """A peer speaks another version of the wire protocol."""


class AdmissionError(UnreachableError):
    """A peer does not admit us, or we do not admit it."""


class IdentityInUseError(UnreachableError, IdentityError):
    """A peer refused us because another live process has our identity."""


class ProtocolError(PeerError):
    """A peer sent something that the protocol does not allow."""


class RemoteError(PeerError):
    """A peer's handler raised, or the peer refused the call."""


class StateError(PeerError):
    """No peer delivered the training state."""


class UnknownRunError(PeerError, LookupError):
    """No peer that we can find is in the run."""


class ExpertNotFoundError(PeerError, RuntimeError):
    """No server that we can find has the expert."""


class TooFewExpertsError(PeerError, TimeoutError):
    """Too few of a mixture's experts gave a usable answer in time."""


class AveragingError(CoveyError):
    """A round did not happen. The caller's tensors are as they were."""


class GroupingError(AveragingError):
    """No group formed in time."""


class MismatchError(GroupingError, ValueError):
    """The other peers have different tensors, codecs or settings."""


class OriginError(MismatchError):
    """This peer's state comes from another run or another start than the run's, and neither may replace the other."""


class TooSlowError(GroupingError):
    """The group went on without this peer, because its link is slower than a member's `max_slowdown` allows.

    After `retry_after` seconds, its measured speed is forgotten and it is let in for another try. That takes 60 s, or
    as long as 20 rounds if that is more. A declared `bandwidth` is never forgotten.
    """

    retry_after: float = 0.0  # Seconds until the link is given another chance.


class EvictedError(AveragingError):
    """The others went on without us, because one of them could not reach us."""


class NonFiniteError(AveragingError, ValueError):
    """This peer's input holds NaN or infinity, so the round went on without it."""


class ZeroWeightError(AveragingError, ValueError):
    """All members of a round had a weight of zero, so there is no mean."""


class StageError(CoveyError, RuntimeError):
    """A stage of a pipeline fails on its batches, or is not there to evaluate them."""


class ClusterError(CoveyError, RuntimeError):
    """The ranks of a cluster cannot go on together."""


class RankError(ClusterError):
    """A rank is absent, dead or stuck, so the group can no longer be used.

    The ranks that saw the failure report to torch's store for 5 s, and the message names those that did not. So it also
    names a rank that was busy elsewhere for that long. If the store has gone with rank 0, it names only rank 0.
    """


class RankMismatchError(ClusterError, ValueError):
    """The ranks have different models or settings, or made calls that do not fit together. Nothing was exchanged.

    The message gives the first difference, and the group stays usable. All ranks raise it, except that only the
    receiver does for a `send` that does not fit its `recv`.
    """
