"""The config of the tiny DeepSeek-V4 that `core verify` and the tests compare with transformers."""

from typing import Any

TINY: dict[str, Any] = {
    "model_type": "deepseek_v4",
    "num_hidden_layers": 4,
    "compress_ratios": [0, 4, 128, 4],
    "compress_rate_hca": 16,
    "num_hash_layers": 1,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "qk_rope_head_dim": 16,
    "q_lora_rank": 32,
    "o_groups": 2,
    "o_lora_rank": 16,
    "sliding_window": 8,
    "index_n_heads": 32,  # With fewer heads, the ReLU often leaves scores that tie at zero.
    "index_head_dim": 32,
    "index_topk": 4,
    "moe_intermediate_size": 32,
    "intermediate_size": 32,  # To transformers, this is another name of the same field.
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "swiglu_limit": 1.0,  # Low enough for random weights to reach it.
    "rms_norm_eps": 1e-2,
    "hc_eps": 1e-2,
    "rope_theta": 100.0,
    "compress_rope_theta": 1000.0,
    "rope_scaling": {"type": "yarn", "factor": 4, "original_max_position_embeddings": 64},
}
TINY_CONFIGS = {"deepseek-v4": TINY}
