"""The agreed state as it travels to a joiner."""

from typing import Any, NamedTuple

import torch

from covey.averaging.state.snapshots import CopiedState, decode_state
from covey.averaging.state.transfer import Snapshot
from covey.compression import CompressionBase, NoCompression
from covey.errors import StateError
from covey.net.frames import decode, encode
from covey.optim.training.agreed import AgreedState
from covey.optim.training.state import RunPart, TrainingState
from covey.run.changes import Layout
from covey.run.version import Version
from covey.utils.text import printable


def copy_for_joiner(
    agreed: AgreedState, version: Version, codec: CompressionBase
) -> tuple[CopiedState, CompressionBase]:
    """Return it with the codec in which it is to go."""
    codec = NoCompression() if version.is_final else codec  # No later round would even out what a codec does.
    copied = agreed.export()
    copied.metadata.update(version=encode(version), is_exact=type(codec) is NoCompression)
    return copied, codec


class Donation(NamedTuple):
    """A snapshot that has been decoded."""

    version: Version
    metadata: dict[str, Any]
    tensors: list[torch.Tensor]

    @classmethod
    def of(cls, snapshot: Snapshot, codec: CompressionBase, max_bytes: int) -> "Donation":
        metadata, tensors = decode_state(snapshot, codec, max_bytes)
        if not isinstance(metadata, dict) or not isinstance(metadata.get("version"), bytes):
            raise StateError("the donor's state does not say which run it belongs to")
        return cls(decode(metadata["version"], Version), metadata, tensors)

    def layout(self, state: TrainingState) -> Layout:
        try:
            layout = RunPart.of(self.metadata.get("run", {})).amendments.layout
            state.names_in(*layout.unfreezings)
        except ValueError as error:
            raise StateError(f"the donor's state does not fit this model: {printable(str(error), 300)}") from error
        return layout

    def buffers(self, state: TrainingState) -> dict[str, torch.Tensor]:
        return dict(zip(state.buffers, self.tensors[len(state.shared_weights) :], strict=False))

    def check_intact(self, state: TrainingState, agreed: AgreedState) -> bool:
        """Return whether it is, which under a lossy codec it need not be."""
        digest = agreed.digest_of(self.tensors[: len(state.shared_weights)], self.buffers(state))
        if not (is_intact := self.metadata.get("digest") == digest) and self.metadata.get("is_exact"):
            raise StateError("the donor's weights or buffers are not those that its peers agreed on")
        return bool(is_intact)
