"""`flashinfer_cutlass` against a stand-in that takes the real signature and reads operands as the launcher does."""

import pytest
import torch

from core.api import FP8_BLOCK, FP8_TENSOR_STATIC, NVFP4, UNQUANTIZED, Library
from core.testing.kernels import moe_need, uneven_case
from core.testing.libraries import (
    autotuned_token_counts,
    block_scale_interleave,
    from_fp4,
    from_fp8_blocks,
    mixture,
    operand,
    round_fp4,
    round_fp8,
    stand_in,
    unswizzle,
)
from core_moe_cutlass import core_moe_runners

flashinfer = pytest.importorskip("flashinfer")

_, BACKEND = core_moe_runners()
E4M3 = torch.float8_e4m3fn
GROUPED = {"routing": "sigmoid_biased", "experts": 16, "groups": 4, "kept_groups": 2, "routed_scale": 2.5}


def cutlass_fused_moe(call):
    assert call.activation_type == flashinfer.fused_moe.ActivationType.Swiglu
    (tokens, hidden), dtype = call.input.shape, call.fc1_expert_weights.dtype
    local, inner = len(call.fc1_expert_weights), call.fc1_expert_weights.shape[1] // 2
    packing = 16 if dtype == torch.int64 else 1
    up_gates = operand(call.fc1_expert_weights, dtype, local, 2 * inner, hidden // packing)
    downs = operand(call.fc2_expert_weights, dtype, local, hidden, inner // packing)
    x, scales, rounded = call.input.float(), call.quant_scales, ()

    def factors(*vectors):
        first, activation, second = (operand(each, torch.float32, local) for each in vectors)
        return first, first * activation, second

    if call.use_deepseek_fp8_block_scale:
        assert (call.input.dtype, dtype) == (torch.bfloat16, E4M3)
        first, second = scales
        up_gates = map(from_fp8_blocks, up_gates, operand(first, torch.float32, local, inner // 64, hidden // 128))
        downs = map(from_fp8_blocks, downs, operand(second, torch.float32, local, hidden // 128, inner // 128))
    elif dtype == torch.int64:
        input_factor, first_blocks, first, activation, second_blocks, second = scales
        x = round_fp4(x * operand(input_factor, torch.float32))
        up_gates, downs = expanded(up_gates, first_blocks), expanded(downs, second_blocks)
        rounded = factors(first, activation, second), round_fp4
    elif dtype == E4M3:
        assert call.input.dtype == E4M3
        *vectors, input_scale = scales
        operand(input_scale, torch.float32)
        rounded = factors(*vectors), round_fp8
    else:
        assert (call.input.dtype, scales) == (dtype, [])

    experts = operand(call.token_selected_experts, torch.int32, *call.token_final_scales.shape)
    assert experts.max() < local * call.ep_size
    topk_weights = operand(call.token_final_scales, torch.float32, *experts.shape)
    result = mixture(x, experts, topk_weights, call.ep_rank * local, zip(up_gates, downs, strict=True), *rounded)
    return [operand(call.output, call.output_dtype, tokens, hidden).copy_(result)]


def expanded(weights, block_scales):
    experts, rows, blocks = weights.shape
    operand(block_scales, torch.int32, experts, rows, blocks // 4)
    return map(from_fp4, weights.view(torch.uint8), [unswizzle(each, rows, blocks) for each in block_scales])


@pytest.fixture(autouse=True)
def stand_ins(monkeypatch):
    stand_in(monkeypatch, flashinfer, block_scale_interleave)
    stand_in(monkeypatch, flashinfer.fused_moe, cutlass_fused_moe)


@pytest.mark.parametrize("routing", [{}, GROUPED | {"ep_size": 2}], ids=["one rank", "two ranks"])
@pytest.mark.parametrize(
    ("weight_format", "device", "dtype", "intermediate"),
    [
        (UNQUANTIZED, "sm90", "float16", 72),
        (UNQUANTIZED, "sm120", "bfloat16", 128),
        (FP8_BLOCK, "sm90", "bfloat16", 256),
        (FP8_TENSOR_STATIC, "sm89", "float16", 80),
        (FP8_TENSOR_STATIC, "sm100", "bfloat16", 128),
        (NVFP4, "sm100", "bfloat16", 192),
        (NVFP4, "sm120", "float16", 128),
    ],
)
def test_prepared_weights_give_the_right_answer(weight_format, device, dtype, intermediate, routing):
    need = moe_need(weight_format, device=device, dtype=dtype, hidden=640, intermediate=intermediate, **routing)
    case = uneven_case(BACKEND, need)
    for tokens in (0, 1, 17):
        case.check(tokens)


@pytest.mark.parametrize(
    ("weight_format", "changes"),
    [
        (UNQUANTIZED, {"device": "sm80"}),
        (FP8_BLOCK, {"device": "sm100"}),
        (FP8_BLOCK, {"device": "sm90", "dtype": "float16"}),
        (NVFP4, {"device": "sm90"}),
        (NVFP4, {"device": "sm100", "intermediate": 96}),
    ],
    ids=str,
)
def test_what_the_library_lacks_is_not_offered(weight_format, changes):
    need = moe_need(weight_format, **{"dtype": "bfloat16"} | changes)
    assert all(offer.objections(need) for offer in BACKEND.offers)


def test_only_a_pin_starts_the_long_build():
    assert Library("flashinfer-jit-cache") in BACKEND.auto_requires
    assert Library("flashinfer-jit-cache") not in BACKEND.requires


def test_only_warm_up_runs_the_autotuner(monkeypatch):
    tuned = autotuned_token_counts(
        monkeypatch, flashinfer.autotuner, flashinfer.fused_moe, "cutlass_fused_moe", "input"
    )
    case = uneven_case(BACKEND, moe_need(UNQUANTIZED))
    case.run.func.__self__.warm_up(case.weights, [1, 16])
    case.check(3)
    assert tuned == [16, 1]
