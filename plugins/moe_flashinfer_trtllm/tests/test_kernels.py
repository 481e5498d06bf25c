"""The plugin against stand-ins that take the real signatures and undo the library's own weight permutations."""

import weakref
from functools import partial

import pytest
import torch
from packaging.specifiers import SpecifierSet

from core.api import FP8_BLOCK, FP8_TENSOR_STATIC, MXFP4, NVFP4, UNQUANTIZED, ExpertWeights, Weights, torch_dtype
from core.ops import eager
from core.testing.kernels import DEVICE, ON_GPU, installed_format, make_kernel, moe_need, uneven_case
from core.testing.libraries import (
    autotuned_token_counts,
    block_scale_interleave,
    fp4_quantize,
    from_fp4,
    from_fp8_blocks,
    interpreted_quantize_fp8,
    mixture,
    mxfp8_quantize,
    operand,
    round_fp4,
    round_fp8,
    stand_in,
    unswizzle,
)
from core_moe_flashinfer_trtllm import core_moe_runners

flashinfer = pytest.importorskip("flashinfer")
kernels = pytest.importorskip("core_moe_flashinfer_trtllm.kernels")
formats = pytest.importorskip("core_moe_flashinfer_trtllm.formats")
fused_moe = flashinfer.fused_moe

BACKEND, MXFP4_BACKEND, ROUTED_BACKEND = core_moe_runners()
WEIGHT_FORMATS = [UNQUANTIZED, FP8_BLOCK, FP8_TENSOR_STATIC, NVFP4]
E4M3 = torch.float8_e4m3fn
GROUPED = {"routing": "sigmoid_biased", "experts": 16, "groups": 4, "kept_groups": 2, "routed_scale": 2.5}


def need_of(weight_format, **changes):
    return moe_need(weight_format, device="sm100", dtype="bfloat16", **{"hidden": 768} | changes)


def routed(call, x, matrices, *rest, **biases):
    assert call.do_finalize and call.enable_pdl is False
    assert call.activation_type == fused_moe.ActivationType.Swiglu
    experts, topk_weights = unpacked(call, len(x)) if hasattr(call, "topk_ids") else from_logits(call, len(x))
    swiglu = [getattr(call, f"gemm1_{name}", None) for name in ("alpha", "beta", "clamp_limit")]
    factors(call, *(each for each in swiglu if each is not None))
    first = call.local_expert_offset
    return mixture(x, experts, topk_weights, first, matrices, *rest, swiglu=swiglu, **biases).bfloat16()


def unpacked(call, tokens):
    assert call.routing_method_type == fused_moe.RoutingMethodType.Renormalize
    assert (call.n_group, call.topk_group, getattr(call, "routing_bias", None)) == (1, 1, None)
    packed = operand(call.topk_ids, torch.int32, tokens, call.top_k)
    return packed >> 16, (packed << 16).view(torch.float32)


def from_logits(call, tokens):
    methods = fused_moe.RoutingMethodType
    routing = {
        methods.Default: "softmax",
        methods.Renormalize: "softmax_renormalized",
        methods.DeepSeekV3: "sigmoid_biased",
    }[call.routing_method_type]
    fields = {"routing": routing, "experts": call.num_experts, "top_k": call.top_k}
    bias = None
    if routing == "sigmoid_biased":
        fields |= {"groups": call.n_group, "kept_groups": call.topk_group, "routed_scale": call.routed_scaling_factor}
        bias = operand(call.routing_bias, torch.float32, call.num_experts)
        bias = bias.bfloat16().float() if call.n_group > 1 else bias
    logits = operand(call.routing_logits, torch.float32, tokens, call.num_experts)
    return eager.route(moe_need(UNQUANTIZED, **fields), logits, bias)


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
    x = operand(call.hidden_states, torch.bfloat16, len(call.hidden_states), hidden)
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


def microscaled_moe(call):
    """MXFP4 weights with MXFP8 activations, which the library's own reference functions decode."""
    from flashinfer.trace.templates.moe import _dequantize_fp4_hidden_states, _dequantize_fp4_tensor

    (tokens, hidden), inner, local = call.hidden_states.shape, call.intermediate_size, call.local_num_experts
    assert hidden % 256 == inner % 128 == 0
    assert call.output1_scale_scalar is call.output1_scale_gate_scalar is call.output2_scale_scalar is None

    def expanded(weights, scales, rows, columns):
        blocks = [unswizzle(each, rows, columns // 32) for each in operand(scales, E4M3, local, rows, columns // 32)]
        codes = operand(weights, torch.uint8, local, rows, columns // 2)
        return _dequantize_fp4_tensor(codes, torch.stack(blocks).view(torch.uint8), True)

    def bias(values, rows, gated):
        return None if values is None else unshuffle(operand(values, torch.float32, local, rows).T, gated).T

    up_gates = expanded(call.gemm1_weights, call.gemm1_weights_scale, 2 * inner, hidden)
    downs = expanded(call.gemm2_weights, call.gemm2_weights_scale, hidden, inner)
    scales = operand(call.hidden_states_scale, E4M3, tokens, hidden // 32).view(torch.uint8)
    x = _dequantize_fp4_hidden_states(operand(call.hidden_states, E4M3, tokens, hidden), scales, True)
    biases = bias(call.gemm1_bias, 2 * inner, True), bias(call.gemm2_bias, hidden, False)
    return [routed(call, x, unshuffled(up_gates, downs), biases=biases)]


def trtllm_fp4_block_scale_moe(call):
    if call.hidden_states.dtype == E4M3:
        return microscaled_moe(call)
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


def routed_form(emulation):
    """Return the stand-in for the function that takes routed tokens in place of logits."""
    renamed = partial(emulation)
    renamed.__name__ = emulation.__name__.replace("_moe", "_routed_moe")
    return renamed


@pytest.fixture(autouse=True)
def stand_ins(monkeypatch):
    for each in (fp4_quantize, mxfp8_quantize, block_scale_interleave):
        stand_in(monkeypatch, flashinfer, each)
    for each in (
        trtllm_bf16_moe,
        trtllm_fp8_block_scale_moe,
        trtllm_fp8_per_tensor_scale_moe,
        trtllm_fp4_block_scale_moe,
        *map(routed_form, (trtllm_bf16_moe, trtllm_fp8_block_scale_moe, trtllm_fp4_block_scale_moe)),
    ):
        stand_in(monkeypatch, fused_moe, each)
    if not ON_GPU:
        monkeypatch.setattr(formats, "quantize_fp8", interpreted_quantize_fp8)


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


GPT_OSS = {"hidden": 352, "intermediate": 160, "activation": "swiglu_oai", "swiglu_limit": 7.0, "bias": True}
DEEPSEEK_V4 = {"routed": True, "swiglu_limit": 10.0, "ep_size": 2}


@pytest.mark.parametrize("backend", [MXFP4_BACKEND, ROUTED_BACKEND], ids=lambda each: each.name)
@pytest.mark.parametrize("shape", [GPT_OSS, DEEPSEEK_V4, GROUPED], ids=["padded gpt-oss", "V4", "grouped"])
def test_mxfp4_experts_give_the_right_answer(backend, shape):
    case = uneven_case(backend, need_of(MXFP4, **shape))
    for tokens in (0, 1, 17):
        case.check(tokens)


@pytest.mark.parametrize("weight_format", [UNQUANTIZED, FP8_BLOCK, NVFP4])
@pytest.mark.parametrize(
    "shape",
    [GROUPED | {"routing": "softmax"}, GROUPED, DEEPSEEK_V4, {"activation": "swiglu_oai", "swiglu_limit": 7.0}],
    ids=["grouped softmax", "biased", "V4", "M3"],
)
def test_routed_tokens_give_the_right_answer(weight_format, shape):
    need = need_of(weight_format, **shape)
    offer = next(each for each in ROUTED_BACKEND.offers if not each.objections(need))
    if any(flashinfer.__version__ not in SpecifierSet(each.versions) for each in offer.requires):
        pytest.skip("this release has no clamp for the format")
    case = uneven_case(ROUTED_BACKEND, need)
    for tokens in (0, 1, 17):
        case.check(tokens)


def test_nvfp4_gate_and_up_are_clamped_at_the_limit_though_their_scales_differ(monkeypatch):
    """NVFP4's tolerance is too wide to show a clamp that is somewhat off, so the limits are read from the call."""
    calls = []
    monkeypatch.setattr(fused_moe, "trtllm_fp4_block_scale_routed_moe", lambda **call: calls.append(call) or [x])
    need, x = need_of(NVFP4, routed=True, swiglu_limit=10.0), torch.ones(1, 768, dtype=torch.bfloat16, device=DEVICE)
    weights, kernel = blank_experts(need), make_kernel(ROUTED_BACKEND, need)
    weights.gate_up.tensors["weight_scale_2"][:] = torch.tensor([0.5, 0.125]).repeat_interleave(128)[:, None]
    kernel.run_routed(kernel.prepare(weights), x, torch.tensor([[0, 1]]).to(DEVICE).int(), torch.ones(1, 2).to(DEVICE))
    (call,) = calls
    for factor in ("output1_scale_gate_scalar", "output1_scale_scalar"):
        assert (call["gemm1_clamp_limit"] * call[factor]).tolist() == [10] * 8
    up, gate = unshuffle(unswizzle(call["gemm1_weights_scale"][0], 256, 48).float(), True).chunk(2)
    assert (up.unique().tolist(), gate.unique().tolist()) == ([0.25], [1])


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


def test_warm_up_tunes_the_routed_function_too(monkeypatch):
    function = "trtllm_fp4_block_scale_routed_moe"
    tuned = autotuned_token_counts(monkeypatch, flashinfer.autotuner, fused_moe, function, "hidden_states")
    case = uneven_case(MXFP4_BACKEND, need_of(MXFP4, **DEEPSEEK_V4))
    case.run.func.__self__.warm_up(case.weights, [1, 16])
    assert tuned == [16, 1]


def blank_experts(need, bias=None):
    def stacked(rows, columns):
        tensors = {}
        for spec in installed_format(need.weight_format).tensors:
            dtype = torch_dtype(spec.dtype or need.dtype)
            tensors[spec.suffix] = torch.ones(need.experts, *spec.shape(rows, columns), device=DEVICE).to(dtype)
        return Weights(tensors, None, None)

    return ExpertWeights(stacked(2 * need.intermediate, need.hidden), stacked(need.hidden, need.intermediate), 0, bias)


@pytest.mark.parametrize("weight_format", [*WEIGHT_FORMATS, MXFP4])
def test_repacked_weights_are_not_kept_twice(weight_format):
    need = need_of(weight_format)
    weights = blank_experts(need)
    original = weakref.ref(weights.gate_up.tensors["weight"])
    prepared = make_kernel(MXFP4_BACKEND if weight_format == MXFP4 else BACKEND, need).prepare(weights)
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
