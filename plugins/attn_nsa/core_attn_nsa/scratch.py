import math

import torch
from torch import Tensor

_ALIGNMENT = 256
PADDING_BYTES = 16 * _ALIGNMENT
"""What alignment may add to the tensors of one pass."""


class Scratch:
    """Memory that is held from the start, so that the KV pool is sized around it: a warm-up has no long sequences."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.size = size
        self._bytes = torch.empty(size + PADDING_BYTES, dtype=torch.uint8, device=device)
        self._used = 0

    def reset(self) -> None:
        self._used = 0

    def take(self, dtype: torch.dtype, *shape: int) -> Tensor:
        start, size = self._used, math.prod(shape) * dtype.itemsize
        if start + size > len(self._bytes):
            raise MemoryError(f"a pass of sparse attention wants more than its {self.size} bytes of scratch")
        self._used += -(-size // _ALIGNMENT) * _ALIGNMENT
        return self._bytes[start : start + size].view(dtype).view(shape)
