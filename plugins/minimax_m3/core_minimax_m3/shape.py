"""Reads the sizes and settings of MiniMax-M3's text model from its config, without torch.

The published config has `sparse_attention_config` and `moe_layer_freq`. transformers saves the same facts as `index_*`,
`layer_types` and `mlp_layer_types`. Both are read, with transformers' precedence.
"""

from dataclasses import dataclass
from typing import Literal

from core.api.models import Config, Count, Heads, Positive, Rope, per_layer, read_rope

# Every published model has these values, and transformers implements no others.
_FIXED = {
    "use_gemma_norm": True,
    "use_qk_norm": True,
    "qk_norm_type": "per_head",
    "attention_output_gate": False,
    "attention_bias": False,
    "scoring_func": "sigmoid",
    "use_routing_bias": True,
    "n_shared_experts": 1,
    "swiglu_alpha": 1.702,
}
_FIXED_SPARSE = {
    "use_sparse_attention": True,
    "sparse_score_type": "max",
    "sparse_init_block": 0,
    "sparse_local_block": 1,
}


@dataclass(frozen=True, slots=True)
class Indexer:
    """The size of an index head, the positions in a block, and the number of blocks that a query attends to."""

    dim: int
    block: int
    topk_blocks: int


@dataclass(frozen=True, slots=True)
class Shape:
    """What both the description and the modules need to know of the text model."""

    heads: Heads
    indexer: Indexer
    rope: Rope
    norm_eps: float
    swiglu_limit: float
    is_indexed: list[bool]
    """Whether each layer's attention is block-sparse."""
    has_experts: list[bool]


def read_shape(text: Config) -> Shape:
    """Read a `text_config`, and refuse any setting that would make it another architecture."""
    for key, only in _FIXED.items():
        text.require_value(key, only)
    text.get("hidden_act", Literal["swigluoai", "silu"])  # transformers saves the latter, and means the former.
    layers = text.require("num_hidden_layers", Count)
    queries, keys = (text.require(key, Count) for key in ("num_attention_heads", "num_key_value_heads"))
    heads = Heads(queries, keys, text.get("head_dim", Count, 128))
    heads.check(text)
    rope = read_rope(text, heads.dim, default_theta=5e6, partial_by_default=1.0)
    if (rotary_dim := text.get("rotary_dim", Count, rope.dim)) != rope.dim:
        raise text.error("rotary_dim", f"is {rotary_dim}, but partial_rotary_factor rotates {rope.dim} values")
    is_indexed = _read_indexed_layers(text, layers)
    has_experts = per_layer(text, "moe_layer_freq", Literal[0, 1], [1] * layers)
    kinds = ["sparse" if each else "dense" for each in has_experts]
    kinds = per_layer(text, "mlp_layer_types", Literal["dense", "sparse"], kinds)
    return Shape(
        heads=heads,
        indexer=_read_indexer(text, heads, rope) if any(is_indexed) else Indexer(0, 0, 0),
        rope=rope,
        norm_eps=text.get("rms_norm_eps", Positive, 1e-6),
        swiglu_limit=text.get("swiglu_limit", Positive, 7.0),
        is_indexed=is_indexed,
        has_experts=[each == "sparse" for each in kinds],
    )


def _read_indexed_layers(text: Config, layers: int) -> list[bool]:
    sparse = text.section("sparse_attention_config")
    published = per_layer(sparse, "sparse_attention_freq", Literal[0, 1], [0] * layers)
    kinds = ["indexed_attention" if each else "full_attention" for each in published]
    # Earlier releases of transformers saved `minimax_m3_sparse`.
    kinds = per_layer(text, "layer_types", Literal["full_attention", "indexed_attention", "minimax_m3_sparse"], kinds)
    is_indexed = [kind != "full_attention" for kind in kinds]
    keys_only = per_layer(sparse, "sparse_disable_index_value", Literal[0, 1], [1] * layers)
    if any(indexed and not disabled for indexed, disabled in zip(is_indexed, keys_only, strict=True)):
        raise sparse.error("sparse_disable_index_value", "gives an indexer values of its own, which is not supported")
    return is_indexed


def _read_indexer(text: Config, heads: Heads, rope: Rope) -> Indexer:
    sparse = text.section("sparse_attention_config")
    for key, only in _FIXED_SPARSE.items():
        sparse.require_value(key, only)
    text.require_value("index_local_blocks", 1)

    def read(published: str, saved: str, default: int) -> tuple[int, Config, str]:
        source, key = (sparse, published) if sparse.get(published, Count) else (text, saved)
        return source.get(key, Count, default), source, key

    count, source, key = read("sparse_num_index_heads", "index_n_heads", 4)
    if count != heads.keys:
        raise source.error(key, f"is {count}, but each of the {heads.keys} KV heads needs one index head")
    dim, source, key = read("sparse_index_dim", "index_head_dim", 128)
    if dim < rope.dim:
        raise source.error(key, f"is {dim}, which is less than the {rope.dim} values that RoPE rotates")
    block, *_ = read("sparse_block_size", "index_block_size", 128)
    topk_blocks, *_ = read("sparse_topk_blocks", "index_topk_blocks", 16)
    return Indexer(dim, block, topk_blocks)
