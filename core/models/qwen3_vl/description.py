"""Describes the sites, tensors and tower of Qwen3-VL, without torch."""

from collections.abc import Container
from dataclasses import dataclass

from core.api.models import (
    Config,
    Count,
    Frame,
    Heads,
    ModelDescription,
    ModelFamily,
    Positive,
    Rope,
    Router,
    Sites,
    Tower,
    read_rope,
)
from core.models.llama.description import is_sparse_qwen_layer
from core.models.qwen3_vl.tiny import TINY_CONFIGS
from core.models.qwen3_vl.tower import PREFIXES, describe_tower

DENSE, MOE = ARCHITECTURES = ("Qwen3VLForConditionalGeneration", "Qwen3VLMoeForConditionalGeneration")
ROOT = "model.language_model"


@dataclass(frozen=True, slots=True, kw_only=True)
class TextShape:
    """The sizes and settings of the text model."""

    frame: Frame
    heads: Heads
    rope: Rope
    norm_eps: float


def read_shape(config: Config) -> TextShape:
    text = config.section("text_config")
    if (activation := text.get("hidden_act", str, "silu")) not in ("silu", "swish"):
        raise text.error("hidden_act", f"is {activation!r}; only silu is supported")
    frame = Frame(*(text.require(key, Count) for key in ("hidden_size", "num_hidden_layers", "vocab_size")))
    queries, keys = (text.require(key, Count) for key in ("num_attention_heads", "num_key_value_heads"))
    head_dim = text.get("head_dim", Count, 128 if config.architecture == DENSE else frame.hidden // queries)
    heads = Heads(queries, keys, head_dim)
    heads.check(text)
    rope = read_rope(text, head_dim, default_theta=5e5)
    return TextShape(frame=frame, heads=heads, rope=rope, norm_eps=text.get("rms_norm_eps", Positive, 1e-6))


def describe(config: Config, on_disk: Container[str]) -> ModelDescription:
    shape, text = read_shape(config), config.section("text_config")
    sites, bias = Sites(config, shape.frame), text.get("attention_bias", bool, False)
    for layer in sites.layers:
        name = f"{ROOT}.layers.{layer}"
        site = shape.heads.site(f"{name}.self_attn", layer, shape.heads.dim**-0.5, 0)
        sites.grouped_attention(site, sites.hidden, bias, bias)
        _add_feed_forward(sites, config, layer, f"{name}.mlp")
        for norm in ("q_norm", "k_norm"):
            sites.norm(f"{site.name}.{norm}", site.head_dim)
        for norm in ("input_layernorm", "post_attention_layernorm"):
            sites.norm(f"{name}.{norm}", sites.hidden)
    sites.norm(f"{ROOT}.norm", sites.hidden)
    sites.vocabulary(on_disk, f"{ROOT}.embed_tokens", "lm_head", text.get("tie_word_embeddings", bool, False))
    return sites.collected(
        "core.models.qwen3_vl.modules:build", shape.rope.max_positions, PREFIXES, batch_invariant=True
    )


def describe_towers(config: Config, preprocessor: Config, on_disk: Container[str]) -> list[Tower]:
    return [describe_tower(config, preprocessor, on_disk, read_shape(config).rope, (24, 20, 20), deepstack=True)]


def _add_feed_forward(sites: Sites, config: Config, layer: int, name: str) -> None:
    text = config.section("text_config")
    if not (config.architecture == MOE and is_sparse_qwen_layer(text, layer)):
        sites.gated_mlp(layer, name, text.require("intermediate_size", Count))
        return
    if not text.get("norm_topk_prob", bool, True):
        raise text.error("norm_topk_prob", "is false, which is not supported")
    top_k = text.require("num_experts_per_tok", Count)
    router = Router(weight=f"{name}.gate.weight", top_k=top_k, routing="softmax_renormalized")
    count = text.get("num_experts", Count) or text.require("num_local_experts", Count)
    sites.experts(layer, router, count, text.require("moe_intermediate_size", Count), name=f"{name}.experts")


FAMILY = ModelFamily(
    name="qwen3_vl",
    architectures=ARCHITECTURES,
    describe=describe,
    tiny_configs=TINY_CONFIGS,
    describe_towers=describe_towers,
    pipelined=True,
)
