"""A tiny config for each family of models that core runs."""

from typing import Any

Config = dict[str, Any]

VOCAB = 260
EOS = 256
COMMON: Config = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "eos_token_id": EOS,
}
LLAMA3_ROPE: Config = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
DEEPSEEK: Config = {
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
DEEPSEEK_V2: Config = DEEPSEEK | {"model_type": "deepseek_v2", "scoring_func": "softmax", "norm_topk_prob": False}
DEEPSEEK_V3: Config = DEEPSEEK | {"model_type": "deepseek_v3", "q_lora_rank": 48, "n_shared_experts": 1}
# With fewer index heads, the ReLU often leaves scores that tie at zero.
INDEXER: Config = {"index_topk": 12, "index_n_heads": 32, "index_head_dim": 32}
QWEN3_MOE: Config = {"model_type": "qwen3_moe", "head_dim": 32, "num_experts": 8, "num_experts_per_tok": 3}
GEMMA: Config = {
    "head_dim": 24,
    "sliding_window": 7,
    "rope_local_base_freq": 50.0,
    "rope_theta": 900.0,
    "rms_norm_eps": 1e-2,
}
GEMMA3: Config = GEMMA | {
    "model_type": "gemma3_text",
    "num_hidden_layers": 3,
    "sliding_window_pattern": 2,
    "query_pre_attn_scalar": 17,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
GEMMA3N: Config = GEMMA | {
    "model_type": "gemma3n_text",
    "num_hidden_layers": 5,
    "layer_types": [f"{kind}_attention" for kind in ("sliding", "full", "sliding", "sliding", "full")],
    "num_kv_shared_layers": 2,
    "intermediate_size": [96, 64, 96, 96, 32],
    "activation_sparsity_pattern": [0.9, 0.6, 0.0, 0.0, 0.0],
    "final_logit_softcapping": 3.0,
    "hidden_size_per_layer_input": 16,
    "vocab_size_per_layer_input": 200,
    "laurel_rank": 8,
}
SIGLIP: Config = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "image_size": 32,
}
GEMMA3N_TOWERS: Config = {
    "vision_config": {"hidden_size": 24, "vocab_offset": 230, "vocab_size": 10},
    "vision_soft_tokens_per_image": 16,
    "boi_token_id": 228,
    "eoi_token_id": 230,
    "image_token_id": 231,
    "audio_config": {
        "hidden_size": 32,
        "vocab_offset": 240,
        "vocab_size": VOCAB - 240,
        "conf_num_attention_heads": 2,
        "conf_num_hidden_layers": 1,
        "sscp_conv_channel_size": [4, 2],
    },
    "audio_soft_tokens_per_image": 12,
    "boa_token_id": 229,
    "eoa_token_id": 240,
    "audio_token_id": 241,
}
FAMILIES: dict[str, Config] = {
    "llama": {"model_type": "llama", "attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "llama3.1": {"model_type": "llama", "rope_theta": 500.0, "rope_scaling": {"rope_type": "llama3", **LLAMA3_ROPE}},
    "llama-linear": {"model_type": "llama", "rope_scaling": {"type": "linear", "factor": 2.0}},
    "mistral": {"model_type": "mistral", "sliding_window": 12, "head_dim": 24, "rms_norm_eps": 1e-2},
    "qwen2": {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
    "qwen3": {"model_type": "qwen3", "head_dim": 32, "rope_theta": 1e6, "sliding_window": None},
    "qwen3-yarn": {
        "model_type": "qwen3",
        "head_dim": 32,
        "rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64},
    },
    "qwen3-moe": QWEN3_MOE | {"moe_intermediate_size": 32, "norm_topk_prob": True},
    "qwen3-moe-mixed": QWEN3_MOE | {"moe_intermediate_size": 48, "norm_topk_prob": False, "mlp_only_layers": [0]},
    "mixtral": {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2},
    "granite-moe": {
        "model_type": "granitemoe",
        "num_local_experts": 8,
        "num_experts_per_tok": 3,
        "attention_multiplier": 0.1,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.6,
        "logits_scaling": 1.5,
        "tie_word_embeddings": True,
    },
    "deepseek-v2-lite": DEEPSEEK_V2 | {"q_lora_rank": None, "topk_method": "greedy", "n_shared_experts": 2},
    "deepseek-v2": DEEPSEEK_V2 | {"q_lora_rank": 48, "topk_method": "group_limited_greedy", "n_shared_experts": 2},
    "deepseek-v3": DEEPSEEK_V3,
    "deepseek-v3.2": DEEPSEEK_V3 | INDEXER | {"model_type": "deepseek_v32"},
    "kimi-k2": DEEPSEEK_V3 | {"n_routed_experts": 12, "n_group": 1, "topk_group": 1},
    "gemma3": GEMMA3 | {"final_logit_softcapping": 4.0},
    "gemma3-with-tower": {"model_type": "gemma3", "text_config": GEMMA3, "vision_config": SIGLIP},
    # In transformers 5.17, the text-only class fails on ids past the per-layer table.
    "gemma3n": GEMMA3N | {"vocab_size_per_layer_input": VOCAB},
    "gemma3n-with-towers": {"model_type": "gemma3n", "text_config": GEMMA3N, **GEMMA3N_TOWERS},
}
"""The configs that `write_checkpoint` takes, by name. They use the RoPE keys of transformers 4, as publishers do."""
