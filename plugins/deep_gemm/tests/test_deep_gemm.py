"""Both backends against the formula: through the library's Python package on a CPU, and its kernels on a GPU."""

import sys
from unittest.mock import MagicMock

import pytest
import torch

from core.api import FP8_BLOCK, ExpertWeights, QuantizedInput, Weights
from core.testing.kernels import (
    GPU_TOKEN_COUNTS,
    assert_compiles,
    check_quantized_input,
    linear_need,
    make_kernel,
    matrix_case,
    moe_need,
)
from core_deep_gemm import core_moe_runners, core_quant_methods

(LINEAR,), (MOE,) = core_quant_methods(), core_moe_runners()
DEEPSEEK_ROUTING = {"routing": "sigmoid_biased", "groups": 4, "kept_groups": 2, "routed_scale": 2.5}
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter computes on the padding's NaNs.


def linear(rows, columns, **changes):
    case = matrix_case(LINEAR, linear_need(FP8_BLOCK, rows, columns, dtype="bfloat16", **changes))
    return case.run.func.__self__, case


def experts(**changes):
    case = matrix_case(MOE, moe_need(FP8_BLOCK, dtype="bfloat16", **changes))
    return case.run.func.__self__, case


@pytest.mark.parametrize(("rows", "columns", "bias"), [(256, 384, False), (192, 128, True)], ids=["whole", "partial"])
def test_linears_match_the_formula(library, rows, columns, bias):
    kernel, case = linear(rows, columns, bias=bias)
    for tokens in (0, 1, 17):
        case.check(tokens)
    case.check(3, replay=True)
    for tokens in (5, 70, 515):
        check_quantized_input(kernel, case, LINEAR.offers[0].takes, tokens)


def test_warm_up_compiles_all_that_a_linear_layer_ever_runs(library, monkeypatch):
    def unwritten(x, pad_to):
        empty = QuantizedInput.empty(x, *x.shape, "fp8_column_major")
        return empty.values, empty.scales.T

    kernel, case = linear(128, 128)
    monkeypatch.setattr("core.api.kernels.block_fp8.quantize_fp8", unwritten)  # It is slow in the interpreter.
    kernel.warm_up(case.weights, [1, 2, 64, 65, 513])
    compiled = set(library.kernels)
    for tokens in (*range(1, 700, 137), kernel.context.max_tokens):
        assert len(case.run(*case.inputs(tokens))) == tokens
    assert library.kernels == compiled and len(compiled) == 3


@pytest.mark.parametrize(
    "changes",
    [
        {"hidden": 384, "intermediate": 256, "experts": 5, "top_k": 3},
        {"ep_size": 2, **DEEPSEEK_ROUTING},
        {"routed": True, "activation": "swiglu_oai", "swiglu_limit": 7.0},
    ],
    ids=["plain", "expert parallel", "routed and clamped"],
)
def test_experts_match_the_formula_on_two_kernels(library, changes):
    kernel, case = experts(**changes)
    kernel.warm_up(case.weights, [1])
    compiled = set(library.kernels)
    for tokens in (0, 5):
        case.check(tokens)
    assert library.kernels == compiled and len(compiled) == 2


def test_experts_with_more_than_a_tile_of_tokens_or_with_none(library):
    _, case = experts(hidden=128, experts=3, top_k=1)
    x, logits = case.inputs(130)
    logits[:-1, 0], logits[-1, 2] = 9, 9
    case.check_on([x, logits])


def test_a_graph_follows_the_routing(library):
    experts(experts=2, top_k=1)[1].check(3, replay=True)


def launch_every_kernel(architecture):
    sys.modules["deep_gemm"] = MagicMock()
    for hidden, intermediate, count, top_k in [(2048, 768, 128, 8), (384, 128, 1, 1)]:
        sizes = {"hidden": hidden, "intermediate": intermediate, "experts": count, "top_k": top_k}
        kernel = make_kernel(MOE, moe_need(FP8_BLOCK, device=architecture, dtype="bfloat16", **sizes))
        unused = (
            Weights({"weight": torch.empty(1, rows, 1), "weight_scale": torch.empty(1, 1, 1)}, None, None)
            for rows in (2 * intermediate, hidden)
        )
        kernel.warm_up(kernel.prepare(ExpertWeights(*unused, 0, None)), [1])


def test_the_triton_kernels_compile():
    assert_compiles(launch_every_kernel, "sm90")


@pytest.mark.gpu
def test_the_real_linear_kernel_at_every_size_and_in_a_graph():
    pytest.importorskip("deep_gemm")
    kernel, case = linear(4096, 4096, bias=True)
    for tokens in (*GPU_TOKEN_COUNTS, 300):
        case.check(tokens)
        check_quantized_input(kernel, case, LINEAR.offers[0].takes, tokens, replay=True)


@pytest.mark.gpu
@pytest.mark.parametrize("ep_size", [1, 2])
def test_the_real_experts_at_every_size_and_in_a_graph(ep_size):
    pytest.importorskip("deep_gemm")
    _, case = experts(hidden=2048, intermediate=768, experts=128 * ep_size, top_k=8, ep_size=ep_size)
    for tokens in GPU_TOKEN_COUNTS:
        case.check(tokens)
    case.check(1031, replay=True)
