"""Planning DeepSeek-V4 at its published sizes, and the configs that are refused."""

import json

import pytest

from core.planning.explain.planner import run_planner
from core.planning.inputs.plugins.registry import discover
from core.planning.settings import make_settings

FLASH = {
    "architectures": ["DeepseekV4ForCausalLM"],
    "torch_dtype": "bfloat16",
    "vocab_size": 129280,
    "hidden_size": 4096,
    "num_hidden_layers": 43,
    "num_nextn_predict_layers": 1,
    "compress_ratios": [0, 0, *[4, 128] * 20, 4, 0],
    "num_attention_heads": 64,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "q_lora_rank": 1024,
    "o_groups": 8,
    "o_lora_rank": 1024,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "n_routed_experts": 256,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 2048,
    "max_position_embeddings": 2**20,
    "expert_dtype": "fp4",
    "quantization_config": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
}
PRO = FLASH | {
    "hidden_size": 7168,
    "num_hidden_layers": 61,
    "compress_ratios": [128, 128, *[4, 128] * 29, 4, 0],
    "num_attention_heads": 128,
    "q_lora_rank": 1536,
    "o_groups": 16,
    "index_topk": 1024,
    "n_routed_experts": 384,
    "moe_intermediate_size": 3072,
}


@pytest.fixture
def plan(tmp_path):
    def make(config, **flags):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return run_planner(
            make_settings({"model_path": str(tmp_path), "gpu": "h200"} | flags, {}), discover(), to_serve=False
        )

    return make


@pytest.mark.parametrize(("config", "ranks", "billions"), [(FLASH, 4, 284), (PRO, 8, 1570)], ids=["flash", "pro"])
def test_the_published_models_plan_with_graphs_and_mtp(plan, config, ranks, billions):
    pytest.importorskip("core_spec_eagle")
    planned = plan(config, tp_size=ranks, speculative_algorithm="EAGLE").plan
    assert planned.graph_batch_sizes and planned.draft.model.hidden_size == 4 * config["hidden_size"]
    assert {each.need.weight_format for each in planned.bindings if each.kind == "moe"} == {"mxfp4"}
    experts = sum(each.rows * each.columns * each.experts for site in planned.model.experts for each in site.matrices)
    assert ranks * experts / 1e9 == pytest.approx(billions, rel=0.03)


@pytest.mark.parametrize(
    ("changes", "flags", "cause"),
    [
        (
            {},
            {"tp_size": 16, "nnodes": 2, "dist_init_addr": "127.0.0.1:5000"},
            "8 groups of layers.42.attn.wo_a do not divide",
        ),
        ({"dspark_block_size": 7}, {"speculative_algorithm": "EAGLE"}, "DSpark is not supported"),
        ({"scoring_func": "sigmoid"}, {}, "scoring_func is 'sigmoid'"),
        ({"compress_ratios": [0, 4]}, {}, "compress_ratios has 2 entries for 43 layers"),
        ({"compress_ratios": [2] * 43}, {}, "compress_ratios is"),
        ({"o_groups": 7}, {}, "does not divide 64 heads"),
        ({"qk_rope_head_dim": 256}, {}, "qk_rope_head_dim has RoPE turn 256 values"),
    ],
)
def test_what_cannot_be_served_is_refused_with_its_cause(plan, changes, flags, cause):
    assert cause in "\n".join(each.message for each in plan(FLASH | changes, **{"tp_size": 4} | flags).problems)
