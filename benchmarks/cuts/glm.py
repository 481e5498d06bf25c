"""GLM-5.2 in BF16: a dense layer with an indexer, and MoE layers with and without one. It has 16 experts of 256."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from cuts import Cut

CONFIG: dict[str, Any] = {
    "architectures": ["GlmMoeDsaForCausalLM"],
    "model_type": "glm_moe_dsa",
    "dtype": "bfloat16",
    "num_hidden_layers": 4,
    "first_k_dense_replace": 1,
    "indexer_types": ["full", "shared", "full", "shared"],
    "vocab_size": 32768,
    "n_routed_experts": 16,
    "hidden_size": 6144,
    "intermediate_size": 12288,
    "moe_intermediate_size": 2048,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 2.5,
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "q_lora_rank": 2048,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 192,
    "qk_rope_head_dim": 64,
    "v_head_dim": 256,
    "index_topk": 2048,
    "index_n_heads": 32,
    "index_head_dim": 128,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 8192,
    "rope_parameters": {"rope_type": "default", "rope_theta": 8_000_000},
}
TINY: dict[str, Any] = CONFIG | {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 256,
    "moe_intermediate_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "q_lora_rank": 64,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 48,
    "qk_rope_head_dim": 16,
    "v_head_dim": 64,
    "index_topk": 64,
    "index_head_dim": 32,
}


def adjust(model: Any, config: dict[str, Any]) -> None:
    """Enlarge attention's output: it averages `index_topk` random values, which would leave too little to see."""
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.mul_(config["index_topk"] ** 0.5 / 16)


@contextmanager
def without_selection(model: Any) -> Iterator[None]:
    indexers = [layer.self_attn.indexer for layer in model.model.layers if layer.self_attn.indexer is not None]
    for indexer in indexers:
        indexer.index_topk *= 2
    yield
    for indexer in indexers:
        indexer.index_topk //= 2


CUT = Cut(
    config=CONFIG,
    tiny=TINY,
    length=lambda config: 2 * config["index_topk"],
    adjust=adjust,
    faults={"without selection": without_selection},
)
