"""Reads a gpt-oss config, and describes the model's sites and tensors without torch."""

from collections.abc import Container
from dataclasses import dataclass

from msgspec.structs import replace

from core.api.models import (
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
    read_sliding_layers,
)

_THETA = 150_000
_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}
"""The scaling of a config that names none, as in transformers."""


@dataclass(frozen=True, slots=True)
class GptOssShape:
    """The sizes and settings of a gpt-oss model's attention, as read from its config."""

    layers: int
    heads: Heads
    norm_eps: float
    rope: Rope


def read_shape(config: Config) -> GptOssShape:
    queries, keys = (config.require(key, Count) for key in ("num_attention_heads", "num_key_value_heads"))
    heads = Heads(queries, keys, config.get("head_dim", Count, 64))
    heads.check(config)
    is_scaled = any(config.section(key).values for key in ("rope_scaling", "rope_parameters"))
    return GptOssShape(
        layers=config.require("num_hidden_layers", Count),
        heads=heads,
        norm_eps=config.get("rms_norm_eps", Positive, 1e-5),
        rope=read_rope(config if is_scaled else Config({**config.values, "rope_scaling": _YARN}), heads.dim, _THETA),
    )


def describe(config: Config, on_disk: Container[str]) -> ModelDescription:
    """Describe the model. Each layer's experts are stacked on disk, with gate and up features in turn."""
    config.require_value("swiglu_alpha", 1.702)
    shape, sites = read_shape(config), Sites(config)
    slides = read_sliding_layers(config, [layer % 2 == 0 for layer in sites.layers])
    window, bias = config.get("sliding_window", Count, 128), config.get("attention_bias", bool, True)
    for layer in sites.layers:
        name = layer_name(layer)
        site = shape.heads.site(f"{name}.self_attn", layer, shape.heads.dim**-0.5, window * slides[layer])
        sites.grouped_attention(replace(site, sinks=True), sites.hidden, input_bias=bias, output_bias=bias)
        router = Router(
            weight=f"{name}.mlp.router.weight",
            logit_bias=f"{name}.mlp.router.bias",
            top_k=config.require("num_experts_per_tok", Count),
            routing="softmax_renormalized",
        )
        sites.experts(
            layer,
            router,
            config.require("num_local_experts", Count),
            config.require("intermediate_size", Count),
            module="mlp.experts",
            gate_up=("gate_up_proj",),
            activation="swiglu_oai",
            swiglu_limit=config.get("swiglu_limit", Positive, 7.0),
            bias=True,
            alternates=True,
        )
    return sites.describe(on_disk, "core.models.gpt_oss.modules:build", shape.rope.max_positions, batch_invariant=True)


_TINY = {
    "model_type": "gpt_oss",
    "head_dim": 32,
    "sliding_window": 9,
    "num_local_experts": 8,
    "num_experts_per_tok": 3,
    "swiglu_limit": 1.5,
    "rope_scaling": _YARN | {"factor": 4.0, "original_max_position_embeddings": 64},
}
FAMILY = ModelFamily(
    name="gpt_oss",
    architectures=["GptOssForCausalLM"],
    describe=describe,
    tiny_configs={"gpt-oss": _TINY},
    pipelined=True,
)
