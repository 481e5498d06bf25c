"""Which MoE layers the backend offers, and how it words a refusal."""

import pytest
from packaging.specifiers import SpecifierSet

from core.api import FP8_BLOCK, FP8_CHANNEL, FP8_TENSOR_STATIC, NVFP4, UNQUANTIZED, MoENeed
from core_moe_flashinfer_trtllm import core_moe_runners

BACKEND, *_ = core_moe_runners()
DEEPSEEK = {"hidden": 7168, "experts": 256, "top_k": 8, "routing": "sigmoid_biased", "groups": 8, "kept_groups": 4}
UNGROUPED = {"groups": 1, "kept_groups": 1}
QWEN = {"hidden": 2048, "intermediate": 768, "experts": 128, "routing": "softmax_renormalized", **UNGROUPED}


def objections(weight_format, **changes):
    fields = {"device": "sm100", "dtype": "bfloat16", "intermediate": 256, **DEEPSEEK} | changes
    need = MoENeed(weight_format=weight_format, **fields)
    return "; ".join(map(str, min((offer.objections(need) for offer in BACKEND.offers), key=_distance)))


def _distance(reasons):
    return "weight format" in str(list(map(str, reasons))), len(reasons)


@pytest.mark.parametrize("weight_format", [UNQUANTIZED, FP8_BLOCK, FP8_TENSOR_STATIC, NVFP4])
@pytest.mark.parametrize(
    "model",
    [
        pytest.param({}, id="DeepSeek V3 at TP 8"),
        pytest.param({"intermediate": 128}, id="DeepSeek V3 at TP 16"),
        pytest.param({"intermediate": 2048, "ep_size": 8, "device": "sm103"}, id="DeepSeek V3 at EP 8"),
        pytest.param({"experts": 384, **UNGROUPED}, id="Kimi-K2"),
        pytest.param(QWEN, id="Qwen3-30B-A3B"),
        pytest.param(QWEN | {"hidden": 4096, "intermediate": 384}, id="Qwen3-235B-A22B at TP 4"),
    ],
)
def test_published_models_fit(weight_format, model):
    assert not objections(weight_format, **model)


@pytest.mark.parametrize(
    ("weight_format", "changes", "reason"),
    [
        (NVFP4, {"device": "sm90"}, "device sm90 (it takes sm100, sm103)"),
        (NVFP4, {"device": "sm120"}, "device sm120"),
        (NVFP4, {"intermediate": 96}, "multiples of 64"),
        (FP8_CHANNEL, {}, "weight format fp8_channel"),
        (UNQUANTIZED, {"dtype": "float16"}, "dtype float16"),
        (UNQUANTIZED, {"intermediate": 192}, "multiples of 128"),
        (UNQUANTIZED, {"routing": "softmax"}, "no expert groups with softmax routing"),
        (UNQUANTIZED, {"routing": "softmax", "experts": 512, **UNGROUPED}, "at most 256 experts"),
        (UNQUANTIZED, {"groups": 4}, "2 to 32 experts, not 256 experts in 4 groups"),
        (UNQUANTIZED, {"groups": 16}, "groups 16"),
        (UNQUANTIZED, {"kept_groups": 5}, "kept groups 5"),
        (UNQUANTIZED, {"top_k": 9}, "at most 8"),
        (FP8_BLOCK, {"experts": 384, "top_k": 9, **UNGROUPED}, "at most 8"),
        (FP8_BLOCK, {"experts": 512, "top_k": 23, **UNGROUPED}, "at most 22"),
        (FP8_BLOCK, {"experts": 16}, "at most 7"),
        (FP8_BLOCK, QWEN | {"experts": 62}, "multiples of 4"),
    ],
)
def test_a_refusal_names_the_limit(weight_format, changes, reason):
    assert reason in objections(weight_format, **changes)


def test_the_quantizer_overrun_is_declared_for_its_releases_and_format():
    (defect,) = [each for each in BACKEND.defects if "fp4_quantize" in each.summary]
    releases = ["0.6.1", "0.6.2", "0.6.6", defect.fixed_in, "0.6.12"]
    assert list(SpecifierSet(defect.library.versions).filter(releases)) == ["0.6.2", "0.6.6"]
    assert defect.traits == {"weight_format": NVFP4}
