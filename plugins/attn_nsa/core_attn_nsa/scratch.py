"""The scratch buffer of the sparse attention kernels."""

import math

import torch
from torch import Tensor

_ALIGNMENT = 256
PADDING_BYTES = 16 * _ALIGNMENT
"""The most that alignment can add to the tensors of one pass."""


class Scratch:
    """A bump allocator over one fixed buffer.

    The buffer is allocated up front so that the KV pool is sized around it. The warm-up has no long sequences, and
    would not reveal this memory use.
    """

    def __init__(self, size: int, device: torch.device) -> None:
        self.size = size
        self._bytes = torch.empty(size + PADDING_BYTES, dtype=torch.uint8, device=device)
        self._used = 0

    def reset(self) -> None:
        """Free everything that `take` has returned."""
        self._used = 0

    def take(self, dtype: torch.dtype, *shape: int) -> Tensor:
        """Return an uninitialized tensor in the buffer, which is valid until the next `reset`."""
        start, size = self._used, math.prod(shape) * dtype.itemsize
        if start + size > len(self._bytes):
            raise MemoryError(f"a pass of sparse attention wants more than its {self.size} bytes of scratch")
        self._used += -(-size // _ALIGNMENT) * _ALIGNMENT
        return self._bytes[start : start + size].view(dtype).view(shape)
