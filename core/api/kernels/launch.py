"""Low-overhead Triton launches and programmatic dependent launch (PDL).

Outside a CUDA graph, the CPU cost of launching kernels limits the speed of a step.
"""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

_INTERPRETED_MULTIPROCESSORS = 8


class Launch:
    """A launcher for one specialization of a Triton kernel. Call it with the grid and the non-constant arguments.

    Triton normally resolves the specialization on every call, which takes longer than the launch. This class resolves
    it once, so every call must pass arguments of the same types, with tensors `aligned` and integers listed in
    `do_not_specialize`. The kernel's constexpr parameters must come last, and it must call `await_inputs` before it
    accesses memory.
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
    """Wait on the GPU for the previous kernel to finish (programmatic dependent launch). Does nothing before Hopper.

    With PDL, a kernel starts while the previous one is still running. Every program must call this before it writes, or
    reads what another kernel wrote. Set `BRIEF` in a short kernel to let the next kernel launch even before this wait,
    so that a later GEMM can fetch its weights in the meantime.
    """
    if tl.target_info.cuda_capability_geq(9):
        if BRIEF:
            gdc_launch_dependents()
        gdc_wait()
        if not BRIEF:
            gdc_launch_dependents()


@triton.jit
def prefetch(pointers: tl.tensor) -> None:
    """Prefetch the cache lines at `pointers` into L2, on Hopper and later. It may precede `await_inputs`."""
    if tl.target_info.cuda_capability_geq(9):
        tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [pointers], tl.int32, is_pure=False, pack=1)


@triton.jit
def await_inputs_only() -> None:
    """Wait like `await_inputs`, but keep the next kernel from launching until `launch_next`, or this kernel's end.

    Use it in a long kernel whose programs all run at once. A kernel that launched beside those would crowd onto the few
    SMs that have room, and then take as long as the fullest of them.
    """
    if tl.target_info.cuda_capability_geq(9):
        gdc_wait()


@triton.jit
def launch_next() -> None:
    """Let the next kernel launch, once every program has called this or ended. Call it after the main loop."""
    if tl.target_info.cuda_capability_geq(9):
        gdc_launch_dependents()


@cache
def launches_early() -> bool:
    """Return whether the GPU supports PDL. Pass this as `launch_pdl` to a kernel that calls `await_inputs`."""
    return torch.cuda.is_available() and torch.cuda.get_device_capability() >= (9, 0)


def aligned(tensor: Tensor) -> Tensor:
    """Return `tensor` if it is contiguous and 16-byte aligned, as `Launch` requires, and otherwise a copy that is."""
    if tensor.is_contiguous() and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def ceil_div(size: int, step: int) -> int:
    """Divide `size` by `step`, rounding up."""
    return -(-size // step)  # `triton.cdiv` takes microseconds on the host.


def largest_divisor(number: int, most: int) -> int:
    """Return the largest divisor of `number` that does not exceed `most`, or 1 if there is none."""
    return max((divisor for divisor in range(1, most + 1) if number % divisor == 0), default=1)


def multiprocessors(device: torch.device) -> int:
    """Return the number of SMs on `device`. For a CPU, where Triton is interpreted, return a small fixed number."""
    if device.type != "cuda":
        return _INTERPRETED_MULTIPROCESSORS
    return int(torch.cuda.get_device_properties(device).multi_processor_count)
