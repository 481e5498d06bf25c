"""The configs of the tiny DeepSeek, GLM and Kimi models that `core verify` and the tests compare with transformers."""

from typing import Any

from core.models.deepseek.shape import KIMI

DEEPSEEK: dict[str, Any] = {
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
    "num_key_value_heads": 4,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
    "moe_intermediate_size": 32,
    "n_routed_experts": 16,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
    "rms_norm_eps": 1e-2,
    "rope_scaling": {
        "type": "yarn",
        "factor": 4,
        "beta_fast": 32,
        "beta_slow": 1,
        "mscale": 0.707,
        "mscale_all_dim": 0.707,
        "original_max_position_embeddings": 64,
    },
}
DEEPSEEK_V2: dict[str, Any] = DEEPSEEK | {
    "model_type": "deepseek_v2",
    "scoring_func": "softmax",
    "norm_topk_prob": False,
}
DEEPSEEK_V3: dict[str, Any] = DEEPSEEK | {"model_type": "deepseek_v3", "q_lora_rank": 48, "n_shared_experts": 1}
# With fewer index heads, the ReLU often leaves scores that tie at zero.
INDEXER: dict[str, Any] = {"index_topk": 12, "index_n_heads": 32, "index_head_dim": 32}
TINY_CONFIGS: dict[str, dict[str, Any]] = {
    "deepseek-v2-lite": DEEPSEEK_V2 | {"q_lora_rank": None, "topk_method": "greedy", "n_shared_experts": 2},
    "deepseek-v2": DEEPSEEK_V2 | {"q_lora_rank": 48, "topk_method": "group_limited_greedy", "n_shared_experts": 2},
    "deepseek-v3": DEEPSEEK_V3,
    "deepseek-v3.2": DEEPSEEK_V3 | INDEXER | {"model_type": "deepseek_v32"},
    "kimi-k2": DEEPSEEK_V3 | {"n_routed_experts": 12, "n_group": 1, "topk_group": 1},
}

# As in the published models, the unrotated part of a head is no power of two, and values are wider than it.
GLM: dict[str, Any] = DEEPSEEK_V3 | {
    "qk_nope_head_dim": 48,
    "v_head_dim": 64,
    "n_group": 1,
    "topk_group": 1,
    "rope_scaling": None,
    "rope_theta": 300.0,
}
GLM_5: dict[str, Any] = GLM | INDEXER | {"model_type": "glm_moe_dsa"}
GLM_CONFIGS: dict[str, dict[str, Any]] = {
    "glm-4.7-flash": GLM | {"model_type": "glm4_moe_lite", "num_attention_heads": 12, "num_key_value_heads": 12},
    # Layers 0 and 2 have indexers. GLM-5 and 5.1 differ only in having one in every layer.
    "glm-5.2": GLM_5 | {"num_hidden_layers": 4, "index_topk_freq": 2, "index_skip_topk_offset": 1},
}
KIMI_CONFIGS: dict[str, dict[str, Any]] = {
    "kimi-k2.5": {
        "model_type": "kimi_k25",
        "architectures": list(KIMI),
        "text_config": TINY_CONFIGS["kimi-k2"] | {"model_type": "kimi_k2"},
        "vision_config": {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
        | {"pos_emb_height": 4, "pos_emb_width": 4, "patch_size": 2},
        "projection_hidden_size": 16,
        "tie_word_embeddings": False,
    }
}
