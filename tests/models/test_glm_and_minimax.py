"""Tests what is particular to GLM-4.5 and MiniMax-M2: their configs, their exports and their published sizes."""

import pytest

from core.testing.models import (
    FAMILIES,
    QUANTIZED,
    assert_matches,
    edit_config,
    greedy,
    random_prompt,
    ranks,
    write_checkpoint,
    write_quantized,
)
from tests.planning.conftest import core, model, plan  # noqa: F401
from tests.planning.support import FP8, NVFP4

HEADS = {"num_key_value_heads": 8, "head_dim": 128, "num_experts_per_tok": 8, "max_position_embeddings": 131072}
GLM = HEADS | {
    "architectures": ["Glm4MoeForCausalLM"],
    "vocab_size": 151552,
    "num_hidden_layers": 92,
    "hidden_size": 5120,
    "num_attention_heads": 96,
    "intermediate_size": 12288,
    "first_k_dense_replace": 3,
    "n_routed_experts": 160,
    "moe_intermediate_size": 1536,
    "num_nextn_predict_layers": 1,
}
AIR = GLM | {"num_hidden_layers": 46, "hidden_size": 4096, "intermediate_size": 10944, "first_k_dense_replace": 1}
AIR |= {"n_routed_experts": 128, "moe_intermediate_size": 1408}
MINIMAX = HEADS | {
    "architectures": ["MiniMaxM2ForCausalLM"],
    "vocab_size": 200064,
    "num_hidden_layers": 62,
    "hidden_size": 3072,
    "num_attention_heads": 48,
    "intermediate_size": 1536,
    "num_local_experts": 256,
    "rotary_dim": 64,
}
CHANNEL = {"quantization_config": QUANTIZED["compressed-channel"].config}
MTP = "--speculative-algorithm EAGLE --speculative-num-steps 3"


def check(folder, oracle, **flags):
    prompt = random_prompt(19)
    (output,) = ranks.generate(ranks.plan_for(folder, **flags), [prompt], greedy(2, prompt_logprobs_from=0))
    assert_matches(oracle, prompt, output)


def test_minimax_with_the_rotary_dim_of_the_published_configs(tmp_path):
    config = {key: value for key, value in FAMILIES["minimax-m2"].items() if key != "partial_rotary_factor"}
    check(tmp_path, write_checkpoint(tmp_path, config, rotary_dim=8))


def test_the_norm_across_heads_spans_only_a_dp_attention_group(tiny):
    check(*tiny("minimax-m2"), tp_size=4, attn_dp_size=2, ep_size=2)


@pytest.mark.parametrize(
    ("family", "export"),
    [
        ("glm-4.5", "compressed-channel"),
        ("minimax-m2", "deepseek-fp8-block"),
        pytest.param("glm-4.5", "deepseek-fp8-block", marks=pytest.mark.slow),
        pytest.param("glm-4.5", "qwen3-moe-nvfp4-in-config", marks=pytest.mark.slow),
        pytest.param("minimax-m2", "compressed-channel", marks=pytest.mark.slow),
        pytest.param("minimax-m2", "deepseek-nvfp4-with-bf16-layers", marks=pytest.mark.slow),
    ],
)
def test_quantized_exports_on_two_ranks(family, export, tmp_path):
    sizes = dict.fromkeys(["hidden_size", "intermediate_size", "moe_intermediate_size"], 256)
    sizes |= {"head_dim": 128, "num_attention_heads": 4, "num_hidden_layers": 2}
    check(tmp_path, write_quantized(tmp_path, QUANTIZED[export]._replace(family=family, sizes=sizes)), tp_size=2)


@pytest.mark.parametrize(
    ("config", "exported", "flags"),
    [
        (GLM, None, f"--tp 8 {MTP}"),
        (GLM | CHANNEL, None, f"--tp 8 {MTP} --kv-cache-dtype fp8_e4m3"),
        (GLM | FP8, None, "--tp 4"),
        (GLM, NVFP4, "--tp 4"),
        (AIR | CHANNEL, None, f"--tp 2 {MTP}"),
        (MINIMAX, None, "--tp 8"),
        (MINIMAX | FP8, None, "--tp 8 --ep 8"),
        (MINIMAX | CHANNEL, None, "--tp 4"),
        (MINIMAX, NVFP4, "--tp 2"),
    ],
)
def test_published_sizes_get_fast_kernels(config, exported, flags, model, plan):  # noqa: F811
    report = plan(model(config, exported), "--gpu h200", flags)
    assert "torch" not in report.backends("attention") | report.backends("moe")
    assert all(each["backend"] != "torch" or each["weight_format"] == "unquantized" for each in report.json["bindings"])


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (GLM | {"norm_topk_prob": False}, "norm_topk_prob is False; Glm4MoeForCausalLM is supported only with True"),
        (GLM | {"n_group": 7}, "n_group is 7, which does not divide 160 experts"),
        (GLM | {"topk_group": 2}, "topk_group is 2, of 1 groups"),
        (GLM | {"partial_rotary_factor": 0.2}, "partial_rotary_factor is 0.2, so RoPE would turn 25 of 128 values"),
        (GLM | {"rope_parameters": {"partial_rotary_factor": 2}}, "rope_parameters.partial_rotary_factor is 2.0"),
        (MINIMAX | {"rotary_dim": 63}, "rotary_dim is 63; it must be even"),
        (MINIMAX | {"qk_norm_type": "per_head"}, "qk_norm_type is 'per_head'"),
        (MINIMAX | {"shared_intermediate_size": 64}, "shared_intermediate_size is 64"),
    ],
)
def test_a_config_that_would_be_served_wrongly_is_refused(config, cause, model, plan):  # noqa: F811
    assert cause in plan(model(config), "--gpu h200 --tp 8").refusal


@pytest.mark.parametrize(
    ("override", "rotary_dim"),
    [({"rope_scaling": {"rope_type": "linear", "factor": 2.0}}, 8), ({"partial_rotary_factor": 0.75}, 24)],
)
def test_an_override_in_the_old_spelling_meets_a_saved_partial_rotary_factor(override, rotary_dim, tiny, tmp_path):
    tiny("glm-4.5")[1].save_pretrained(tmp_path)
    edit_config(tmp_path, partial_rotary_factor=None)
    assert ranks.plan_for(tmp_path, json_model_override_args=override).model.attentions[0].rotary_dim == rotary_dim
