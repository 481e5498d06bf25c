"""Helpers that size the tiles of the Triton kernels."""

from core.api import AttentionNeed, dtype_bytes

KEY_BLOCK = 64
"""Masked attention pads each sequence's keys to a multiple of this."""
# Architectures with at least 160 KiB of shared memory per block. The others have about 100 KiB.
_LARGE_SHARED_MEMORY = {"sm80", "sm90", "sm100", "sm103"}


def power_of_two(size: int) -> int:
    """Round `size` up to a power of two."""
    return 1 << (size - 1).bit_length()


def pressure(need: AttentionNeed) -> int:
    """Return the factor by which tiles must shrink to fit. It is 1 for 16-bit values with large shared memory."""
    return dtype_bytes(need.dtype) // 2 * (1 if need.device in _LARGE_SHARED_MEMORY else 2)
