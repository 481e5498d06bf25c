"""Reads Muse Glimmer's config, and describes its text model's sites and tensors, without torch."""

from collections.abc import Container
from dataclasses import dataclass
from typing import Annotated, Any

from msgspec import Meta

from core.api.models import (
    Config,
    Count,
    Frame,
    Heads,
    ModelDescription,
    ModelFamily,
    Positive,
    Rope,
    Sites,
    Theta,
    per_layer,
    read_rope,
    read_sliding_layers,
)

ROOT = "model.language_model"
_TOWER = ("vision_tower.", "vision_adapter.", "vision_projection.", "perception_emb_norm.")
_TINY_TEXT: dict[str, Any] = {
    "num_hidden_layers": 3,
    "head_dim": 24,
    "sliding_window": 7,
    "rms_norm_eps": 1e-3,
    "post_norm_eps": 1e-1,
    "qk_scale_factor": 1.7,
    "output_multiplier": 0.8,
    "final_logit_softcapping": 3.0,
    "rope_parameters": {"rope_type": "default", "rope_theta": 900.0},
    "bos_token_id": None,
}
_TINY_TOWER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}


@dataclass(frozen=True, slots=True, kw_only=True)
class MuseShape:
    """The sizes and settings of Muse Glimmer's text model."""

    frame: Frame
    width: int
    heads: Heads
    attention_scale: float
    attention_bias: bool
    windows: list[int]
    """Each layer's sliding window; 0 for full attention."""
    rope: Rope
    rotates: list[bool]
    """Whether each layer applies RoPE. In the published model, the sliding-window layers do."""
    norm_eps: float
    post_norm_eps: float
    """The epsilon of the norms of each block's output."""
    logit_scale: float
    logit_cap: float


def read_shape(config: Config) -> MuseShape:
    text = config.section("text_config")
    if not text.values:
        raise config.error("text_config", "is missing; only checkpoints in transformers' format are supported")
    if (activation := text.get("hidden_activation", str, "silu")) != "silu":
        raise text.error("hidden_activation", f"is {activation!r}; only silu is supported")
    frame = Frame(*(text.require(key, Count) for key in ("hidden_size", "num_hidden_layers", "vocab_size")))
    heads = Heads(*(text.require(key, Count) for key in ("num_attention_heads", "num_key_value_heads", "head_dim")))
    heads.check(text)
    is_local = [(frame.layers - 1 - layer) % 4 != 0 for layer in range(frame.layers)]
    theta = text.section("rope_parameters").get("rope_theta", Theta) or text.get("rope_theta", Theta, 1e4)
    thetas = per_layer(text, "layer_rope_theta", Annotated[float, Meta(ge=0)], [theta * each for each in is_local])
    if set(thetas) - {0, theta}:
        raise text.error("layer_rope_theta", f"may hold only 0 and the model's rope_theta, which is {theta}")
    return MuseShape(
        frame=frame,
        width=text.require("intermediate_size", Count),
        heads=heads,
        attention_scale=text.get("qk_scale_factor", Positive, 3.87) * heads.dim**-0.5,
        attention_bias=text.get("attention_bias", bool, False),
        windows=[text.get("sliding_window", Count, 2048) * each for each in read_sliding_layers(text, is_local)],
        rope=read_rope(text, heads.dim),
        rotates=[each > 0 for each in thetas],
        norm_eps=text.get("rms_norm_eps", Positive, 1e-5),
        post_norm_eps=text.get("post_norm_eps", Positive, 1e-8),
        logit_scale=text.get("output_multiplier", Positive, 26**-0.5),
        logit_cap=text.get("final_logit_softcapping", Positive, 20.0),
    )


def describe(config: Config, on_disk: Container[str]) -> ModelDescription:
    shape = read_shape(config)
    sites, bias = Sites(config, shape.frame), shape.attention_bias
    for layer, window in enumerate(shape.windows):
        name = f"{ROOT}.layers.{layer}"
        site = shape.heads.site(f"{name}.self_attn", layer, shape.attention_scale, window)
        sites.grouped_attention(site, sites.hidden, bias, bias)
        gate, joins = {"gate_proj": site.heads * site.head_dim}, None if bias else f"{site.name}.qkv"
        sites.linear(layer, f"{site.name}.gate", gate, sites.hidden, parallel="column", joins=joins)
        sites.gated_mlp(layer, f"{name}.mlp", shape.width)
        for place in ("input", "post_attention", "pre_feedforward", "post_feedforward"):
            # The stored weights are one less, and adding the one back in 16 bits would round.
            sites.norm(f"{name}.{place}_layernorm", sites.hidden, "float32")
    sites.norm(f"{ROOT}.norm", sites.hidden)
    sites.vocabulary(on_disk, f"{ROOT}.embed_tokens", "lm_head")
    unused = [*_TOWER, *(f"model.{name}" for name in _TOWER)]
    return sites.collected(
        "core.models.muse.modules:MuseGlimmer", shape.rope.max_positions, unused, batch_invariant=True
    )


FAMILY = ModelFamily(
    name="muse_glimmer",
    architectures=("MuseGlimmerForConditionalGeneration",),
    describe=describe,
    tiny_configs={
        "muse-glimmer": {
            "model_type": "muse_glimmer",
            "text_config": _TINY_TEXT,
            "vision_config": _TINY_TOWER,
            "out_hidden_size": 32,
            "projector_hidden_size": 8,
        }
    },
    pipelined=True,
)
