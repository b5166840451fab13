"""What the supervisor and its peer processes tell each other, as lines of JSON."""

import msgspec

from covey.cli.demo.corpus import Corpus


class Assignment(msgspec.Struct, tag=True):
    """The first order that a peer gets."""

    corpus: Corpus
    method: str
    initial_peers: list[str]
    listen_on: str | None  # None for a guest, which only dials out and so works behind NAT.
    save_to: bytes | None = None  # A path need not be valid Unicode.
    secret: str | None = None


class Finish(msgspec.Struct, tag=True):
    """Asks a peer to propose that the current epoch be the last."""


class Joined(msgspec.Struct, tag=True):
    addresses: list[str]
    held_out_loss: float  # Of the random weights with which it came.


class Status(msgspec.Struct, tag=True):
    epoch: int
    loss: float
    samples_per_second: float
    samples_counted: int  # Those of its samples that went into the swarm's steps.
    bytes_sent: int
    bytes_received: int
    fingerprint: str
    guests: int


class Result(msgspec.Struct, tag=True):
    peer_id: str
    weights_hash: str
    swarm_hashes: dict[str, str]  # What all peers published, by ID. Only this way do other machines' hashes arrive.
    held_out_loss: float
    sample: str
    bytes_sent: int = 0
    bytes_of_gradients: int = 0  # About what the default method would have sent for the same training.


Order = Assignment | Finish
Report = Joined | Status | Result


def to_line(message: Order | Report) -> bytes:
    return msgspec.json.encode(message) + b"\n"
