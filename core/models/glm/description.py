"""Reads a GLM-4.5 config, and describes the sites and tensors of the model and its MTP layer without torch."""

from collections.abc import Container
from dataclasses import dataclass
from typing import Annotated, Any

from msgspec import Meta

from core.api.models import (
    Config,
    Count,
    DraftFamily,
    Heads,
    ModelDescription,
    ModelFamily,
    Positive,
    Rope,
    Sites,
    describe_mtp,
    layer_name,
    mtp_prefix,
    read_biased_router,
    read_rope,
)

_Whole = Annotated[int, Meta(ge=0)]


@dataclass(frozen=True, slots=True)
class GlmShape:
    """The sizes and settings of a GLM model's attention, as read from its config."""

    layers: int
    heads: Heads
    qk_norm: bool
    norm_eps: float
    rope: Rope


def read_shape(config: Config) -> GlmShape:
    queries = config.require("num_attention_heads", Count)
    head_dim = config.get("head_dim", Count, config.require("hidden_size", Count) // queries)
    heads = Heads(queries, config.require("num_key_value_heads", Count), head_dim)
    heads.check(config)
    return GlmShape(
        layers=config.require("num_hidden_layers", Count),
        heads=heads,
        qk_norm=config.get("use_qk_norm", bool, False),
        norm_eps=config.get("rms_norm_eps", Positive, 1e-5),
        rope=read_rope(config, head_dim, partial_by_default=0.5),
    )


def describe(config: Config, on_disk: Container[str]) -> ModelDescription:
    """Describe the target model. Its MTP layer's tensors are marked as unused."""
    shape, sites = read_shape(config), Sites(config)
    for layer in sites.layers:
        _add_layer(sites, config, shape, layer)
    unused = [prefix] if (prefix := mtp_prefix(config)) else []
    return sites.describe(
        on_disk, "core.models.glm.modules:build", shape.rope.max_positions, unused, batch_invariant=True
    )


def describe_draft(config: Config, on_disk: Container[str], target: ModelDescription) -> ModelDescription:
    shape, sites = read_shape(config), Sites(config)
    _add_layer(sites, config, shape, shape.layers)
    return describe_mtp(sites, "core.models.glm.modules:build_draft", shape.rope.max_positions)


def _add_layer(sites: Sites, config: Config, shape: GlmShape, layer: int) -> None:
    name, heads = layer_name(layer), shape.heads
    site = heads.site(f"{name}.self_attn", layer, heads.dim**-0.5, 0, rotary_dim=shape.rope.dim)
    sites.grouped_attention(site, sites.hidden, config.get("attention_bias", bool, False), output_bias=False)
    for norm in ("q_norm", "k_norm") if shape.qk_norm else ():
        sites.norm(f"{site.name}.{norm}", heads.dim)
    if layer < config.get("first_k_dense_replace", _Whole, 1):
        sites.gated_mlp(layer, f"{name}.mlp", config.require("intermediate_size", Count))
        return
    count, width = config.require("n_routed_experts", Count), config.require("moe_intermediate_size", Count)
    sites.experts(layer, read_biased_router(config, f"{name}.mlp.gate", count), count, width)
    if shared := config.get("n_shared_experts", _Whole, 1):
        sites.gated_mlp(layer, f"{name}.mlp.shared_experts", shared * width)


_TINY: dict[str, Any] = {
    "model_type": "glm4_moe",
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
}
_TINY_CONFIGS = {
    "glm-4.5": _TINY
    | {"num_hidden_layers": 3, "num_attention_heads": 12, "head_dim": 32, "partial_rotary_factor": 0.25}
    | {"attention_bias": True, "use_qk_norm": True, "routed_scaling_factor": 2.5, "rms_norm_eps": 1e-2},
    # It leaves the attention's settings to their defaults, and has the groups and YaRN that the config allows.
    "glm-4.5-air": _TINY
    | {"n_group": 3, "topk_group": 2, "n_shared_experts": 2}
    | {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}},
}
_ARCHITECTURES = ["Glm4MoeForCausalLM"]

FAMILY = ModelFamily(
    name="glm4_moe", architectures=_ARCHITECTURES, describe=describe, tiny_configs=_TINY_CONFIGS, pipelined=True
)
MTP = DraftFamily(
    name="glm4_moe_mtp",
    architectures=_ARCHITECTURES,
    kinds={"mtp": "an MTP layer in the target"},
    describe=describe_draft,
    prefix_in_target=mtp_prefix,
)
