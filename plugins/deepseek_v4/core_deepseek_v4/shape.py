"""Reads DeepSeek-V4's sizes and kinds of layers from its config, as DeepSeek publishes it or as transformers saves it.

A missing key has transformers' default, unless a wrong guess would change a tensor's shape.
"""

from dataclasses import dataclass, replace
from typing import Annotated, Literal

from msgspec import Meta

from core.api.models import Config, Count, Positive, Rope, Theta, per_layer, scaled_rope

Whole = Annotated[int, Meta(ge=0)]
_WINDOWED, _INDEXED, _DENSE = "sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"
_KIND_OF_RATIO = {0: _WINDOWED, 4: _INDEXED, 128: _DENSE}
_AttentionKind = Literal["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"]
_FIXED = {
    "attention_bias": False,
    "hc_mult": 4,
    "mlp_bias": False,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
    "num_key_value_heads": 1,
    "scoring_func": "sqrtsoftplus",
}
"""The keys of which only the value that every published model has is implemented."""


@dataclass(frozen=True, slots=True)
class LayerKind:
    """How one decoder layer attends and routes. The defaults are those of the MTP layer."""

    compress_ratio: int = 0
    """How many tokens make one compressed entry; 0 if the layer attends to its window alone."""
    indexed: bool = False
    """Whether an indexer picks among the compressed entries. Their groups of tokens then overlap."""
    hashed: bool = False
    """Whether a token's experts are looked up by its id."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Shape:
    """The sizes and constants of a model, as read from its config."""

    layers: tuple[LayerKind, ...]
    vocabulary: int
    hidden: int
    norm_eps: float

    heads: int
    head_dim: int
    query_rank: int
    output_groups: int
    """The number of groups of heads, each of which has its own block of `wo_a`."""
    output_rank: int
    window: int
    window_rope: Rope
    """The RoPE of the layers that have no compressor."""
    compressed_rope: Rope
    index_heads: int
    index_dim: int
    index_topk: int

    experts: int
    expert_width: int
    top_k: int
    routed_scale: float
    swiglu_limit: float

    streams: int
    """The number of residual streams (`hc_mult`)."""
    sinkhorn_steps: int
    mix_eps: float


def read_shape(config: Config) -> Shape:
    """Read and check the config. Raises `CheckpointError` for a model that this family cannot serve."""
    for key, only in _FIXED.items():
        config.require_value(key, only)
    heads, groups, head_dim = (config.require(key, Count) for key in ("num_attention_heads", "o_groups", "head_dim"))
    if heads % groups:
        raise config.error("o_groups", f"is {groups}, which does not divide {heads} heads")
    index_dim = config.require("index_head_dim", Count)
    window_rope, compressed_rope = _read_ropes(config, _read_rope_dim(config, head_dim, index_dim))
    return Shape(
        layers=_read_layers(config),
        vocabulary=config.require("vocab_size", Count),
        hidden=config.require("hidden_size", Count),
        norm_eps=config.get("rms_norm_eps", Positive, 1e-6),
        heads=heads,
        head_dim=head_dim,
        query_rank=config.require("q_lora_rank", Count),
        output_groups=groups,
        output_rank=config.require("o_lora_rank", Count),
        window=config.get("sliding_window", Count, 128),
        window_rope=window_rope,
        compressed_rope=compressed_rope,
        index_heads=config.require("index_n_heads", Count),
        index_dim=index_dim,
        index_topk=config.get("index_topk", Count, 512),
        experts=config.require("n_routed_experts", Count),
        expert_width=config.require("moe_intermediate_size", Count),
        top_k=config.require("num_experts_per_tok", Count),
        routed_scale=config.get("routed_scaling_factor", Positive, 1.5),
        swiglu_limit=config.get("swiglu_limit", Positive, 10.0),
        streams=config.get("hc_mult", Count, 4),
        sinkhorn_steps=config.get("hc_sinkhorn_iters", Count, 20),
        mix_eps=config.get("hc_eps", Positive, 1e-6),
    )


def _read_layers(config: Config) -> tuple[LayerKind, ...]:
    layers = range(config.require("num_hidden_layers", Count))
    kinds = [""] * len(layers)
    if config.get("layer_types", list[str]) is not None:
        kinds = per_layer(config, "layer_types", _AttentionKind, kinds)
    else:
        config.require("compress_ratios", list[int])
        kinds = [_KIND_OF_RATIO[each] for each in per_layer(config, "compress_ratios", Literal[0, 4, 128], kinds)]
    rates = config.section("compress_rates")
    ratios = {
        _WINDOWED: 0,
        _INDEXED: config.get("compress_rate_csa", Count, rates.get(_INDEXED, Count, 4)),
        _DENSE: config.get("compress_rate_hca", Count, rates.get(_DENSE, Count, 128)),
    }
    hashed = config.get("num_hash_layers", Whole, 3)
    routers = ["hash_moe" if layer < hashed else "moe" for layer in layers]
    routers = per_layer(config, "mlp_layer_types", Literal["hash_moe", "moe"], routers)
    return tuple(
        LayerKind(ratios[kind], kind == _INDEXED, router == "hash_moe")
        for kind, router in zip(kinds, routers, strict=True)
    )


def _read_rope_dim(config: Config, head_dim: int, index_dim: int) -> int:
    key, fraction = "partial_rotary_factor", config.get("partial_rotary_factor", Positive)
    if fraction is None:
        key, dim = "qk_rope_head_dim", config.require("qk_rope_head_dim", Count)
    else:
        dim = int(head_dim * fraction)
    if dim not in range(2, min(head_dim, index_dim) + 1, 2):
        raise config.error(key, f"has RoPE turn {dim} values, not whole pairs within a head and an index head")
    return int(dim)


def _read_ropes(config: Config, dim: int) -> tuple[Rope, Rope]:
    """Read the RoPE of windowed layers and that of compressed ones. Only the latter is scaled."""
    positions = config.require("max_position_embeddings", Count)
    thetas = config.get("rope_theta", Theta, 1e4), config.get("compress_rope_theta", Theta, 1.6e5)
    saved, published = config.section("rope_parameters"), config.section("rope_scaling")
    scalings = saved.section("main"), saved.section("compress")
    if published.values or not scalings[1].values:
        flat = published if published.values else saved
        # A base in there is the windowed layers', which `scaled_rope` would prefer.
        scalings = scalings[0], Config({**flat.values, "rope_theta": None}) if "rope_theta" in flat.values else flat
    for each in scalings:
        if (factor := each.get("attention_factor", Positive, 1.0)) != 1:
            raise each.error("attention_factor", f"is {factor}; DeepSeek-V4 is supported only with 1")
    # Unlike other models' YaRN, this one leaves the magnitude of cosines and sines alone.
    window, compressed = (
        replace(scaled_rope(each, theta, dim, positions), magnitude=1.0)
        for each, theta in zip(scalings, thetas, strict=True)
    )
    return window, compressed
