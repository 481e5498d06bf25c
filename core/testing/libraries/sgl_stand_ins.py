"""Stand-ins for sgl_kernel's FP8 activation quantizers, and the GEMM formula that its block-scaled kernels share."""

from types import SimpleNamespace

import torch
from torch import Tensor

from core.testing.libraries.formulas import E4M3_MAX, from_fp8_blocks
from core.testing.libraries.stand_ins import operand


def sgl_per_token_group_quant_8bit(call: SimpleNamespace) -> None:
    """The stand-in for `sgl_kernel.gemm.sgl_per_token_group_quant_8bit`. It supports e4m3 only."""
    assert (call.fp8_min, call.fp8_max) == (-E4M3_MAX, E4M3_MAX)
    _quantize(call, call.group_size)


def sgl_per_token_quant_fp8(call: SimpleNamespace) -> None:
    """The stand-in for `sgl_kernel.gemm.sgl_per_token_quant_fp8`."""
    _quantize(call, call.input.shape[1])


def block_scaled_mm(a: Tensor, scales_a: Tensor, b: Tensor, scales_b: Tensor) -> Tensor:
    """Multiply FP8 `a`, scaled in 1 x 128 groups, by column-major FP8 `b`, scaled in 128 x 128 blocks."""
    assert b.mT.is_contiguous() and scales_b.mT.is_contiguous()
    return (a.float() * scales_a.repeat_interleave(128, dim=1)) @ from_fp8_blocks(b.T, scales_b.T).T


def _quantize(call: SimpleNamespace, group_size: int) -> None:
    groups = operand(call.input, call.input.dtype, *call.output_q.shape).float().unflatten(1, (-1, group_size))
    call.output_s[:] = groups.abs().amax(2).clamp_min(1e-10) / E4M3_MAX
    call.output_q[:] = (groups / call.output_s[..., None]).clamp(-E4M3_MAX, E4M3_MAX).flatten(1).to(torch.float8_e4m3fn)
