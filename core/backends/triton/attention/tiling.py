"""What the attention kernels size their tiles and grids by."""

import triton

from core.api import AttentionNeed, BuildContext

# Architectures with at least 160 KiB of shared memory a block; the others have about 100.
_ROOMY = {"sm80", "sm90", "sm100", "sm103"}


def block(size: int) -> int:
    return max(16, int(triton.next_power_of_2(size)))  # `tl.dot` takes nothing smaller.


def tile_pressure(need: AttentionNeed, context: BuildContext, width: int, tuned_width: int) -> int:
    """By what factor tiles must shrink from those for 16-bit rows of `tuned_width` on a GPU with room."""
    return max(1, block(width) * context.dtype.itemsize // (2 * tuned_width)) * (1 if need.device in _ROOMY else 2)
