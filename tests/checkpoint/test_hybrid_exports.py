"""Tests the hybrid families in the quantized formats that they are published in."""

import json

import pytest

from core.testing.models import assert_matches, greedy, random_prompt, ranks
from core.testing.models.quantized import (
    BLOCK_SIZES,
    FP8_BLOCKS,
    QuantizedExport,
    encode_nvfp4,
    encode_nvfp4_a16,
    fp8_encoder,
    write_quantized,
)

slow = pytest.mark.slow


def mixed_precision(layers):
    """Return ModelOpt's config for mixed precision, given the modules of each algorithm."""
    listed = {module: {"quant_algo": algorithm} for algorithm, modules in layers.items() for module in modules}
    return {"quant_algo": "MIXED_PRECISION", "quantized_layers": listed, "exclude_modules": ["mtp*"]}


QWEN_LAYER = "model.language_model.layers"
QWEN_MIXED = {
    "FP8": [f"{QWEN_LAYER}.0.self_attn.{name}_proj" for name in "qkvo"]
    + [f"{QWEN_LAYER}.1.linear_attn.{name}" for name in ("in_proj_qkv", "in_proj_z", "out_proj")],
    "W4A16_NVFP4": ["lm_head"]
    + [f"{QWEN_LAYER}.{n}.mlp.{name}_proj" for n in range(2) for name in ("gate", "up", "down")],
}
NEMOTRON_MIXED = {
    "FP8": [f"backbone.layers.0.mixer.{name}_proj" for name in ("in", "out")]
    + [f"backbone.layers.2.mixer.shared_experts.{name}_proj" for name in ("up", "down")],
    "NVFP4": ["backbone.layers.2.mixer.experts"],
}
WIDE = BLOCK_SIZES | {"head_dim": 128, "linear_key_head_dim": 128, "linear_value_head_dim": 64}
WIDE |= {"moe_intermediate_size": 256, "shared_expert_intermediate_size": 256, "num_experts": 4}
EXPORTS = {
    "qwen3.5-moe-fp8-block": QuantizedExport("qwen3.5-moe", WIDE, fp8_encoder("block", "weight_scale_inv"), FP8_BLOCKS),
    "qwen3-next-fp8-block": QuantizedExport(
        "qwen3-next",
        WIDE | {"num_hidden_layers": 2},
        fp8_encoder("block", "weight_scale_inv"),
        FP8_BLOCKS,
    ),
    "qwen3.5-moe-nvfp4": QuantizedExport(
        "qwen3.5-moe-with-tower",
        {},
        encode_nvfp4,
        {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["*_attn*", "*.mlp.shared_expert.*"]},
        ("_attn", "shared_expert"),
    ),
    "qwen3.6-mixed": QuantizedExport(
        "qwen3.5-with-tower",
        {"tie_word_embeddings": False},
        fp8_encoder("tensor", static=True),
        mixed_precision(QWEN_MIXED),
        mixed=dict.fromkeys([*(f"{QWEN_LAYER}.{n}.mlp." for n in range(2)), "lm_head"], encode_nvfp4_a16),
    ),
    "nemotron-nvfp4": QuantizedExport(
        "nemotron-3-nano", {}, encode_nvfp4, {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": ["lm_head"]}
    ),
    "nemotron-mixed": QuantizedExport(
        "nemotron-3-super",
        {},
        fp8_encoder("tensor", static=True),
        mixed_precision(NEMOTRON_MIXED),
        ("layers.1.", "latent"),
        {".experts.": encode_nvfp4},
    ),
}


@pytest.mark.parametrize(
    ("export", "formats"),
    [
        ("qwen3.6-mixed", {"fp8_tensor_static", "nvfp4_a16"}),
        ("nemotron-mixed", {"fp8_tensor_static", "nvfp4"}),
        pytest.param("qwen3.5-moe-nvfp4", {"nvfp4"}, marks=slow),
        pytest.param("qwen3.5-moe-fp8-block", {"fp8_block"}, marks=slow),
        pytest.param("qwen3-next-fp8-block", {"fp8_block"}, marks=slow),
        pytest.param("nemotron-nvfp4", {"nvfp4"}, marks=slow),
    ],
)
def test_an_export_matches_transformers_on_two_ranks(export, formats, tmp_path):
    oracle, prompt = write_quantized(tmp_path, EXPORTS[export]), random_prompt(19)
    plan = ranks.plan_for(tmp_path, tp_size=2, dtype="float32")
    assert set(plan.weights.formats) == {"unquantized", *formats}
    assert_matches(oracle, prompt, *ranks.generate(plan, [prompt], greedy(2, prompt_logprobs_from=0)))


def test_mixed_precision_is_read_from_the_config_alone_and_an_unknown_algorithm_is_refused(tmp_path):
    write_quantized(tmp_path, EXPORTS["qwen3.6-mixed"])
    with_files = ranks.plan_for(tmp_path).weights.site_formats
    (tmp_path / "model.safetensors").unlink()
    assert ranks.plan_for(tmp_path, load_format="dummy").weights.site_formats == with_files
    assert with_files["lm_head"] == "nvfp4_a16"

    exported = json.loads((path := tmp_path / "hf_quant_config.json").read_text())
    exported["quantization"]["quantized_layers"]["lm_head"] = {"quant_algo": "INT3"}
    path.write_text(json.dumps(exported))
    with pytest.raises(AssertionError, match=r"quant_algo\s+INT3"):
        ranks.plan_for(tmp_path, load_format="dummy")
