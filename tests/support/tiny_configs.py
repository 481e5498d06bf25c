"""Shrinks the default config of any transformers model, keeping every kind of layer that it has."""

import copy
import inspect

import transformers
from huggingface_hub.errors import StrictDataclassClassValidationError

_SIZES = {
    260: "vocab_size vocab_size_per_layer_input",
    64: "hidden_size d_model n_embd n_embed embed_dim emb_dim embedding_size word_embed_proj_dim dim",
    96: "intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim n_inner dff ffn_hidden_size intermediate_size_mlp "
    "dense_intermediate_size prefix_dense_intermediate_size",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size "
    "moe_shared_expert_intermediate_size q_lora_rank global_head_dim",
    16: "head_dim kv_channels v_head_dim kv_lora_rank hidden_size_per_layer_input",
    8: "num_experts num_local_experts n_routed_experts moe_num_experts qk_rope_head_dim qk_nope_head_dim rotary_dim",
    4: "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads",
    2: "num_key_value_heads num_experts_per_tok moe_k moe_topk top_k_experts n_group",
    1: "topk_group first_k_dense_replace num_dense_layers",
    12: "sliding_window local_attention",
    256: "max_position_embeddings n_positions max_target_positions max_seq_len",
}
_DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "encoder_layers")
SIZES = {key: size for size, keys in _SIZES.items() for key in keys.split()}
_CONVOLUTIONS = {"layer_types": ["conv", "full_attention"], "num_hidden_layers": 2}
_INDEXER = {f"indexer_{key}": 1 for key in ("n_heads", "kv_heads")}
_INDEXER |= {"indexer_head_dim": 16, "indexer_budget": 16, "indexer_compress_ratio": 4}
CHANGES = {
    "cohere_compass_text": {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "gemma3n": {"text_config": {"num_kv_shared_layers": 0}},
    "gemma3n_text": {"num_kv_shared_layers": 1, "activation_sparsity_pattern": [0.0] * 4},
    "gemma4_assistant": {"text_config": {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16},
    "lfm2": _CONVOLUTIONS,
    "lfm2_moe": _CONVOLUTIONS,
    "longcat_flash": {"head_dim": 8, "num_key_value_heads": 4, "qk_head_dim": 16},
    "reformer": {"axial_pos_embds_dim": [32, 32], "axial_pos_shape": [16, 16]},
    "zaya": {"num_experts_per_tok": 1},
    "zamba": {"num_hidden_layers": 14, "layers_block_type": None},
    "qwen4_exp_text": _INDEXER,
    "qwen4_exp": {"text_config": _INDEXER},
    "ministral": {"head_dim": 16},
    "nemotron": {"head_dim": 16, "num_key_value_heads": 2},
}
"""What some models need besides, for a valid config or to have the layers that their published checkpoints have."""


def tiny_config(model_type, **changes):
    """Return a model's tiny config, or its default one if it insists on sizes that this module does not shrink."""
    config_class = transformers.CONFIG_MAPPING[model_type]
    try:
        return config_class(**_fields(config_class, CHANGES.get(model_type, {}) | changes))
    except StrictDataclassClassValidationError:
        return config_class(**changes)


def _fields(config_class, changes):
    try:
        default = config_class()
    except Exception:  # It needs its sub-configs, which `changes` has.
        return copy.deepcopy(changes)
    accepted = inspect.signature(config_class.__init__).parameters
    depth = getattr(default, "num_hidden_layers", None)
    by_layer = {key: value for key, value in vars(default).items() if isinstance(value, list) and len(value) == depth}
    # The first layer of each kind, and the last layer.
    kinds = [repr([each[layer] for each in by_layer.values()]) for layer in range(max(depth or 2, 2))]
    kept = sorted({*map(kinds.index, kinds), len(kinds) - 1})[:4]
    fields = {}
    for key, value in vars(default).items():
        if isinstance(value, transformers.PreTrainedConfig):
            fields[key] = type(value)(**_fields(type(value), changes.get(key, {})))
        elif key not in accepted:
            continue
        elif key in SIZES and type(value) is int and value > 0:
            fields[key] = SIZES[key]
        elif key.endswith(("_token_id", "_token_index")) and value is not None:
            fields[key] = 3 if key == "pad_token_id" else 258
        elif key in _DEPTHS:
            fields[key] = len(kept)
        elif key in by_layer:
            fields[key] = [SIZES.get(key, value[layer]) for layer in kept]
    if "num_key_value_heads" in fields and "kv_lora_rank" in fields:
        fields["num_key_value_heads"] = fields["num_attention_heads"]
        fields.pop("head_dim", None)
    if "is_decoder" in accepted:
        fields["is_decoder"] = True
    shrunk = config_class.sub_configs.keys() & fields.keys()
    return fields | {key: value for key, value in changes.items() if key not in shrunk}
