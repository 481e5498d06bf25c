# mypy: ignore-errors
"""Tiny checkpoints, written by transformers, with every tensor random."""

import json
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import patch

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VOCAB = 260
EOS = 256
TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}<assistant>{{ lead | default('') }}"
COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "eos_token_id": EOS,
}
LLAMA3_ROPE = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
DEEPSEEK = {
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
DEEPSEEK_V2 = DEEPSEEK | {"model_type": "deepseek_v2", "scoring_func": "softmax", "norm_topk_prob": False}
DEEPSEEK_V3 = DEEPSEEK | {"model_type": "deepseek_v3", "q_lora_rank": 48, "n_shared_experts": 1}
# With fewer index heads, the relu often leaves scores that tie at zero.
INDEXER = {"index_topk": 12, "index_n_heads": 32, "index_head_dim": 32}
QWEN3_MOE = {"model_type": "qwen3_moe", "head_dim": 32, "num_experts": 8, "num_experts_per_tok": 3}
GEMMA = {"head_dim": 24, "sliding_window": 7, "rope_local_base_freq": 50.0, "rope_theta": 900.0, "rms_norm_eps": 1e-2}
GEMMA3 = GEMMA | {
    "model_type": "gemma3_text",
    "num_hidden_layers": 3,
    "sliding_window_pattern": 2,
    "query_pre_attn_scalar": 17,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
GEMMA3N = GEMMA | {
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
SIGLIP = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 32}
GEMMA3N_TOWERS = {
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
# Each is a config as its publisher writes it, with the rope keys that transformers 4 used.
FAMILIES = {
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


class PatchTower(transformers.PreTrainedModel):
    """Stands in for Gemma 3n's MobileNet, which needs timm. It takes and gives the same shapes."""

    def __init__(self, config):
        super().__init__(config)
        self.patches = torch.nn.Conv2d(3, config.hidden_size, kernel_size=4, stride=192)

    def forward(self, pixel_values, **_):
        return SimpleNamespace(last_hidden_state=self.patches(pixel_values))


def without_timm():
    real = transformers.AutoModel.from_config

    def from_config(config, **keywords):
        return (PatchTower._from_config if config.model_type == "gemma3n_vision" else real)(config, **keywords)

    return patch.object(transformers.AutoModel, "from_config", from_config)


def write_checkpoint(folder, family, with_timm=False, **changes):
    """Returns the transformers model, as the oracle."""
    fields = FAMILIES[family] | changes
    if "text_config" in fields:
        fields |= {"text_config": COMMON | fields["text_config"], "eos_token_id": EOS}
    else:
        fields = COMMON | fields
    config = transformers.AutoConfig.for_model(**json.loads(json.dumps(fields)))
    torch.manual_seed(0)
    with nullcontext() if with_timm else without_timm():
        model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    hidden, usual_gain = config.get_text_config().hidden_size, 0.0 if family.partition("-")[0] == "gemma3" else 1.0
    for name, tensor in model.state_dict().items():
        # Gemma 3n divides its routers' inputs by their width.
        spread = 1.2 * hidden ** (0.5 if "modality_router" in name else -0.5)
        tensor.normal_(usual_gain if "norm" in name else 0.0, spread)
    model.save_pretrained(folder, max_shard_size="100KB")
    (folder / "config.json").write_text(json.dumps(fields | {"architectures": [type(model).__name__]}))
    write_tokenizer(folder)
    return model


def write_tokenizer(folder):
    """A token for each byte, and one to end on. The model has three more, as real ones have padding."""
    pieces = {piece: token for token, piece in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(pieces, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    wrapped = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|endoftext|>", chat_template=TEMPLATE
    )
    wrapped.save_pretrained(folder)


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
