"""The `cutlass` backend on sgl_kernel's grouped GEMM: against stand-ins on a CPU, and the real kernels on a GPU."""

import pytest
import torch
from packaging.specifiers import SpecifierSet
from torch.nn.functional import silu

from core.api import FP8_BLOCK, UNQUANTIZED
from core.testing.kernels import ARCHITECTURE, GPU_TOKEN_COUNTS, moe_need, offer_for, uneven_case
from core.testing.libraries import (
    block_scaled_mm,
    import_without_init,
    operand,
    sgl_per_token_group_quant_8bit,
    stand_in_package,
)
from core_moe_cutlass import core_moe_runners

BACKEND, _ = core_moe_runners()
OFFER = BACKEND.offers[0]
DEEPSEEK = {"experts": 256, "top_k": 8, "routing": "sigmoid_biased", "groups": 8, "kept_groups": 4, "routed_scale": 2.5}


def prepare_moe_input(call):
    experts = operand(call.topk_ids, torch.int32, *call.topk_ids.shape).flatten()
    counts, order = experts.bincount(minlength=call.num_experts), experts.argsort()
    call.expert_offsets[0], call.expert_offsets[1:] = 0, counts.cumsum(0)
    call.problem_sizes1[:] = torch.tensor([[count, 2 * call.n, call.k] for count in counts])
    call.problem_sizes2[:] = torch.tensor([[count, call.k, call.n] for count in counts])
    call.input_permutation[:], call.output_permutation[:] = order // call.topk_ids.shape[1], order.argsort()


def shuffle_rows(call):
    rows = call.input_tensor.view(torch.uint8)[call.dst2src_map]
    return rows.view(torch.float8_e4m3fn).view(call.output_tensor_shape)


def fp8_blockwise_scaled_grouped_mm(call):
    assert call.scales_a.is_contiguous()
    for expert, (start, (count, n, k)) in enumerate(zip(call.expert_offsets, call.problem_sizes, strict=True)):
        assert (call.stride_a[expert], call.stride_b[expert], call.stride_c[expert]) == (k, k, n)
        rows = slice(start, start + count)
        call.output[rows] = block_scaled_mm(call.a[rows], call.scales_a[rows], call.b[expert], call.scales_b[expert])


def silu_and_mul(call):
    gate, up = call.input.chunk(2, dim=1)
    return silu(gate) * up


def apply_shuffle_mul_sum(call):
    assert call.factors.dtype == call.output.dtype
    chosen = call.input[call.permutation].unflatten(0, call.factors.shape).float()
    call.output[:] = (chosen * call.factors[..., None]).sum(1)


STAND_INS = {
    "gemm": [sgl_per_token_group_quant_8bit, shuffle_rows],
    "moe": [prepare_moe_input, fp8_blockwise_scaled_grouped_mm, apply_shuffle_mul_sum],
    "elementwise": [silu_and_mul],
}


@pytest.mark.parametrize("device", ["sm90", "sm100"])
@pytest.mark.parametrize(("intermediate", "ep_size"), [(128, 1), (256, 1), (2048, 8)])
def test_deepseek_fits(device, intermediate, ep_size):
    sizes = {"hidden": 7168, "intermediate": intermediate, "ep_size": ep_size}
    assert offer_for(BACKEND, moe_need(FP8_BLOCK, device=device, **sizes, **DEEPSEEK))


@pytest.mark.parametrize(
    "change",
    [{"device": "sm89"}, {"device": "sm120"}, {"weight_format": UNQUANTIZED}, {"intermediate": 192}, {"experts": 2048}],
    ids=str,
)
def test_a_refusal_names_the_trait(change):
    need = moe_need(**{"weight_format": FP8_BLOCK, "device": "sm90"} | change)
    assert [mismatch.trait for mismatch in OFFER.objections(need)] == list(change)


@pytest.mark.parametrize("shape", [{}, {"experts": 18, "top_k": 3, "ep_size": 2}], ids=["one rank", "two ranks"])
def test_calls_fit_the_library_and_match_the_formula(monkeypatch, shape):
    library = stand_in_package(monkeypatch, "sgl_kernel", STAND_INS)
    monkeypatch.setattr("core_moe_cutlass.grouped.sgl_kernel", library)
    version = import_without_init(monkeypatch, "sgl_kernel.version").__version__
    assert version in SpecifierSet(BACKEND.requires[0].versions)
    case = uneven_case(BACKEND, moe_need(FP8_BLOCK, hidden=384, **shape))
    for tokens in (0, 1, 17):
        case.check(tokens)


@pytest.mark.gpu
@pytest.mark.skipif(ARCHITECTURE not in ("sm90", "sm100"), reason="not offered on this GPU")
@pytest.mark.parametrize(
    "shape",
    [
        {"hidden": 7168, "intermediate": 256, **DEEPSEEK},
        {"hidden": 384, "intermediate": 128, "dtype": "float16", "routing": "softmax"},
        {"hidden": 1024, "intermediate": 384, "experts": 18, "top_k": 3, "ep_size": 2},
    ],
    ids=["DeepSeek", "narrow", "two ranks"],
)
def test_experts_match_the_formula(shape):
    pytest.importorskip("sgl_kernel")
    case = uneven_case(BACKEND, moe_need(FP8_BLOCK, **shape))
    for tokens in GPU_TOKEN_COUNTS:
        case.check(tokens)
    for tokens in (17, 1031):
        case.check(tokens, replay=True)
