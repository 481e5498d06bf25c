"""Reads the layer pattern and the other settings of Nemotron-H and Nemotron 3 from a config."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta

from core.api.models import Config, Count, Frame, Heads, MTPLayout, Positive

Mixer = Literal["mamba", "attention", "mlp", "moe"]
"""The one block that a layer has."""

MTP_PREFIX = "mtp."
MTP_ATTENTION, MTP_MLP = "mtp.layers.0", "mtp.layers.1"
MTP_LAYOUT = MTPLayout(
    token_norm=f"{MTP_ATTENTION}.enorm",
    hidden_norm=f"{MTP_ATTENTION}.hnorm",
    join=f"{MTP_ATTENTION}.eh_proj",
    attention_norm=f"{MTP_ATTENTION}.norm",
    mlp_norm=f"{MTP_MLP}.norm",
    final_norm=f"{MTP_MLP}.final_layernorm",
)
_SPELLINGS: dict[Mixer, tuple[str, ...]] = {
    "mamba": ("M", "mamba", "linear_attention"),
    "attention": ("*", "attention", "full_attention"),
    "mlp": ("-", "mlp"),
    "moe": ("E", "moe"),
}
_MIXERS = {spelling: mixer for mixer, spellings in _SPELLINGS.items() for spelling in spellings}
_LAYERS = Meta(min_length=1, max_length=1024)


@dataclass(frozen=True, slots=True, kw_only=True)
class NemotronShape:
    """The sizes and settings that the description and the modules both need."""

    frame: Frame
    mixers: tuple[Mixer, ...]
    heads: Heads
    norm_eps: float


def find_root(exists: Callable[[str], bool]) -> str:
    """Return the prefix of the layers' tensor names: the published one, unless the files use transformers' own."""
    return "model" if exists("model.norm_f.weight") else "backbone"


def read_mixers(config: Config, prefix: str = "", default: str | None = None) -> tuple[Mixer, ...]:
    """Read each layer's block, from a list of names or a string of letters. The MTP layers' keys have a `prefix`."""
    names = config.get(key := f"{prefix}layers_block_type", Annotated[list[str], _LAYERS])
    names = names or config.get(key := f"{prefix}hybrid_override_pattern", Annotated[str, _LAYERS], default)
    if not names:
        raise config.error(key, "is missing")
    if unknown := [name for name in names if name not in _MIXERS]:
        raise config.error(key, f"has the layer {unknown[0]!r}; supported are {', '.join(_MIXERS)}")
    return tuple(_MIXERS[name] for name in names)


def read_shape(config: Config) -> NemotronShape:
    config.require_value("mlp_hidden_act", "relu2")
    config.require_value("mamba_hidden_act", "silu")
    if "attention" not in (mixers := read_mixers(config)):
        raise config.error("hybrid_override_pattern", "has no attention layer, and at least one is needed")
    head_dim = config.get("head_dim", Count) or config.get("attention_head_dim", Count, 128)
    heads = Heads(config.require("num_attention_heads", Count), config.require("num_key_value_heads", Count), head_dim)
    heads.check(config)
    return NemotronShape(
        frame=Frame(config.require("hidden_size", Count), len(mixers), config.require("vocab_size", Count)),
        mixers=mixers,
        heads=heads,
        norm_eps=config.get("layer_norm_epsilon", Positive, 1e-5),
    )
