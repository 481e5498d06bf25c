"""What tiles and grids are sized by."""

from core.api import AttentionNeed, dtype_bytes

KEY_BLOCK = 64
"""Masked attention pads each sequence's keys to a multiple of this."""
# Architectures with at least 160 KiB of shared memory a block; the others have about 100.
_ROOMY = {"sm80", "sm90", "sm100", "sm103"}


def power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def pressure(need: AttentionNeed) -> int:
    """By what factor tiles must shrink from those for 16-bit values on a GPU with room."""
    return dtype_bytes(need.dtype) // 2 * (1 if need.device in _ROOMY else 2)
