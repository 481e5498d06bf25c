"""The plugin against stand-ins that take the real signatures and undo the library's own weight permutations."""

import weakref
from functools import partial

import pytest
import torch

from core.api import FP8_BLOCK, FP8_TENSOR_STATIC, NVFP4, UNQUANTIZED, ExpertWeights, Weights, torch_dtype
from core.ops import eager
from core.testing.kernels import DEVICE, ON_GPU, installed_format, make_kernel, moe_need, uneven_case
from core.testing.libraries import (
    autotuned_token_counts,
    block_scale_interleave,
    fp4_quantize,
    from_fp4,
    from_fp8_blocks,
    mixture,
    operand,
    round_fp4,
    round_fp8,
    stand_in,
    unswizzle,
)
from core_moe_flashinfer_trtllm import core_moe_runners

flashinfer = pytest.importorskip("flashinfer")
kernels = pytest.importorskip("core_moe_flashinfer_trtllm.kernels")
activations = pytest.importorskip("core_moe_flashinfer_trtllm.activations")
fused_moe = flashinfer.fused_moe

(BACKEND,) = core_moe_runners()
WEIGHT_FORMATS = [UNQUANTIZED, FP8_BLOCK, FP8_TENSOR_STATIC, NVFP4]
E4M3 = torch.float8_e4m3fn
GROUPED = {"routing": "sigmoid_biased", "experts": 16, "groups": 4, "kept_groups": 2, "routed_scale": 2.5}


def need_of(weight_format, **changes):
    return moe_need(weight_format, device="sm100", dtype="bfloat16", **{"hidden": 768} | changes)


def routed(call, x, matrices, *rest):
    methods = fused_moe.RoutingMethodType
    routing = {
        methods.Default: "softmax",
        methods.Renormalize: "softmax_renormalized",
        methods.DeepSeekV3: "sigmoid_biased",
    }[call.routing_method_type]
    assert call.do_finalize and call.enable_pdl is False
    assert call.activation_type == fused_moe.ActivationType.Swiglu
    fields = {"routing": routing, "experts": call.num_experts, "top_k": call.top_k}
    bias = None
    if routing == "sigmoid_biased":
        fields |= {"groups": call.n_group, "kept_groups": call.topk_group, "routed_scale": call.routed_scaling_factor}
        bias = operand(call.routing_bias, torch.float32, call.num_experts)
        bias = bias.bfloat16().float() if call.n_group > 1 else bias
    logits = operand(call.routing_logits, torch.float32, len(x), call.num_experts)
    experts, topk_weights = eager.route(moe_need(UNQUANTIZED, **fields), logits, bias)
    return mixture(x, experts, topk_weights, call.local_expert_offset, matrices, *rest).bfloat16()


def unshuffle(matrix, gated):
    order = torch.arange(len(matrix))[:, None]
    order = flashinfer.shuffle_matrix_a(fused_moe.reorder_rows_for_gated_act_gemm(order) if gated else order, 128)
    return matrix[order.flatten().argsort()]


def unshuffled(up_gates, downs):
    return [(unshuffle(up_gate, True), unshuffle(down, False)) for up_gate, down in zip(up_gates, downs, strict=True)]


def factors(call, *vectors):
    return [operand(each, torch.float32, call.local_num_experts) for each in vectors]


def trtllm_bf16_moe(call):
    assert (call.use_shuffled_weight, call.weight_layout) == (True, fused_moe.WeightLayout.BlockMajorK)
    hidden, inner = call.hidden_states.shape[1], call.intermediate_size

    def unblocked(weights, rows, columns):
        operand(weights, torch.bfloat16, call.local_num_experts, columns // 64, rows, 64)
        order = fused_moe.convert_to_block_layout(torch.arange(rows * columns).view(rows, columns), 64)
        return weights.flatten(1)[:, order.flatten().argsort()].view(-1, rows, columns)

    matrices = unblocked(call.gemm1_weights, 2 * inner, hidden), unblocked(call.gemm2_weights, hidden, inner)
    x = operand(call.hidden_states, torch.bfloat16, len(call.routing_logits), hidden)
    return routed(call, x.float(), unshuffled(*matrices))


def trtllm_fp8_block_scale_moe(call):
    assert (call.use_shuffled_weight, call.weight_layout) == (False, fused_moe.WeightLayout.MajorK)
    (tokens, hidden), inner, local = call.hidden_states.shape, call.intermediate_size, call.local_num_experts

    def expanded(weights, scales, rows, columns):
        operand(scales, torch.float32, local, rows // 128, columns // 128)
        return map(from_fp8_blocks, operand(weights, E4M3, local, rows, columns), scales)

    scales = operand(call.hidden_states_scale, torch.float32, hidden // 128, tokens)
    x = operand(call.hidden_states, E4M3, tokens, hidden).float() * scales.T.repeat_interleave(128, dim=1)
    up_gates = expanded(call.gemm1_weights, call.gemm1_weights_scale, 2 * inner, hidden)
    downs = expanded(call.gemm2_weights, call.gemm2_weights_scale, hidden, inner)
    return routed(call, x, zip(up_gates, downs, strict=True))


def trtllm_fp8_per_tensor_scale_moe(call):
    assert not call.use_routing_scales_on_input
    (tokens, hidden), inner, local = call.hidden_states.shape, call.intermediate_size, call.local_num_experts
    up_gates = operand(call.gemm1_weights, E4M3, local, 2 * inner, hidden).float()
    downs = operand(call.gemm2_weights, E4M3, local, hidden, inner).float()
    vectors = factors(call, call.output1_scales_gate_scalar, call.output1_scales_scalar, call.output2_scales_scalar)
    x = operand(call.hidden_states, E4M3, tokens, hidden).float()
    return routed(call, x, unshuffled(up_gates, downs), vectors, round_fp8)


def trtllm_fp4_block_scale_moe(call):
    tokens, hidden = len(call.hidden_states), 2 * call.hidden_states.shape[1]
    inner, local = call.intermediate_size, call.local_num_experts

    def expanded(weights, scales, rows, columns):
        blocks = [unswizzle(each, rows, columns // 16) for each in operand(scales, E4M3, local, rows, columns // 16)]
        return map(from_fp4, operand(weights, torch.uint8, local, rows, columns // 2), blocks)

    up_gates = expanded(call.gemm1_weights, call.gemm1_weights_scale, 2 * inner, hidden)
    downs = expanded(call.gemm2_weights, call.gemm2_weights_scale, hidden, inner)
    vectors = factors(call, call.output1_scale_gate_scalar, call.output1_scale_scalar, call.output2_scale_scalar)
    x = from_fp4(call.hidden_states, operand(call.hidden_states_scale, E4M3, tokens, hidden // 16))
    return [routed(call, x, unshuffled(up_gates, downs), vectors, round_fp4)]


def interpreted_quantize_fp8(x, static_scale=None):
    """Triton's interpreter gets both bfloat16 and e4m3 wrong, so torch does the casts."""
    values, scales = activations.quantize_fp8(x.float(), static_scale, torch.float32)
    return values.to(E4M3), scales


@pytest.fixture(autouse=True)
def stand_ins(monkeypatch):
    for each in (fp4_quantize, block_scale_interleave):
        stand_in(monkeypatch, flashinfer, each)
    for each in (
        trtllm_bf16_moe,
        trtllm_fp8_block_scale_moe,
        trtllm_fp8_per_tensor_scale_moe,
        trtllm_fp4_block_scale_moe,
    ):
        stand_in(monkeypatch, fused_moe, each)
    if not ON_GPU:
        monkeypatch.setattr(kernels, "quantize_fp8", interpreted_quantize_fp8)


@pytest.mark.parametrize("weight_format", WEIGHT_FORMATS)
@pytest.mark.parametrize(
    "shape",
    [
        {"intermediate": 256},
        {"routing": "softmax", "routed_scale": 3.0},
        {"routing": "sigmoid_biased", "routed_scale": 2.5},
        GROUPED | {"ep_size": 2},
    ],
    ids=["renormalized", "scaled softmax", "one group", "groups over two ranks"],
)
def test_prepared_weights_give_the_right_answer(weight_format, shape):
    case = uneven_case(BACKEND, need_of(weight_format, **shape))
    for tokens in (0, 1, 17):
        case.check(tokens)


@pytest.mark.parametrize("weight_format", [FP8_TENSOR_STATIC, NVFP4])
def test_gate_and_up_may_share_a_tile(weight_format):
    uneven_case(BACKEND, need_of(weight_format, intermediate=192)).check(9)


@pytest.mark.parametrize("weight_format", WEIGHT_FORMATS)
def test_a_lost_routing_method_is_caught(monkeypatch, weight_format):
    def losing_it(function, **arguments):
        lost = {"routing_method_type": None} if "routing_method_type" in arguments else {}
        return partial(function, **arguments | lost)

    monkeypatch.setattr(kernels, "partial", losing_it)
    with pytest.raises(AssertionError, match=r"\(routing_method_type\) must be <class 'int'>"):
        uneven_case(BACKEND, need_of(weight_format)).check(1)


@pytest.mark.parametrize(
    ("weight_format", "function"),
    [
        (UNQUANTIZED, "trtllm_bf16_moe"),
        (FP8_BLOCK, "trtllm_fp8_block_scale_moe"),
        (FP8_TENSOR_STATIC, "trtllm_fp8_per_tensor_scale_moe"),
        (NVFP4, "trtllm_fp4_block_scale_moe"),
    ],
)
def test_only_warm_up_runs_the_autotuner(monkeypatch, weight_format, function):
    tuned = autotuned_token_counts(monkeypatch, flashinfer.autotuner, fused_moe, function, "hidden_states")
    case = uneven_case(BACKEND, need_of(weight_format))
    case.run.func.__self__.warm_up(case.weights, [1, 16])
    case.check(3)
    assert tuned == [16, 1]


def blank_experts(need, bias=None):
    def stacked(rows, columns):
        tensors = {}
        for spec in installed_format(need.weight_format).tensors:
            dtype = torch_dtype(spec.dtype or need.dtype)
            tensors[spec.suffix] = torch.ones(need.experts, *spec.shape(rows, columns), device=DEVICE).to(dtype)
        return Weights(tensors, None, None)

    return ExpertWeights(stacked(2 * need.intermediate, need.hidden), stacked(need.hidden, need.intermediate), 0, bias)


@pytest.mark.parametrize("weight_format", WEIGHT_FORMATS)
def test_repacked_weights_are_not_kept_twice(weight_format):
    need = need_of(weight_format)
    weights = blank_experts(need)
    original = weakref.ref(weights.gate_up.tensors["weight"])
    prepared = make_kernel(BACKEND, need).prepare(weights)
    del weights
    assert prepared is not None
    assert original() is None


def test_a_large_bias_keeps_its_small_differences(monkeypatch):
    def trtllm_bf16_moe(call):
        assert call.routing_bias.bfloat16().diff().gt(0).all()
        return call.hidden_states.clone()

    stand_in(monkeypatch, fused_moe, trtllm_bf16_moe)
    kernel = make_kernel(BACKEND, need_of(UNQUANTIZED, **GROUPED))
    prepared = kernel.prepare(blank_experts(kernel.need, bias=5 + torch.arange(16) / 1000))
    kernel.run(prepared, torch.ones(1, 768), torch.ones(1, 16))
