"""Launching a kernel at little cost to the host, which is what limits a step outside a CUDA graph."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

BEFORE_HOPPER = {"sm80", "sm86", "sm89"}
_INTERPRETED_MULTIPROCESSORS = 8


class Launch:
    """One variant of a kernel. Triton works out the variant on every call, which takes longer than launching it.

    So every call must give arguments of the same types, with tensors `aligned` and integers in `do_not_specialize`.
    The kernel's constants come last, and it calls `await_inputs` before it touches memory.
    """

    def __init__(self, kernel: Any, architecture: str, **constants: Any) -> None:
        early = architecture not in BEFORE_HOPPER and not triton.knobs.runtime.interpret
        self._kernel = kernel
        self._keywords = constants | {"launch_pdl": early}
        self._constants = [self._keywords[name] for name in kernel.arg_names if name in self._keywords]
        self._compiled: Any = None

    def __call__(self, grid: tuple[int, int, int], *arguments: Any) -> None:
        if self._compiled is None:
            self._compiled = self._kernel[grid](*arguments, **self._keywords)  # The interpreter returns None.
        else:
            self._compiled[grid](*arguments, *self._constants)


@triton.jit
def await_inputs() -> None:
    """From Hopper on, a kernel can be launched while the one before it still runs, and wait for it on the GPU."""
    if tl.target_info.cuda_capability_geq(9):
        gdc_wait()
        gdc_launch_dependents()


def aligned(tensor: Tensor) -> Tensor:
    if tensor.is_contiguous() and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)  # `triton.cdiv` takes microseconds on the host.


def largest_divisor(number: int, most: int) -> int:
    return max((divisor for divisor in range(1, most + 1) if number % divisor == 0), default=1)


def multiprocessors(device: torch.device) -> int:
    if device.type != "cuda":
        return _INTERPRETED_MULTIPROCESSORS
    return int(torch.cuda.get_device_properties(device).multi_processor_count)
