"""Launching a kernel at little cost to the host, which is what limits a step outside a CUDA graph."""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

_INTERPRETED_MULTIPROCESSORS = 8


class Launch:
    """One variant of a kernel. Triton works out the variant on every call, which takes longer than launching it.

    So every call must give arguments of the same types, with tensors `aligned` and integers in `do_not_specialize`.
    The kernel's constants come last, and it calls `await_inputs` before it touches memory.
    """

    def __init__(self, kernel: Any, **constants: Any) -> None:
        self._kernel = kernel
        self._keywords = constants | {"launch_pdl": launches_early()}
        self._constants = [self._keywords[name] for name in kernel.arg_names if name in self._keywords]
        self._compiled: Any = None

    def __call__(self, grid: tuple[int, int, int], *arguments: Any) -> None:
        if self._compiled is None:
            self._compiled = self._kernel[grid](*arguments, **self._keywords)  # The interpreter returns None.
        else:
            self._compiled[grid](*arguments, *self._constants)


@triton.jit
def await_inputs(BRIEF: tl.constexpr = False) -> None:
    """From Hopper on, a kernel can be launched while the one before it still runs, and wait for it on the GPU.

    Every program must call this before it writes, or reads what a kernel wrote. A `BRIEF` kernel lets the next one
    start even before that, so that a matrix kernel further on can fetch its weights meanwhile.
    """
    if tl.target_info.cuda_capability_geq(9):
        if BRIEF:
            gdc_launch_dependents()
        gdc_wait()
        if not BRIEF:
            gdc_launch_dependents()


@triton.jit
def prefetch(pointers: tl.tensor) -> None:
    """Start to bring the lines at these addresses into the L2 cache. It reads no value, so it need not wait."""
    if tl.target_info.cuda_capability_geq(9):
        tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [pointers], tl.int32, is_pure=False, pack=1)


@cache
def launches_early() -> bool:
    """The value of `launch_pdl` for a kernel that calls `await_inputs`."""
    return torch.cuda.is_available() and torch.cuda.get_device_capability() >= (9, 0)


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
