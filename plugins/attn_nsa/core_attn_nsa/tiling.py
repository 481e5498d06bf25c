"""What tiles and grids are sized by."""

import torch

from core.api import AttentionNeed, dtype_bytes

KEY_BLOCK = 64
"""Masked attention pads each sequence's keys to a multiple of this."""
# Architectures with at least 160 KiB of shared memory a block; the others have about 100.
_ROOMY = {"sm80", "sm90", "sm100", "sm103"}
_INTERPRETED_MULTIPROCESSORS = 4


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)  # `triton.cdiv` takes microseconds on the host.


def power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def pressure(need: AttentionNeed) -> int:
    """By what factor tiles must shrink from those for 16-bit values on a GPU with room."""
    return dtype_bytes(need.dtype) // 2 * (1 if need.device in _ROOMY else 2)


def multiprocessors(device: torch.device) -> int:
    if device.type != "cuda":
        return _INTERPRETED_MULTIPROCESSORS
    return int(torch.cuda.get_device_properties(device).multi_processor_count)
