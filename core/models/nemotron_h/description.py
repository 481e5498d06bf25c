"""Describes the sites and tensors of Nemotron-H and Nemotron 3, and of their MTP layers, without torch."""

import math
from collections.abc import Container
from typing import Any

from core.api.models import (
    Config,
    Count,
    DraftFamily,
    ModelDescription,
    ModelFamily,
    RecurrentSite,
    Sites,
    describe_mtp,
    read_biased_router,
)
from core.models.nemotron_h.shape import (
    MTP_ATTENTION,
    MTP_LAYOUT,
    MTP_MLP,
    MTP_PREFIX,
    Mixer,
    NemotronShape,
    find_root,
    read_mixers,
    read_shape,
)
from core.models.nemotron_h.tiny import TINY_CONFIGS

_ARCHITECTURES = ["NemotronHForCausalLM"]
_UNLIMITED = ([0, math.inf], [0, {"__float__": "Infinity"}])
"""A `time_step_limit` that limits nothing, as publishers write it and as transformers 5 does."""


def describe(config: Config, on_disk: Container[str]) -> ModelDescription:
    """Describe the target model. The tensors of its MTP layers are marked as unused."""
    shape, root = read_shape(config), find_root(on_disk.__contains__)
    sites = Sites(config, shape.frame)
    for layer, mixer in enumerate(shape.mixers):
        sites.norm(f"{root}.layers.{layer}.norm", sites.hidden)
        _add_mixer(sites, config, shape, layer, f"{root}.layers.{layer}.mixer", mixer)
    sites.norm(f"{root}.norm_f", sites.hidden)
    sites.vocabulary(on_disk, f"{root}.embeddings", "lm_head")
    context = config.require("max_position_embeddings", Count)
    return sites.collected("core.models.nemotron_h.modules:build", context, [MTP_PREFIX], batch_invariant=True)


def describe_draft(config: Config, on_disk: Container[str], target: ModelDescription) -> ModelDescription:
    """Describe the MTP layers: attention and then an MoE block, which together are one decoder layer."""
    shape, mixers = read_shape(config), read_mixers(config, "mtp_", "*E")
    if list(mixers) not in (["attention", "moe"], ["attention", "mlp"]):
        raise config.error("mtp_layers_block_type", f"is {', '.join(mixers)}; it must be attention, then moe or mlp")
    config.require_value("num_nextn_predict_layers", 1)
    sites = Sites(config, shape.frame)
    _add_mixer(sites, config, shape, shape.frame.layers, f"{MTP_ATTENTION}.mixer", "attention")
    _add_mixer(sites, config, shape, shape.frame.layers, f"{MTP_MLP}.mixer", mixers[1])
    return describe_mtp(sites, "core.models.nemotron_h.modules:build_draft", target.max_context, MTP_LAYOUT)


def _add_mixer(sites: Sites, config: Config, shape: NemotronShape, layer: int, name: str, mixer: Mixer) -> None:
    match mixer:
        case "mamba":
            _add_mamba(sites, config, layer, name, shape.norm_eps)
        case "attention":
            site = shape.heads.site(name, layer, shape.heads.dim**-0.5, 0, rotary_dim=0)
            sites.grouped_attention(site, sites.hidden, input_bias=False, output_bias=False)
        case "mlp":
            _add_mlp(sites, config, layer, name, config.require("intermediate_size", Count))
        case "moe":
            _add_experts(sites, config, layer, name)


def _add_mamba(sites: Sites, config: Config, layer: int, name: str, norm_eps: float) -> None:
    """Add Mamba-2, whose input projection gives z, x, B, C and dt."""

    def read(key: str, former_key: str, kind: Any, default: Any) -> Any:
        return config.get(former_key, kind, config.get(key, kind, default))

    if (limit := read("time_step_limit", "mamba_dt_limit", list[Any], _UNLIMITED[0])) not in _UNLIMITED:
        raise config.error("time_step_limit", f"is {limit}; only [0, Infinity] is supported")
    site = RecurrentSite(
        name=name,
        layer=layer,
        variant="mamba2",
        heads=config.get("mamba_num_heads", Count, 128),
        key_heads=read("n_groups", "mamba_n_groups", Count, 8),
        key_dim=config.get("ssm_state_size", Count, 128),
        value_dim=config.get("mamba_head_dim", Count, 64),
        norm_eps=norm_eps,
        conv_width=read("conv_kernel", "mamba_d_conv", Count, 4),
        conv_bias=read("use_conv_bias", "mamba_conv_bias", bool, True),
    )
    sites.recurrent(site)
    width, bias = site.heads * site.value_dim, config.get("use_bias", bool, False)
    sections = {"in_proj": (width, *site.conv_sections, site.heads)}
    parts = {"in_proj": sum(sections["in_proj"])}
    sites.linear(layer, f"{name}.input", parts, sites.hidden, bias=bias, parallel="column", sections=sections)
    sites.linear(layer, f"{name}.output", {"out_proj": sites.hidden}, width, bias=bias, parallel="row")


def _add_mlp(sites: Sites, config: Config, layer: int, name: str, width: int) -> None:
    bias = config.get("mlp_bias", bool, False)
    sites.linear(layer, f"{name}.up", {"up_proj": width}, sites.hidden, bias=bias, parallel="column")
    sites.linear(layer, f"{name}.down", {"down_proj": sites.hidden}, width, bias=bias, parallel="row")


def _add_experts(sites: Sites, config: Config, layer: int, name: str) -> None:
    """Add an MoE block. Its routed experts may work between two latent projections, which every rank holds whole."""
    count, width = config.require("n_routed_experts", Count), config.require("moe_intermediate_size", Count)
    if latent := config.get("moe_latent_size", Count):
        config.require_value("mlp_bias", False)  # The second projects partial sums, so each rank would add its bias.
        sites.linear(layer, f"{name}.to_latent", {"fc1_latent_proj": latent}, sites.hidden)
        sites.linear(layer, f"{name}.from_latent", {"fc2_latent_proj": sites.hidden}, latent)
    sites.experts(
        layer,
        read_biased_router(config, f"{name}.gate", count, dtype="float32"),
        count,
        width,
        gate_up=["up_proj"],
        name=f"{name}.experts",
        activation="relu2",
        gated=False,
        latent=latent,
    )
    shared = config.require("moe_shared_expert_intermediate_size", Count)
    _add_mlp(sites, config, layer, f"{name}.shared_experts", shared)


FAMILY = ModelFamily(
    name="nemotron_h", architectures=_ARCHITECTURES, describe=describe, tiny_configs=TINY_CONFIGS, pipelined=True
)
MTP = DraftFamily(
    name="nemotron_h_mtp",
    architectures=_ARCHITECTURES,
    kinds={"mtp": "an MTP layer in the target"},
    describe=describe_draft,
    prefix_in_target=lambda config: MTP_PREFIX if config.get("num_nextn_predict_layers", int, 0) > 0 else None,
)
