"""Helpers that size the tiles of the attention kernels."""

import triton

from core.api import AttentionNeed, BuildContext

# Architectures with at least 160 KiB of shared memory per block. The others have about 100 KiB.
_LARGE_SHARED_MEMORY = {"sm80", "sm90", "sm100", "sm103"}


def block(size: int) -> int:
    """Round `size` up to a power of two that `tl.dot` accepts."""
    return max(16, int(triton.next_power_of_2(size)))  # `tl.dot` takes nothing smaller.


def tile_pressure(need: AttentionNeed, context: BuildContext, width: int, tuned_width: int) -> int:
    """Return the factor by which tiles must shrink to fit in shared memory, for vectors of `width` elements.

    The factor is 1 for 16-bit vectors of `tuned_width` on a GPU with large shared memory.
    """
    return max(1, block(width) * context.dtype.itemsize // (2 * tuned_width)) * (
        1 if need.device in _LARGE_SHARED_MEMORY else 2
    )
