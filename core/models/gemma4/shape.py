"""Reads Gemma 4's config, with the defaults of transformers' config class."""

from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta

from core.api.models import Config, Count, Frame, Heads, Positive, Rope, Theta, read_sliding_layers, scaled_rope
from core.models.gemma.shape import GemmaShape, has_towers, read_kv_sources, text_config

_PLACEHOLDERS = {"image_token_id": 258_880, "audio_token_id": 258_881, "video_token_id": 258_884}
_Whole = Annotated[int, Meta(ge=0, lt=2**31)]


@dataclass(frozen=True, slots=True)
class Experts:
    """The sizes of the routed experts, which every layer of an MoE model has beside its dense MLP."""

    count: int
    top_k: int
    width: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Gemma4Shape(GemmaShape):
    """The sizes and settings of Gemma 4's text model."""

    keys_as_values: bool
    """Whether full-attention layers have no `v_proj`, and take the key projection, before its norm, as the values."""
    bidirectional_images: bool
    """Whether an image's tokens see each other in the sliding-window layers."""
    experts: Experts | None
    input_vocabulary: int
    input_width: int
    """The width of each layer's per-layer embedding, or 0. `input_vocabulary` is the vocabulary of those embeddings."""
    placeholders: tuple[int, ...]
    """The ids that stand for images, audio and video. They are embedded as `padding` is."""
    padding: int


def read_shape(config: Config) -> Gemma4Shape:
    text = text_config(config)
    text.require_value("hidden_activation", "gelu_pytorch_tanh")
    bidirectional = text.get("use_bidirectional_attention", Literal["vision", "all"])
    if bidirectional == "all":
        raise text.error("use_bidirectional_attention", "is 'all', but only causal models are served")
    layers, vocabulary = text.get("num_hidden_layers", Count, 30), text.get("vocab_size", Count, 262_144)
    slides = read_sliding_layers(text, [(layer + 1) % 6 != 0 for layer in range(layers)])
    slides[-1] = False  # transformers does this whatever `layer_types` says.
    windows = [text.get("sliding_window", Count, 512) if each else 0 for each in slides]
    context, keys_as_values = text.get("max_position_embeddings", Count, 131_072), text.get("attention_k_eq_v", bool)
    heads, kv_sources = _read_heads(text, windows, keys_as_values), read_kv_sources(text, windows, 0)
    width, doubles = text.get("intermediate_size", Count, 9216), text.get("use_double_wide_mlp", bool)
    placeholders = [config.get(key, _Whole, usual) for key, usual in _PLACEHOLDERS.items() if has_towers(config)]
    return Gemma4Shape(
        frame=Frame(text.get("hidden_size", Count, 2304), layers, vocabulary),
        context=context,
        heads=heads,
        attention_scale=1.0,
        attention_bias=text.get("attention_bias", bool, False),
        norm_eps=text.get("rms_norm_eps", Positive, 1e-6),
        norm_offset=0.0,
        norms_values=True,
        logit_cap=text.get("final_logit_softcapping", Positive),
        ropes={window: _read_rope(text, bool(window), each.dim, context) for window, each in heads.items()},
        windows=windows,
        kv_sources=kv_sources,
        widths=[2 * width if doubles and source is not None else width for source in kv_sources],
        keys_as_values=bool(keys_as_values),
        bidirectional_images=bidirectional == "vision" and has_vision(config),
        experts=_read_experts(text) if text.get("enable_moe_block", bool) else None,
        input_vocabulary=text.get("vocab_size_per_layer_input", _Whole, 262_144),
        input_width=text.get("hidden_size_per_layer_input", _Whole, 256),
        placeholders=tuple(each for each in placeholders if each < vocabulary),
        padding=text.get("pad_token_id", Annotated[int, Meta(ge=0, lt=vocabulary)], 0),
    )


def has_vision(config: Config) -> bool:
    """Whether the config describes a vision tower."""
    return has_towers(config) and bool(config.section("vision_config").values)


def _read_heads(text: Config, windows: list[int], keys_as_values: bool) -> dict[int, Heads]:
    """Read the heads of each window size. Publishers write `global_head_dim`, and transformers `per_layer_config`."""
    usual = {"num_key_value_heads": text.get("num_key_value_heads", Count, 4)}
    usual["head_dim"] = text.get("head_dim", Count, 256)
    by_layer = text.get("per_layer_config", dict[str, dict[str, Count]])
    if by_layer is None:
        full = {"head_dim": text.get("global_head_dim", Count, 512)}
        if (kv_heads := text.get("num_global_key_value_heads", Count)) and keys_as_values:
            full["num_key_value_heads"] = kv_heads
        by_layer = {str(layer): full for layer, window in enumerate(windows) if not window}
    changes, heads = {key.lstrip("0") or "0": each for key, each in by_layer.items()}, dict[int, Heads]()
    for layer, window in enumerate(windows):
        own = usual | changes.get(str(layer), {})
        if unknown := sorted(own.keys() - usual.keys()):
            raise text.error("per_layer_config", f"sets {unknown[0]}, which is not supported")
        sizes = Heads(text.get("num_attention_heads", Count, 8), own["num_key_value_heads"], own["head_dim"])
        sizes.check(text)
        if heads.setdefault(window, sizes) != sizes:
            raise text.error("per_layer_config", f"gives layer {layer} other heads than earlier layers of its type")
    return heads


def _read_rope(text: Config, slides: bool, dim: int, context: int) -> Rope:
    """Read one layer type's RoPE. `proportional` has a whole head's frequencies, but leaves the slowest pairs still."""
    by_type = text.section("rope_parameters")
    rope = by_type.section("sliding_attention" if slides else "full_attention")
    if by_type.values and not rope.values:
        raise text.error("rope_parameters", "must have an entry for each of the layer types")
    if not rope.values and not slides:
        rope = Config({"rope_type": "proportional", "partial_rotary_factor": 0.25})
    theta = rope.get("rope_theta", Theta, 1e4 if slides else 1e6)
    if rope.get("rope_type", str) != "proportional":
        rope.require_value("partial_rotary_factor", 1.0)
        return scaled_rope(rope, theta, dim, context)
    turning = int(rope.get("partial_rotary_factor", Annotated[float, Meta(ge=0, le=1)], 1.0) * dim // 2)
    factor = rope.get("factor", Positive, 1.0)
    return Rope(tuple(theta ** (-2 * n / dim) / factor if n < turning else 0.0 for n in range(dim // 2)), 1.0, context)


def _read_experts(text: Config) -> Experts:
    experts = Experts(*(text.require(key, Count) for key in ("num_experts", "top_k_experts", "moe_intermediate_size")))
    if experts.top_k > experts.count:
        raise text.error("top_k_experts", f"is {experts.top_k}, of {experts.count} to choose from")
    return experts
