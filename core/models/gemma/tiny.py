"""The configs of the tiny Gemma models that `core verify` and the tests compare with transformers."""

from typing import Any

VOCAB = 260  # The default of every tiny config.
GEMMA: dict[str, Any] = {
    "head_dim": 24,
    "sliding_window": 7,
    "rope_local_base_freq": 50.0,
    "rope_theta": 900.0,
    "rms_norm_eps": 1e-2,
}
GEMMA3: dict[str, Any] = GEMMA | {
    "model_type": "gemma3_text",
    "num_hidden_layers": 3,
    "sliding_window_pattern": 2,
    "query_pre_attn_scalar": 17,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
GEMMA3N: dict[str, Any] = GEMMA | {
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
SIGLIP: dict[str, Any] = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "image_size": 32,
}
GEMMA3N_TOWERS: dict[str, Any] = {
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
    "preprocessor_config": {
        "feature_extractor_type": "Gemma3nAudioFeatureExtractor",
        "image_processor_type": "SiglipImageProcessor",
        "size": {"height": 768, "width": 768},
        "resample": 2,
        "do_normalize": False,
    },
}
TINY_CONFIGS: dict[str, dict[str, Any]] = {
    "gemma3": GEMMA3 | {"final_logit_softcapping": 4.0},
    "gemma3-with-tower": {"model_type": "gemma3", "text_config": GEMMA3, "vision_config": SIGLIP},
    # In transformers 5.17, the text-only class fails on ids past the per-layer table.
    "gemma3n": GEMMA3N | {"vocab_size_per_layer_input": VOCAB},
    "gemma3n-with-towers": {"model_type": "gemma3n", "text_config": GEMMA3N, **GEMMA3N_TOWERS},
}
