"""The configs of the tiny Qwen3.5 and Qwen3-Next models that `core verify` and the tests compare with transformers."""

from typing import Any

from core.models.qwen3_vl.tiny import IMAGES, TOWER

_HYBRID: dict[str, Any] = {
    "num_hidden_layers": 3,
    "full_attention_interval": 2,
    "head_dim": 32,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
_M_ROPE: dict[str, Any] = {"rope_type": "default", "rope_theta": 900.0, "mrope_interleaved": True}
_DENSE = _HYBRID | {"rope_parameters": _M_ROPE | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.25}}
_EXPERTS: dict[str, Any] = {
    "num_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 48,
}
_TWO_LAYERS: dict[str, Any] = {"num_hidden_layers": 2, "layer_types": ["full_attention", "linear_attention"]}
TINY_CONFIGS: dict[str, dict[str, Any]] = {
    "qwen3.5": _DENSE | {"model_type": "qwen3_5_text", "rms_norm_eps": 1e-2},
    "qwen3.5-with-tower": {
        "model_type": "qwen3_5",
        "text_config": _DENSE | _TWO_LAYERS | {"attention_bias": True},
        "vision_config": TOWER,
        **IMAGES,
        "tie_word_embeddings": True,
    },
    "qwen3.5-moe": _DENSE | _EXPERTS | _TWO_LAYERS | {"model_type": "qwen3_5_moe_text"},
    "qwen3.5-moe-with-tower": {
        "model_type": "qwen3_5_moe",
        "text_config": _DENSE | _EXPERTS | {"num_hidden_layers": 2},
        "vision_config": TOWER,
        **IMAGES,
    },
    "qwen3-next": _HYBRID
    | _EXPERTS
    | {"model_type": "qwen3_next", "mlp_only_layers": [1], "norm_topk_prob": False, "partial_rotary_factor": 0.5},
}
