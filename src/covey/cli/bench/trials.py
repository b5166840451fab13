"""One machine's part in the benchmark."""

import hashlib
import itertools
import statistics
import time
from collections.abc import Iterator
from typing import Any, TypeVar

import msgspec
import torch

from covey.averaging import DecentralizedAverager, RoundReport
from covey.cli.bench.plan import BenchError, Settings, Timing, Trial
from covey.cli.device_check import open_device
from covey.compression import (
    Blockwise4BitQuantization,
    BlockwiseQuantization,
    CompressionBase,
    NoCompression,
    ScaledFloat16Compression,
)
from covey.dht import DHT
from covey.errors import GroupingError
from covey.net import PeerID
from covey.tensors.devices import Events, accelerators_of, default_device
from covey.utils.text import describe, printable

T = TypeVar("T", bound=msgspec.Struct)

# From exact to coarse. Four bits can change how a model trains, which no benchmark of a link can tell.
_CODECS: list[tuple[CompressionBase, bool]] = [
    (NoCompression(), True),
    (ScaledFloat16Compression(), True),
    (BlockwiseQuantization(), True),
    (Blockwise4BitQuantization(), False),
]
_PROBE_BYTES, _LARGEST_CHOSEN_BYTES, _ROUND_SECONDS = 2_000_000, 100_000_000, 2.0
_ROUNDS = 3
_PATIENCE_SECONDS = 60.0
_PATTERN_VALUES = 1 << 18
_EXACT_ENOUGH = 1e-5


def check_device(name: str | None) -> torch.device:
    try:
        return open_device(name)
    except (RuntimeError, AssertionError, ImportError, ArithmeticError) as error:
        chosen = printable(str(default_device()) if name is None else name, 40)
        raise BenchError(f"cannot use --device {chosen}: {describe(error)}") from None


class Benchmark:
    """The machines that have met. Each sees the same figures, so each takes the same decisions."""

    def __init__(self, dht: DHT, device: torch.device, settings: Settings, peers: int, timeout: float) -> None:
        self._dht, self._device, self._turns = dht, device, itertools.count()
        with DecentralizedAverager([], dht, start=True, prefix="covey-bench", min_group_size=peers) as meeting:
            self.me = meeting.peer_id
            try:
                everyone = _read(meeting.step(gather=msgspec.to_builtins(settings), timeout=timeout), Settings)
            except GroupingError as error:
                raise BenchError(
                    f"fewer than {peers} machines came; run `covey bench --join` on each ({error})"
                ) from None
        self.members = sorted(everyone)
        # A prefix of our own, so that a latecomer cannot disturb the figures.
        self._prefix = (
            "covey-bench-" + hashlib.sha256(b"".join(id_.to_bytes() for id_ in self.members)).hexdigest()[:16]
        )
        self._rounds = max(theirs.rounds or 0 for theirs in everyone.values()) or _ROUNDS
        self.nbytes = max(theirs.nbytes or 0 for theirs in everyone.values()) or self._choose_size()

    def run_trials(self) -> Iterator[Trial]:
        for codec, is_recommendable in _CODECS:
            yield Trial(type(codec).__name__, *self._measure(codec, self.nbytes, self._rounds), is_recommendable)

    def _choose_size(self) -> int:
        seconds, _, _ = self._measure(NoCompression(), _PROBE_BYTES, 1)
        nbytes = round(_PROBE_BYTES * _ROUND_SECONDS / max(seconds, 1e-6), -6)
        return int(min(max(nbytes, _PROBE_BYTES), _LARGEST_CHOSEN_BYTES))

    def _measure(self, codec: CompressionBase, nbytes: int, rounds: int) -> tuple[float, float, RoundReport]:
        """The first round is not timed: in it the links open and are measured."""
        tensor = torch.empty(nbytes // 4, device=self._device)
        patterns = [_pattern(rank, len(tensor)) for rank in range(len(self.members))]
        own, mean = patterns[self.members.index(self.me)], torch.stack(patterns).mean(0).to(self._device)
        blocks, seconds = torch.split(tensor, len(own)), []
        with self._averager([tensor], compression=codec) as averager, self._averager([]) as gate:
            for _ in range(rounds + 1):
                for block in blocks:
                    block.copy_(own[: len(block)])
                self._step(gate)  # So that all start together.
                started = time.perf_counter()
                self._step(averager)
                Events(accelerators_of([tensor])).synchronize()  # The device may still be writing the mean.
                seconds.append(time.perf_counter() - started)
            error = max(float((block - mean[: len(block)]).norm()) for block in blocks) / float(mean.norm())
            timings = _read(self._step(gate, msgspec.to_builtins(Timing(seconds[1:], error))), Timing).values()
            report = averager.last_report
        error = max(timing.error for timing in timings)
        if report is None or (isinstance(codec, NoCompression) and error > _EXACT_ENOUGH):
            raise BenchError(
                f"a machine's mean was off by {error:.2g}; do all run the same versions of covey and torch?"
            )
        return statistics.median(map(max, zip(*(t.seconds for t in timings), strict=False))), error, report

    def _averager(self, tensors: list[torch.Tensor], **options: Any) -> DecentralizedAverager:
        size, prefix = len(self.members), f"{self._prefix}-{next(self._turns)}"
        return DecentralizedAverager(
            tensors, self._dht, start=True, prefix=prefix, min_group_size=size, target_group_size=size, **options
        )

    def _step(self, averager: DecentralizedAverager, gather: object = None) -> dict[PeerID, Any]:
        try:
            return averager.step(gather=gather, timeout=_PATIENCE_SECONDS)
        except GroupingError as error:
            raise BenchError(f"a machine has left the benchmark ({error})") from None


def _pattern(rank: int, length: int) -> torch.Tensor:
    """Seeded, so that every machine can work out the true mean."""
    return torch.randn(min(length, _PATTERN_VALUES), generator=torch.Generator().manual_seed(rank))


def _read(gathered: dict[PeerID, Any], kind: type[T]) -> dict[PeerID, T]:
    try:
        return {id_: msgspec.convert(value, kind) for id_, value in gathered.items()}
    except msgspec.ValidationError as error:
        raise BenchError(f"another machine runs another version of covey bench: {printable(str(error), 200)}") from None
