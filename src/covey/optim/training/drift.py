"""How far this peer's shared weights may be from the others', and the sketch by which they can tell."""

import collections
from collections.abc import Callable, Iterable, Mapping, Sequence

import msgspec
import numpy as np
import torch

from covey.averaging.round.workload import Outcome
from covey.compression.raw import to_bytes
from covey.optim.training.edits import Probe
from covey.run.screening import SKETCH_LENGTH, Sketch, amount, is_drift_negligible
from covey.tensors.kinds import wide_dtype
from covey.tensors.norms import Norm

# The distances between peers' weights, relative to their norm, that rounding and a lossy codec can explain.
_LEAST_ROUNDING, _CODEC_ROUNDING = 1e-4, 0.05
_EPOCHS_OF_DOUBT = 100  # After the weights last differed. Until then, each claim carries a sketch.
_COLUMNS = 251  # A prime, so that no layer's width lines up with it.

Projections = tuple[float, ...]


class Drift:
    def __init__(self, weights: Mapping[str, torch.Tensor], *, averages_exactly: bool) -> None:
        self.was_found = False  # In the last epoch's round.
        self.was_ours = False  # Our weights were not the commonest.
        self.is_recurrent = False  # As on unlike hardware.
        self._averages_exactly = averages_exactly
        self._epochs_of_doubt = 0
        self._has_doubtful_weights = self._has_inexact_statistics = False
        self.watch(weights)

    def watch(self, weights: Mapping[str, torch.Tensor]) -> None:
        self._weights, self._probe = weights, Probe(weights.values())
        self.note_agreement()

    @property
    def is_suspected(self) -> bool:
        return self._epochs_of_doubt > 0

    def note_agreement(self) -> None:
        self._last_common = self._last_probe = self._probe.read()  # When all peers last agreed, and at the last epoch.

    def note_download(self, *, is_exact: bool) -> None:
        self._has_doubtful_weights = self._has_inexact_statistics = not is_exact

    def note_round(self, fingerprints: Sequence[torch.Tensor], ours: bytes, outcome: Outcome) -> None:
        """Those of the weights that the members began the epoch with."""
        counts = collections.Counter(bytes(to_bytes(fingerprint)) for fingerprint in fingerprints)
        self.was_found, alike = len(counts) > 1, counts.pop(ours, 0)
        self.was_ours = self.was_found and alike <= max(counts.values())
        self.is_recurrent = self.is_suspected and (self.is_recurrent or self.was_found)
        self._epochs_of_doubt = _EPOCHS_OF_DOUBT if self.was_found else max(self._epochs_of_doubt - 1, 0)
        # Or the distance moved, and with it what counts as rounding, would grow for as long as nothing is repaired.
        if not self.was_found or is_drift_negligible(outcome):
            self._last_common = self._last_probe

    def note_update(self) -> None:
        self._last_probe = self._probe.read()

    def start_sketch(self) -> Callable[[Projections], Sketch]:
        """For an epoch's claim. The function that this returns waits for the device, if nothing else has by then."""
        change, size = Norm([self._last_probe - self._last_common]), Norm([self._last_common])
        rounding = max(_LEAST_ROUNDING, *(2 * torch.finfo(weight.dtype).eps for weight in self._weights.values()))
        is_sound = not self._has_doubtful_weights
        return lambda values: Sketch(values, rounding, amount(change.get() / (size.get() or 1)), is_sound)

    def sketch_for_averaging(self, weights: Iterable[torch.Tensor]) -> Sketch:
        sketch, self._has_doubtful_weights = self.start_sketch()(projections_of(weights)), False
        is_exact = self._averages_exactly and not self._has_inexact_statistics
        return sketch if is_exact else msgspec.structs.replace(sketch, rounding=_CODEC_ROUNDING)


def projections_of(tensors: Iterable[torch.Tensor]) -> Projections:
    """Sums of all values, on the CPU, with random signs that every peer draws alike."""
    signs = np.random.RandomState(0)  # numpy keeps this generator's stream the same in all versions.
    sums = torch.zeros(_COLUMNS, dtype=torch.float64, device="cpu")
    for tensor in tensors:
        tensor = tensor.detach()
        flat = (torch.view_as_real(tensor) if tensor.is_complex() else tensor.to(wide_dtype(tensor))).reshape(-1)
        rows = len(flat) // _COLUMNS
        factors = torch.from_numpy(2 * signs.randint(2, size=rows + 1) - 1).to(flat.dtype)
        sums += factors[:rows] @ flat[: rows * _COLUMNS].view(rows, _COLUMNS)
        sums[: len(flat) % _COLUMNS] += factors[rows] * flat[rows * _COLUMNS :]
    projection = torch.from_numpy(2.0 * signs.randint(2, size=(SKETCH_LENGTH, _COLUMNS)) - 1)
    return tuple((projection @ sums).nan_to_num(1e150).clamp(-1e150, 1e150).tolist())
