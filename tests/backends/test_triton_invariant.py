"""The batch-invariant Triton kernels. The interpreter shows that they are right; only a GPU shows their rounding."""

import pytest
import torch

from core.api import E4M3, FP8_BLOCK, MXFP4, NVFP4, UNQUANTIZED
from core.backends.storage.paged import PagedCache
from core.backends.triton.attention import invariant
from core.backends.triton.gemm import layers
from core.kernel_checks import AttentionCase, LinearCase, MoECase
from core.kernel_checks.invariance import check_attention_invariance, check_matrix_invariance
from core.ops import eager
from core.ops.fused.routing import tiled_router_logits
from core.testing.kernels import (
    DEVICE,
    HALF,
    SHARED_MEMORY_KIB,
    assert_compiles,
    attention_need,
    context,
    installed_format,
    linear_need,
    moe_need,
)


def attention(phase, dtype=HALF, **changes):
    return invariant.Invariant(attention_need(phase, dtype, batch_invariant=True, **changes), context(dtype))


def matrices(need):
    make, case = (layers.make_linear, LinearCase) if need.KIND == "quant" else (layers.make_moe, MoECase)
    quant = "fp8" if need.weight_format == FP8_BLOCK else "none"
    return case(make(need, context(need.dtype)), installed_format(need.weight_format), quant)


@pytest.mark.parametrize("layer", [{}, {"window": 150, "sinks": True, "kv_scaled": True, "head_dim": 40}])
@pytest.mark.parametrize(("phase", "count"), [("prefill", 26), ("decode", 1)])
def test_attention_over_several_segments(monkeypatch, phase, count, layer):
    monkeypatch.setattr(invariant, "_SEGMENT", 128)
    kernel, prefill = (attention(each, kv_heads=1, group_size=3, **layer) for each in (phase, "prefill"))
    case = AttentionCase(kernel.need, kernel.context, PagedCache, [(count, 270), (1, 9)])
    case.check(kernel)
    check_attention_invariance(case, kernel, prefill)


def test_pages_that_left_the_window_are_not_read():
    kernel = attention("decode", kv_heads=1, window=20)
    case = AttentionCase(kernel.need, kernel.context, PagedCache, [(1, 1), (1, 120)])
    case.cache.values[0] = torch.nan
    case.batch.page_table[case.batch.rows[1], :6] = 0
    case.check(kernel)


@pytest.mark.parametrize("weight_format", [UNQUANTIZED, FP8_BLOCK, NVFP4, MXFP4])
@pytest.mark.parametrize("rows", [64, 4096, 24576])
def test_no_size_of_step_splits_k_or_leaves_the_tiled_kernel(monkeypatch, weight_format, rows):
    monkeypatch.setattr(layers, "multiprocessors", lambda device: 132)
    kernel = layers.make_linear(linear_need(weight_format, rows, 8192, batch_invariant=True), context(HALF))
    assert {each.tile.splits for each in kernel._by_size} == {1}


@pytest.mark.parametrize("weight_dtype", [HALF, "float32"])
def test_router_logits(weight_dtype):
    x, weight, bias = (torch.randn(shape, device=DEVICE) for shape in ((19, 300), (20, 300), 20))
    x, weight = x.to(getattr(torch, HALF)), weight.to(getattr(torch, weight_dtype))
    logits = tiled_router_logits(x, weight, bias)
    torch.testing.assert_close(logits, eager.router_logits(x.float(), weight.float(), bias), atol=1e-3, rtol=1e-4)
    assert torch.equal(logits[17:], tiled_router_logits(x[17:].clone(), weight, bias))


@pytest.mark.gpu
@pytest.mark.parametrize("weight_format", [UNQUANTIZED, FP8_BLOCK, NVFP4, MXFP4])
def test_gemms_round_alike_at_every_size(weight_format):
    for need in (
        linear_need(weight_format, 4096, 2048, batch_invariant=True),
        moe_need(weight_format, batch_invariant=True),
    ):
        case = matrices(need)
        for tokens in (2, 32, 64, 256, 1024):
            case.check(tokens)
            check_matrix_invariance(case, tokens)


def launch_every_variant(architecture):
    for changes in ({}, {"window": 1024, "sinks": True, "kv_scaled": True, "kv_dtype": E4M3, "head_dim": 256}):
        if architecture != "sm80" or not changes:
            for phase in ("prefill", "decode"):
                kernel = attention(phase, "bfloat16", device=architecture, **{"head_dim": 128} | changes)
                case = AttentionCase(kernel.need, context("bfloat16", fused_ops=False), PagedCache, [(1, 600)])
                case.run(kernel, case.new_out())
    for weight_format in (UNQUANTIZED, FP8_BLOCK, NVFP4, MXFP4):
        case = matrices(
            linear_need(weight_format, 256, 1024, device=architecture, dtype="bfloat16", batch_invariant=True)
        )
        case.run(*case.inputs(1))
    for dtype in (torch.bfloat16, torch.float32):
        tiled_router_logits(torch.zeros(1, 2048, dtype=torch.bfloat16), torch.zeros(128, 2048, dtype=dtype))


@pytest.mark.slow
@pytest.mark.parametrize("architecture", SHARED_MEMORY_KIB)
def test_kernels_compile_and_fit_in_shared_memory(architecture):
    assert_compiles(launch_every_variant, architecture)
