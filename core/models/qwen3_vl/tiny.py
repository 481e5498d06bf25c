"""The configs of the tiny Qwen3-VL models that `core verify` and the tests compare with transformers."""

from typing import Any

TOWER: dict[str, Any] = {
    "depth": 1,
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_heads": 2,
    "out_hidden_size": 64,
    "patch_size": 4,
    "num_position_embeddings": 16,
}
PREPROCESSOR: dict[str, Any] = {
    "image_processor_type": "Qwen2VLImageProcessorFast",
    "size": {"shortest_edge": 256, "longest_edge": 6400},
    "patch_size": 4,
    "temporal_patch_size": 2,
    "merge_size": 2,
    "image_mean": [0.5, 0.4, 0.3],
    "image_std": [0.2, 0.5, 0.3],
}
"""A token covers 8 x 8 pixels, and an image takes from 4 to 100."""
IMAGES: dict[str, Any] = {
    "vision_start_token_id": 257,
    "image_token_id": 258,
    "vision_end_token_id": 259,
    "preprocessor_config": PREPROCESSOR,
}
_TEXT: dict[str, Any] = {
    "head_dim": 32,
    "rope_theta": 900.0,
    "rope_scaling": {"rope_type": "default", "mrope_section": [8, 5, 3], "mrope_interleaved": True},
}
_EXPERTS: dict[str, Any] = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
TINY_CONFIGS: dict[str, dict[str, Any]] = {
    "qwen3-vl": {
        "model_type": "qwen3_vl",
        "text_config": _TEXT | {"num_hidden_layers": 3},
        "vision_config": TOWER | {"depth": 3, "deepstack_visual_indexes": [0, 1]},
        "tie_word_embeddings": True,
        **IMAGES,
    },
    "qwen3-vl-moe": {
        "model_type": "qwen3_vl_moe",
        "text_config": _TEXT | _EXPERTS | {"mlp_only_layers": [0], "attention_bias": True},
        "vision_config": TOWER | {"deepstack_visual_indexes": [0]},
        **IMAGES,
    },
}
