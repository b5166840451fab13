"""Tells whether a tensor has the values that another had, without keeping that one."""

from collections.abc import Iterable, Sequence

import torch
import xxhash

from covey.tensors.transfer import Readback

_MIXER = 0x2545F4914F6CDD1D  # Odd, with bits that look random. Products wrap around.


def checksum(flat: torch.Tensor) -> torch.Tensor:
    """Of the bits of a contiguous tensor of a few MiB. It stays on that tensor's device, which is not waited for."""
    if flat.is_cpu:
        return checksum_of_bytes([flat.view(torch.uint8).numpy().data])
    # A plain sum would miss a change of all signs, or of all exponents. So each value has its own factor.
    bits = flat.view(torch.int32 if flat.itemsize >= 4 else torch.int16)
    factors = torch.arange(1, len(bits) + 1, device=flat.device).mul_(_MIXER)
    return factors.bitwise_xor_(factors >> 31).mul_(_MIXER).mul_(bits).sum()


def checksum_of_bytes(parts: Iterable[memoryview]) -> torch.Tensor:
    """That of a tensor on the CPU which holds them end to end."""
    digest = xxhash.xxh3_64()
    for part in parts:
        digest.update(part)
    return torch.tensor(digest.intdigest() >> 1, device="cpu")


def are_equal(checksums: Sequence[torch.Tensor], others: Sequence[torch.Tensor]) -> bool:
    """It waits for the devices once."""
    numbers = list(map(int, Readback([*checksums, *others]).get()))
    return numbers[: len(checksums)] == numbers[len(checksums) :]
