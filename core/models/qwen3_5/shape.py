"""Reads the sizes and settings of Qwen3.5 and Qwen3-Next from a config."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from core.api.models import Config, Count, Frame, Heads, MTPLayout, Positive, Rope, per_layer, read_rope

NEXT = "Qwen3NextForCausalLM"
_DENSE = ("Qwen3_5ForCausalLM", "Qwen3_5ForConditionalGeneration")
ARCHITECTURES = (*_DENSE, "Qwen3_5MoeForCausalLM", "Qwen3_5MoeForConditionalGeneration", NEXT)
MTP_PREFIX = "mtp."
MTP_LAYER = "mtp.layers.0"
MTP_LAYOUT = MTPLayout(
    token_norm="mtp.pre_fc_norm_embedding",
    hidden_norm="mtp.pre_fc_norm_hidden",
    join="mtp.fc",
    attention_norm=f"{MTP_LAYER}.input_layernorm",
    mlp_norm=f"{MTP_LAYER}.post_attention_layernorm",
    final_norm="mtp.norm",
    norm_offset=1,
)


@dataclass(frozen=True, slots=True, kw_only=True)
class QwenShape:
    """The sizes and settings that the description and the modules both need."""

    frame: Frame
    heads: Heads
    rope: Rope
    norm_eps: float
    is_recurrent: tuple[bool, ...]
    """Whether each layer has Gated DeltaNet in place of attention."""


def is_multimodal(config: Config) -> bool:
    return config.architecture.endswith("ForConditionalGeneration")


def text_config(config: Config) -> Config:
    """Return the config of the text model. A text-only fine-tune may keep the nesting of its multimodal base."""
    return config.section("text_config") if is_multimodal(config) or "text_config" in config.values else config


def find_root(config: Config, exists: Callable[[str], bool]) -> str:
    """Return the prefix of the text model's tensor names: the published one, unless the files use the other."""
    roots = ["model.language_model", "model"] if is_multimodal(config) else ["model", "model.language_model"]
    return next((root for root in roots if exists(f"{root}.norm.weight")), roots[0])


def read_shape(config: Config) -> QwenShape:
    text = text_config(config)
    if (activation := text.get("hidden_act", str, "silu")) not in ("silu", "swish"):
        raise text.error("hidden_act", f"is {activation!r}; only silu is supported")
    if not text.get("attn_output_gate", bool, True):
        raise text.error("attn_output_gate", "is false, which is not supported")
    frame = Frame(*(text.require(key, Count) for key in ("hidden_size", "num_hidden_layers", "vocab_size")))
    queries, keys = (text.require(key, Count) for key in ("num_attention_heads", "num_key_value_heads"))
    heads = Heads(queries, keys, text.get("head_dim", Count, 256))
    heads.check(text)
    interval = text.get("full_attention_interval", Count, 4)
    kinds = ["linear_attention" if (layer + 1) % interval else "full_attention" for layer in range(frame.layers)]
    kinds = per_layer(text, "layer_types", Literal["linear_attention", "full_attention"], kinds)
    if "full_attention" not in kinds:
        raise text.error("layer_types", "has no full_attention layer, and at least one is needed")
    return QwenShape(
        frame=frame,
        heads=heads,
        # M-RoPE gives a text token the same position on all three axes, which makes it plain RoPE.
        rope=read_rope(text, heads.dim, partial_by_default=0.25),
        norm_eps=text.get("rms_norm_eps", Positive, 1e-6),
        is_recurrent=tuple(kind == "linear_attention" for kind in kinds),
    )


def is_sparse(config: Config, layer: int) -> bool:
    """Whether a layer has experts. Only Qwen3-Next can mix them with dense MLPs."""
    if config.architecture != NEXT:
        return config.architecture not in _DENSE
    on_step = (layer + 1) % config.get("decoder_sparse_step", Count, 1) == 0
    has_experts = config.require("num_experts", int) > 0
    return bool(has_experts and on_step and layer not in config.get("mlp_only_layers", list[int], []))
