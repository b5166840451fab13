"""Tells whether tensors still hold the values that they held, without a copy of them."""

from collections.abc import Sequence

import torch
import xxhash

from covey.tensors.transfer import Readback, in_buckets

_BLOCK = 1 << 18
_MIXER = 0x2545F4914F6CDD1D  # Odd, with bits that look random. Products wrap around.


class Checksum:
    """Of dense tensors' bits, taken where they lie. A device is not waited for."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        digest = xxhash.xxh3_128()
        remote: dict[tuple[torch.device, torch.dtype], list[torch.Tensor]] = {}
        for tensor in tensors:
            if tensor.is_cpu:
                digest.update(tensor.detach().contiguous().view(-1).view(torch.uint8).numpy().data)
            else:
                remote.setdefault((tensor.device, tensor.dtype), []).append(tensor.detach())
        self._digest, self._sums = digest.digest(), list(map(_weighted_sum, remote.values()))


def are_equal(checksums: Sequence[Checksum], others: Sequence[Checksum]) -> bool:
    """It waits for the devices once."""
    sums = Readback([total for checksum in (*checksums, *others) for total in checksum._sums]).get()
    totals, half = list(map(int, sums)), len(sums) // 2
    return totals[:half] == totals[half:] and [one._digest for one in checksums] == [one._digest for one in others]


def _weighted_sum(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """A plain sum of bits would miss a change of all signs, or of all exponents. So each has a factor."""
    factors = torch.arange(1, min(sum(tensor.nbytes for tensor in tensors), _BLOCK) + 1, device=tensors[0].device).mul_(
        _MIXER
    )
    factors, sums = factors.bitwise_xor_(factors >> 31).mul_(_MIXER), []
    for bucket in in_buckets(tensors, lambda tensor: tensor.nbytes):
        flat = bucket[0].reshape(-1) if len(bucket) == 1 else torch.cat([tensor.reshape(-1) for tensor in bucket])
        bits = flat.view(torch.int32 if flat.itemsize > 2 else torch.int16 if flat.itemsize == 2 else torch.int8)
        sums += [block.long().mul_(factors[: len(block)]).sum() for block in torch.split(bits, _BLOCK)]
    return torch.stack(sums).sum()
