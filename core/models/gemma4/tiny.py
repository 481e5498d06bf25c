"""The configs of the tiny Gemma 4 models that `core verify` and the tests compare with transformers."""

from typing import Any

_TEXT: dict[str, Any] = {
    "model_type": "gemma4_text",
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": 7,
    "rms_norm_eps": 1e-2,
    "final_logit_softcapping": 3.0,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
        "full_attention": {"rope_type": "proportional", "rope_theta": 900.0, "partial_rotary_factor": 0.25},
    },
}
_LARGE: dict[str, Any] = _TEXT | {
    "layer_types": ["sliding_attention", "full_attention"],
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "hidden_size_per_layer_input": 0,
    "use_bidirectional_attention": "vision",
}
_EXPERTS: dict[str, Any] = {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 3, "moe_intermediate_size": 32}
_SMALL: dict[str, Any] = _TEXT | {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 16,
    "vocab_size_per_layer_input": 260,
}
_TOWER: dict[str, Any] = {
    "num_hidden_layers": 2,
    "hidden_size": 24,
    "intermediate_size": 40,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "patch_size": 2,
    "position_embedding_size": 256,
}
_IMAGES: dict[str, Any] = {
    "model_type": "gemma4",
    "boi_token_id": 257,
    "image_token_id": 258,
    "eoi_token_id": 259,
    "preprocessor_config": {"image_processor_type": "Gemma4ImageProcessor", "patch_size": 2, "max_soft_tokens": 70},
}
TINY_CONFIGS: dict[str, dict[str, Any]] = {
    "gemma4": _LARGE | {"attention_bias": True},
    # Like 26B-A4B, and like E2B.
    "gemma4-moe": _IMAGES | {"text_config": _LARGE | _EXPERTS, "vision_config": _TOWER | {"standardize": True}},
    "gemma4-small": _IMAGES
    | {"text_config": _SMALL, "vision_config": _TOWER | {"use_clipped_linears": True, "num_key_value_heads": 1}},
}
