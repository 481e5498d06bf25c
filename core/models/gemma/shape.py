"""Reads Gemma's config. Published configs leave out whatever equals the default of transformers' config class."""

from dataclasses import dataclass
from statistics import NormalDist
from typing import Annotated

from msgspec import Meta

from core.api.models import (
    Config,
    Count,
    Frame,
    Heads,
    Positive,
    Rope,
    Theta,
    per_layer,
    read_sliding_layers,
    scaled_rope,
)

_GELU = "gelu_pytorch_tanh"
_Fraction = Annotated[float, Meta(ge=0, lt=1)]


@dataclass(frozen=True, slots=True, kw_only=True)
class GemmaShape:
    """The sizes and settings that Gemma 3, 3n and 4 have in common."""

    frame: Frame
    context: int
    heads: dict[int, Heads]
    """The heads of each window size, since in Gemma 4 sliding-window and full layers differ in them."""
    attention_scale: float
    attention_bias: bool
    norm_eps: float
    norm_offset: float
    """What is added to each norm's stored weight: 1 for Gemma 3, and 0 for later models."""
    norms_values: bool
    logit_cap: float | None
    ropes: dict[int, Rope]
    """The RoPE of each window size, since sliding-window and full layers differ in it."""
    windows: list[int]
    """Each layer's sliding window; 0 for full attention."""
    kv_sources: list[int | None]
    """For each layer, the earlier layer whose KV cache it reads, or None if it has its own."""
    widths: list[int]
    """Each layer's MLP intermediate size."""


@dataclass(frozen=True, slots=True, kw_only=True)
class NanoShape:
    """The sizes and settings that only Gemma 3n has."""

    streams: int
    scales_output: bool
    laurel_rank: int
    input_vocabulary: int
    input_width: int
    """The width of each layer's per-layer embedding. `input_vocabulary` is the vocabulary of those embeddings."""
    cutoffs: list[float | None]
    """Each layer's sparsity threshold, in standard deviations above its gates' mean; None for a dense layer."""


def is_nano(config: Config) -> bool:
    """Whether the model is Gemma 3n rather than Gemma 3."""
    return config.architecture.startswith("Gemma3n")


def has_towers(config: Config) -> bool:
    """Whether the checkpoint is multimodal, with the text model's config nested inside its own."""
    return config.architecture.endswith("ForConditionalGeneration")


def text_config(config: Config) -> Config:
    return config.section("text_config") if has_towers(config) else config


def read_shape(config: Config) -> GemmaShape:
    text, nano = text_config(config), is_nano(config)

    def count(key: str, gemma3: int, gemma3n: int) -> int:
        return int(text.get(key, Count, gemma3n if nano else gemma3))

    if (activation := text.get("hidden_activation", str, _GELU)) != _GELU:
        raise text.error("hidden_activation", f"is {activation!r}; only {_GELU} is supported")
    for key, kind in [("attn_logit_softcapping", float), ("use_bidirectional_attention", bool)]:
        if text.get(key, kind):
            raise text.error(key, "is set, which is not supported")
    layers = count("num_hidden_layers", 26, 35)
    heads = Heads(count("num_attention_heads", 8, 8), count("num_key_value_heads", 4, 2), count("head_dim", 256, 256))
    heads.check(text)
    period = 5 if nano else text.get("sliding_window_pattern", Count, 6)
    slides = read_sliding_layers(text, [(layer + 1) % period != 0 for layer in range(layers)])
    window, context = count("sliding_window", 4096, 512), count("max_position_embeddings", 131_072, 32_768)
    windows = [window if each else 0 for each in slides]
    return GemmaShape(
        frame=Frame(count("hidden_size", 2304, 2048), layers, count("vocab_size", 262_208, 262_400)),
        context=context,
        heads=dict.fromkeys(windows, heads),
        attention_scale=1.0 if nano else text.get("query_pre_attn_scalar", Positive, 256) ** -0.5,
        attention_bias=text.get("attention_bias", bool, False),
        norm_eps=text.get("rms_norm_eps", Positive, 1e-6),
        norm_offset=0.0 if nano else 1.0,
        norms_values=nano,
        logit_cap=text.get("final_logit_softcapping", Positive, 30.0 if nano else None),
        ropes={each: _read_rope(text, bool(each), heads.dim, context) for each in set(windows)},
        windows=windows,
        kv_sources=read_kv_sources(text, windows, 15) if nano else [None] * layers,
        widths=per_layer(text, "intermediate_size", Count, [16_384 if nano else 9216] * layers),
    )


def read_nano_shape(config: Config, layers: int) -> NanoShape:
    text = text_config(config)
    if text.get("altup_active_idx", int, 0):
        raise text.error("altup_active_idx", "must be 0")
    usual = [0.95 if layer < 10 < layers else 0.0 for layer in range(layers)]
    sparsities = per_layer(text, "activation_sparsity_pattern", _Fraction, usual)
    return NanoShape(
        streams=text.get("altup_num_inputs", Count, 4),
        scales_output=text.get("altup_correct_scale", bool, True),
        laurel_rank=text.get("laurel_rank", Count, 64),
        input_vocabulary=text.get("vocab_size_per_layer_input", Count, 262_144),
        input_width=text.get("hidden_size_per_layer_input", Count, 256),
        cutoffs=[NormalDist().inv_cdf(sparsity) if sparsity else None for sparsity in sparsities],
    )


def _read_rope(text: Config, slides: bool, dim: int, context: int) -> Rope:
    """Read one layer type's RoPE. The older `rope_scaling` covers full layers only, and overrides the newer form."""
    saved = text.section("rope_parameters").section("sliding_attention" if slides else "full_attention")
    legacy = text.section("rope_scaling")
    theta = text.get("rope_local_base_freq", Theta, 1e4) if slides else text.get("rope_theta", Theta, 1e6)
    scaling = legacy if legacy.values and not slides else saved
    return scaled_rope(scaling, saved.get("rope_theta", Theta, theta), dim, context)


def read_kv_sources(text: Config, windows: list[int], shared_by_default: int) -> list[int | None]:
    """Return each layer's KV source. A KV-sharing layer reads the last cache of its own type, sliding or full."""
    shared = text.get("num_kv_shared_layers", Annotated[int, Meta(ge=0)], shared_by_default)
    storing = max(len(windows) - shared, 0)
    last_of_kind = {window: layer for layer, window in enumerate(windows[:storing])}
    if set(windows) - last_of_kind.keys():
        raise text.error("num_kv_shared_layers", f"is {shared}, which leaves a kind of layer with no cache to read")
    return [None if layer < storing else last_of_kind[window] for layer, window in enumerate(windows)]
