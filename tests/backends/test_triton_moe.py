"""The Triton MoE backend at published models' sizes, against a float32 formula."""

from dataclasses import replace

import pytest

from core.api import FP8_BLOCK, NVFP4, NVFP4_A16, UNQUANTIZED
from core.backends.triton import gemm
from core.backends.triton.gemm import layers
from core.testing.kernels import GPU_TOKEN_COUNTS, matrix_case, moe_need
from tests.support.formats import FORMATS

(BACKEND,) = gemm.core_moe_runners()
GROUPED = {"routing": "sigmoid_biased", "groups": 4, "kept_groups": 2, "routed_scale": 2.5}
DEEPSEEK = {"hidden": 7168, "intermediate": 256, "experts": 256, "top_k": 8} | GROUPED | {"groups": 8, "kept_groups": 4}
QWEN = {"hidden": 2048, "intermediate": 768, "experts": 128, "top_k": 8}
UNGATED = {"activation": "relu2", "gated": False}
NEMOTRON = {"hidden": 1024, "intermediate": 2688, "experts": 512, "top_k": 22, "routing": "sigmoid_biased"} | UNGATED
CLAMPED = {"activation": "swiglu_oai", "swiglu_limit": 7.0, "bias": True}
GPT_OSS = {"hidden": 2880, "intermediate": 2880, "experts": 32, "top_k": 4} | CLAMPED


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("weight_format", "sizes"),
    [
        *((name, QWEN) for name in FORMATS),
        (FP8_BLOCK, DEEPSEEK),
        (FP8_BLOCK, QWEN | {"device": "sm80"}),
        (NVFP4, NEMOTRON),
        (UNQUANTIZED, GPT_OSS),
        (FP8_BLOCK, QWEN | UNGATED | {"intermediate": 1856}),
    ],
)
def test_real_layers_at_every_size_and_in_a_graph(weight_format, sizes):
    case = matrix_case(BACKEND, moe_need(weight_format, **sizes))
    for tokens in GPU_TOKEN_COUNTS:
        case.check(tokens)
    for tokens in (1, 17):
        case.check(tokens, replay=True)


@pytest.mark.parametrize(
    ("weight_format", "activation", "gated"),
    [(UNQUANTIZED, "relu2", False), (NVFP4_A16, "relu2", False), (UNQUANTIZED, "silu", False), (NVFP4, "relu2", True)],
)
def test_experts_with_other_activations_or_no_gate(weight_format, activation, gated):
    """One token takes the GEMV kernel, if the format has one, and nine take the tiled GEMM."""
    sizes = {"hidden": 64, "intermediate": 48, "experts": 4}
    case = matrix_case(BACKEND, moe_need(weight_format, **sizes, activation=activation, gated=gated))
    for tokens in (1, 9):
        case.check(tokens)


@pytest.mark.parametrize("traits", [CLAMPED | {"ep_size": 2}, {"swiglu_limit": 10.0}, {"activation": "gelu_tanh"}])
def test_experts_with_clamps_biases_or_gelu(traits):
    case = matrix_case(BACKEND, moe_need(UNQUANTIZED, hidden=64, intermediate=48, experts=4, **traits))
    for tokens in (1, 9):
        case.check(tokens)


@pytest.mark.parametrize("ignored", [{"activation": "silu"}, {"swiglu_limit": 0.0}])
def test_a_kernel_that_ignores_part_of_the_activation_fails_its_check(ignored, monkeypatch):
    plan = layers._Matmuls.plan
    monkeypatch.setattr(
        layers._Matmuls, "plan", lambda self, work: plan(self, replace(work, **ignored) if work.gated else work)
    )
    case = matrix_case(BACKEND, moe_need(UNQUANTIZED, hidden=64, intermediate=48, experts=4, **CLAMPED))
    with pytest.raises(AssertionError):
        case.check(3)


def test_experts_that_the_model_routes_keep_its_weights():
    sizes = {"hidden": 64, "intermediate": 48, "experts": 4, "ep_size": 2}
    case = matrix_case(BACKEND, moe_need(UNQUANTIZED, **sizes, routing="softmax_renormalized", routed=True))
    for tokens in (1, 9):
        case.check(tokens)


def launch_every_variant(architecture):
    for weight_format in (UNQUANTIZED, FP8_BLOCK, NVFP4):
        sizes = {"hidden": 1024, "intermediate": 512, "experts": 2}
        case = matrix_case(BACKEND, moe_need(weight_format, **sizes, device=architecture, dtype="bfloat16"))
        for tokens in (17, 1031):
            case.run(*case.inputs(tokens))
    for traits in (UNGATED, CLAMPED):
        case = matrix_case(BACKEND, moe_need(UNQUANTIZED, **sizes, **traits, device=architecture, dtype="bfloat16"))
        for tokens in (1, 17):
            case.run(*case.inputs(tokens))
