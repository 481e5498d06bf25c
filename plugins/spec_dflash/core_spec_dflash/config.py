"""Reads a DFlash draft's config, in either of its two published spellings."""

from dataclasses import dataclass
from typing import Annotated, Any

from msgspec import Meta

from core.api.models import Config, Count, Heads, Positive, Rope, read_rope, read_sliding_layers

DFLASH, MUSE = ARCHITECTURES = "DFlashDraftModel", "MuseGlimmerAssistantModel"

_Index = Annotated[int, Meta(ge=0)]
_VARIANTS = {
    "markov_rank": "DSpark",
    "conv_kernel_size": "DFlash2",
    "selector_rank": "DFlash2",
    "projector_type": "a variant of DFlash",
}
"""The keys that mark a draft with more parts than DFlash has, some of which keep DFlash's architecture name."""


@dataclass(frozen=True, slots=True)
class Mask:
    """What the queries of one layer see."""

    window: int
    """A query sees the positions that are fewer than this many away from it. 0 means all."""
    causal: bool


@dataclass(frozen=True, slots=True, kw_only=True)
class DFlashShape:
    """The sizes and settings of a DFlash draft."""

    heads: Heads
    masks: tuple[Mask, ...]
    """One for each layer."""
    rope: Rope
    norm_eps: float
    block_size: int
    mask_token: int
    target_layers: tuple[int, ...]
    """The target's layers whose outputs make up the context."""
    embedding_scale: float
    fc: str
    """The module that projects the target's hidden states."""
    context_norm: str
    """The module that normalizes that projection."""


def holder(config: Config, key: str) -> Config:
    """Return the part of the config to read a key from: `dflash_config`, unless only the top level has the key."""
    section = config.section("dflash_config")
    return config if key in config.values and key not in section.values else section


def read_shape(config: Config) -> DFlashShape:
    """Read the draft's config. Raises `CheckpointError` if it is invalid, or is of an unsupported variant."""

    def get(key: str, kind: Any, default: Any = None) -> Any:
        return holder(config, key).get(key, kind, default)

    def require(key: str, kind: Any) -> Any:
        return holder(config, key).require(key, kind)

    for key, variant in _VARIANTS.items():
        if get(key, Any):
            raise holder(config, key).error(key, f"is set, so this is {variant}, which is not supported")
    is_muse, queries = config.architecture == MUSE, config.require("num_attention_heads", Count)
    heads = Heads(queries, config.get("num_key_value_heads", Count, queries), config.get("head_dim", Count, 128))
    heads.check(config)
    return DFlashShape(
        heads=heads,
        masks=_read_masks(config),
        rope=read_rope(config, heads.dim, default_theta=5e5 if is_muse else 1e4),
        norm_eps=config.get("rms_norm_eps", Positive, 1e-5 if is_muse else 1e-6),
        block_size=get("block_size", Annotated[int, Meta(ge=2)], 16),
        mask_token=require("mask_token_id", _Index),
        target_layers=tuple(require("target_layer_ids", Annotated[list[_Index], Meta(min_length=1)])),
        embedding_scale=get("input_embedding_scale", Positive, 1.0),
        fc="encoder.fc" if is_muse else "fc",
        context_norm="encoder.output_norm_enc" if is_muse else "hidden_norm",
    )


def _read_masks(config: Config) -> tuple[Mask, ...]:
    is_muse = config.architecture == MUSE
    sliding = read_sliding_layers(config, [is_muse] * config.require("num_hidden_layers", Count))
    window = config.require("sliding_window", Count) if any(sliding) else 0
    if is_muse:  # Its window includes the position that is exactly `sliding_window` away.
        return tuple(Mask(window + 1 if slides else 0, causal=False) for slides in sliding)
    return tuple(Mask(window if slides else 0, config.get("is_causal", bool, slides)) for slides in sliding)
