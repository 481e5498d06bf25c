"""Reads a MiniMax-M2 config, and describes the model's sites and tensors without torch."""

from collections.abc import Container
from dataclasses import dataclass

from core.api.models import (
    EXPERT,
    Config,
    Count,
    Heads,
    ModelDescription,
    ModelFamily,
    Positive,
    Rope,
    Router,
    Sites,
    layer_name,
    read_rope,
)

# The checkpoints' own code or other servers read these. Every published model has these values.
_FIXED = {
    "use_qk_norm": True,
    "qk_norm_type": "per_layer",
    "attention_bias": False,
    "sliding_window": 0,
    "scoring_func": "sigmoid",
    "use_routing_bias": True,
    "shared_intermediate_size": 0,
}


@dataclass(frozen=True, slots=True)
class MiniMaxShape:
    """The sizes and settings of a MiniMax-M2 model's attention, as read from its config."""

    layers: int
    heads: Heads
    norm_eps: float
    rope: Rope


def read_shape(config: Config) -> MiniMaxShape:
    queries, keys = (config.require(key, Count) for key in ("num_attention_heads", "num_key_value_heads"))
    heads = Heads(queries, keys, config.get("head_dim", Count, 128))
    heads.check(config)
    if (rotary_dim := config.get("rotary_dim", Count, heads.dim)) % 2 or rotary_dim > heads.dim:
        raise config.error("rotary_dim", f"is {rotary_dim}; it must be even, and at most the head's {heads.dim}")
    return MiniMaxShape(
        layers=config.require("num_hidden_layers", Count),
        heads=heads,
        norm_eps=config.get("rms_norm_eps", Positive, 1e-6),
        rope=read_rope(config, heads.dim, default_theta=5e6, partial_by_default=rotary_dim / heads.dim),
    )


def describe(config: Config, on_disk: Container[str]) -> ModelDescription:
    """Describe the model. Its config may advertise MTP modules, which are not served."""
    for key, only in _FIXED.items():
        config.require_value(key, only)
    shape, sites = read_shape(config), Sites(config)
    count, width = config.require("num_local_experts", Count), config.require("intermediate_size", Count)
    heads = shape.heads
    for layer in sites.layers:
        name = layer_name(layer)
        site = heads.site(f"{name}.self_attn", layer, heads.dim**-0.5, 0, rotary_dim=shape.rope.dim)
        sites.grouped_attention(site, sites.hidden, input_bias=False, output_bias=False)
        sites.norm(f"{site.name}.q_norm", heads.queries * heads.dim)
        sites.norm(f"{site.name}.k_norm", heads.keys * heads.dim)
        router = Router(
            weight=f"{name}.block_sparse_moe.gate.weight",
            bias=f"{name}.block_sparse_moe.e_score_correction_bias",
            top_k=config.require("num_experts_per_tok", Count),
            routing="sigmoid_biased",
        )
        sites.experts(layer, router, count, width, f"block_sparse_moe.experts.{EXPERT}", ("w1", "w3"), "w2")
    return sites.describe(on_disk, "core.models.minimax.modules:build", shape.rope.max_positions, batch_invariant=True)


_TINY = {
    "model_type": "minimax_m2",
    "head_dim": 32,
    "partial_rotary_factor": 0.5,
    "num_local_experts": 8,
    "num_experts_per_tok": 3,
    "rms_norm_eps": 1e-2,
    "bos_token_id": 1,
}
FAMILY = ModelFamily(
    name="minimax_m2",
    architectures=["MiniMaxM2ForCausalLM"],
    describe=describe,
    tiny_configs={"minimax-m2": _TINY},
    pipelined=True,
)
