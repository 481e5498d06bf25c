"""The norm and the activation that quantize their results, against the plain ones followed by the GEMM's quantizer."""

import pytest
import torch

from core.backends.triton.gemm import numerics
from core.ops import load_ops
from core.testing.interpreter import mended_interpreter
from core.testing.kernels import DEVICE, HALF

LAYOUTS = ["fp8_row_major", "fp8_column_major"]


def noise(*shape, dtype=HALF):
    return (torch.randn(shape, device=DEVICE) * torch.linspace(0.1, 3, shape[-1], device=DEVICE)).to(
        getattr(torch, dtype)
    )


def assert_is_quantized(found, x, layout, exactly):
    (tokens, width), groups = x.shape, -(-x.shape[1] // 128)
    codes, scales = torch.empty_like(x, dtype=torch.float8_e4m3fn), x.new_empty((tokens, groups), dtype=torch.float32)
    numerics.quantize[(tokens * groups,)](x, codes, scales, tokens * groups, COLUMNS=width, BLOCK=1)
    is_padded = layout == "fp8_column_major"
    assert len(found) == tokens and found.values.shape == (16 if is_padded else tokens, width)
    assert (found.scales.T if is_padded else found.scales).is_contiguous()
    torch.testing.assert_close(found.scales[:tokens], scales, rtol=0 if exactly else 1e-2, atol=0)
    torch.testing.assert_close(
        found.values[:tokens].float(), codes.float(), rtol=0 if exactly else 0.15, atol=0 if exactly else 0.01
    )


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize(("layout", "width"), [(LAYOUTS[0], 48), (LAYOUTS[0], 400), (LAYOUTS[1], 2304)])
@mended_interpreter()
def test_fusing_changes_nothing_that_the_gemm_reads(fused, layout, width):
    ops, exactly = load_ops(fused), fused and DEVICE.type == "cpu"  # A GPU may sum the squares in another order.
    update, residual, weight, gate_up = (
        noise(3, 2 * width)[:, :width],
        noise(3, width),
        noise(width),
        noise(3, 2 * width),
    )
    plain = ops.add_rms_norm(update, summed := residual.clone(), weight, 1e-5, 0.5)
    assert_is_quantized(ops.quantized_add_rms_norm(update, residual, weight, 1e-5, 0.5, layout), plain, layout, exactly)
    assert torch.equal(residual, summed)
    for activation in (("silu", 0.0), ("swiglu_oai", 2.0)):
        plain = ops.clamped_swiglu(gate_up, *activation)
        assert_is_quantized(ops.quantized_swiglu(gate_up, *activation, layout), plain, layout, exactly)


def launch_every_variant(architecture):
    ops = load_ops(fused=True)
    for width in (48, 4096):
        x = torch.empty((1, width), dtype=torch.bfloat16)
        if architecture != "sm80":  # It has no e4m3 type, and no kernel takes a quantized input there.
            ops.quantized_add_rms_norm(x, x, x[0], 1e-6, 1.0, LAYOUTS[0])
            ops.quantized_swiglu(x.repeat(1, 2), "silu", 0.0, LAYOUTS[0])
