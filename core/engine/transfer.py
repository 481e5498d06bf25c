"""Copies between host and device that never make the host wait for a running step."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

# Triton recompiles a kernel for pointers that are not aligned to 16 bytes.
_INTS_PER_ALIGNMENT = 4


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    """Start copying an array to the device, through pinned memory on a GPU."""
    tensor = torch.from_numpy(array)
    # torch's allocator keeps a pinned buffer until the copy out of it has run.
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def upload_ints(arrays: Sequence[ArrayLike], device: torch.device) -> list[Tensor]:
    """Upload several vectors as int32 in one copy, and return an aligned view of each."""
    vectors = [np.asarray(array, np.int32) for array in arrays]
    starts = np.cumsum([0, *(len(vector) + -len(vector) % _INTS_PER_ALIGNMENT for vector in vectors)]).tolist()
    packed = np.zeros(starts.pop(), np.int32)
    for start, vector in zip(starts, vectors, strict=True):
        packed[start : start + len(vector)] = vector
    uploaded = upload(packed, device)
    return [uploaded[start : start + len(vector)] for start, vector in zip(starts, vectors, strict=True)]


def download(tensor: Tensor) -> Tensor:
    """Start copying a tensor to the host. The copy is valid only once the device has run the work queued so far."""
    return tensor.to("cpu", non_blocking=True, copy=True)
