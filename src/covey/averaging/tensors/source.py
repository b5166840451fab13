"""Torch tensors as the data of a round."""

import contextlib
import functools
from collections.abc import Callable, Sequence

import torch

from covey.averaging.membership.terms import Terms
from covey.averaging.round.attempt import WINDOW_BYTES
from covey.averaging.round.group import MAX_CHUNK_BYTES, Group
from covey.averaging.tensors.layout import Draft, Layout, Rule, Segment, choose_chunk_bytes, wire_ratio
from covey.averaging.tensors.lock import TensorLock
from covey.averaging.tensors.packing import FASTEST_LINK
from covey.averaging.tensors.pool import BufferPool
from covey.averaging.tensors.preview import Arrival, Preview
from covey.averaging.tensors.workload import Gathered, TensorWorkload
from covey.compression import TensorDescriptor
from covey.tensors.devices import accelerators_of, fork_side_streams
from covey.utils.spool import Spool


def describe_tensor(tensor: torch.Tensor | TensorDescriptor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"


class TensorSource:
    """A `Source` whose tensors are updated in place. All-gather segments arrive in `gathered` instead.

    Unless it `synchronizes`, whoever uses a result on a device must first join the side stream.
    """

    def __init__(self, segments: Sequence[Segment], *, synchronizes: bool = True) -> None:
        self.segments, self._synchronizes = segments, synchronizes
        self.lock = TensorLock()
        self.gathered: Gathered = {}
        self.draft: Draft | None = None  # While it is set, rounds read it in place of the tensors.
        self.on_arrival: Callable[[Arrival], object] | None = None  # If set, each round has a `preview`.
        self.preview: Preview | None = None  # The latest round's.
        self.skips_lone_means = False  # They are finite, and nobody will ask for the result of a group of one.
        self._tensors = [tensor for segment in segments for tensor in segment.tensors]
        self._nbytes = sum(tensor.nbytes for tensor in self._tensors)
        self._wire_ratio = wire_ratio(segments)
        self._layout: Layout | None = None
        self._spare_bytes = self._nbytes * 3 // 2 + 2 * WINDOW_BYTES
        self._pool = BufferPool(self._spare_bytes)

    @property
    def terms(self) -> Terms:
        """What another member must have in common with this one."""
        terms = []
        for segment in self.segments:
            terms += [
                (f"{segment.name} {index}", describe_tensor(info.descriptor))
                for index, info in enumerate(segment.infos)
            ]
            terms += [
                (f"the {segment.name} codec", repr(segment.codec)),
                (f"the {segment.name} rule", segment.rule.value),
            ]
        return terms

    def check_unchanged(self) -> None:
        """Refuse tensors that were resized or cast since the others were told their shapes."""
        for segment in self.segments:
            for index, (tensor, info) in enumerate(zip(segment.tensors, segment.infos, strict=True)):
                if tensor.shape != info.descriptor.size or tensor.dtype != info.descriptor.dtype:
                    now = describe_tensor(tensor)
                    raise ValueError(
                        f"{segment.label(index)} was {describe_tensor(info.descriptor)} and has become {now}"
                    )

    @property
    def accelerators(self) -> set[torch.device]:
        return accelerators_of(self._tensors)

    def follow_caller(self) -> None:
        """On the caller's thread: put a round's use of our tensors after the kernels that it has launched."""
        fork_side_streams(self.accelerators)

    def workload(self, group: Group) -> TensorWorkload:
        self.preview = None
        if self.skips_lone_means and len(group.seats) == 1:
            return TensorWorkload(self._gathering, self._pool, self.gathered, synchronizes=self._synchronizes)
        chunk_bytes, members = choose_chunk_bytes(group, self._nbytes, self._wire_ratio), len(group.seats)
        layout = self._layout
        if layout and layout.chunk_bytes != chunk_bytes:
            self._pool.clear()
        if layout is None or (layout.chunk_bytes, layout.members) != (chunk_bytes, members):
            self._layout = layout = Layout(self.segments, chunk_bytes, members)
        if (on_arrival := self.on_arrival) and members > 1:
            self.preview = Preview(layout, on_arrival)
        return TensorWorkload(
            layout,
            self._pool,
            self.gathered,
            lambda: self.draft,
            self.preview,
            synchronizes=self._synchronizes,
            packs=group.slowest_link <= FASTEST_LINK,
        )

    @functools.cached_property
    def _gathering(self) -> Layout:
        return Layout([segment for segment in self.segments if segment.rule is Rule.GATHER], MAX_CHUNK_BYTES, 1)

    def locked(self) -> contextlib.AbstractAsyncContextManager[object]:
        return self.lock.held_by_round()

    def spool_buffers(self) -> None:
        """Keep later rounds' results in temporary files, if they are large."""
        self._pool = BufferPool(self._spare_bytes, Spool(self._nbytes).allocate)

    def release(self) -> None:
        self._pool.clear()
