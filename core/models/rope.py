"""Rotary frequencies, worked out from a config without torch."""

import math
from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta

from core.checkpoint.config import LARGEST, Config, Count, Positive

Theta = Annotated[float, Meta(gt=1, le=LARGEST)]
_Weight = Annotated[float, Meta(ge=0, le=LARGEST)]


@dataclass(frozen=True, slots=True)
class Rope:
    frequencies: tuple[float, ...]
    """Radians a position, for each pair of values."""
    magnitude: float
    """Multiplies the cosines and sines."""
    max_positions: int
    whole_head_gain: float = 1.0
    """DeepSeek's YaRN scales queries and keys by this, their plain parts too."""


def read_rope(config: Config, dim: int, default_theta: float = 1e4) -> Rope:
    """Accepts both `rope_scaling` with a top-level `rope_theta`, and transformers 5's `rope_parameters`."""
    saved, legacy = config.section("rope_parameters"), config.section("rope_scaling")
    # An override in the old spelling must win over the new one that the file was saved with.
    scaling = legacy if legacy.values else saved
    theta = config.get("rope_theta", Theta, default_theta)
    for holder in (config, scaling):
        if holder.get("partial_rotary_factor", float, 1.0) != 1:
            raise holder.error("partial_rotary_factor", "must be 1 for this architecture")
    theta, positions = saved.get("rope_theta", Theta, theta), config.require("max_position_embeddings", Count)
    return scaled_rope(scaling, theta, dim, positions)


def scaled_rope(scaling: Config, theta: float, dim: int, positions: int) -> Rope:
    theta = scaling.get("rope_theta", Theta, theta)
    plain = tuple(theta ** (-2 * pair / dim) for pair in range(dim // 2))

    match scaling.get("rope_type", str, scaling.get("type", str, "default")):
        case "default":
            return Rope(plain, 1.0, positions)
        case "linear":
            factor = scaling.require("factor", Positive)
            return Rope(tuple(frequency / factor for frequency in plain), 1.0, int(positions * factor))
        case "llama3":
            return Rope(_llama3(scaling, plain), 1.0, positions)
        case "yarn":
            return _yarn(scaling, plain, theta, positions)
        case other:
            raise scaling.error("rope_type", f"is {other!r}; supported are default, linear, llama3 and yarn")


def _blend(frequency: float, factor: float, stretched_share: float) -> float:
    share = min(max(stretched_share, 0.0), 1.0)
    return frequency * (1 - share + share / factor)


def _llama3(scaling: Config, plain: tuple[float, ...]) -> tuple[float, ...]:
    factor = scaling.require("factor", Positive)
    low, high = scaling.require("low_freq_factor", Positive), scaling.require("high_freq_factor", Positive)
    trained = scaling.require("original_max_position_embeddings", Count)
    if high <= low:
        raise scaling.error("high_freq_factor", "must be above low_freq_factor")
    turns = [trained * frequency / math.tau for frequency in plain]
    return tuple(_blend(f, factor, (high - n) / (high - low)) for f, n in zip(plain, turns, strict=True))


def _yarn(scaling: Config, plain: tuple[float, ...], theta: float, positions: int) -> Rope:
    trained = scaling.get("original_max_position_embeddings", Count, positions)
    factor = scaling.get("factor", Positive, positions / trained)
    dim = 2 * len(plain)

    def pair_that_turns(times: float) -> float:
        return dim * math.log(trained / (times * math.tau)) / (2 * math.log(theta))

    first = pair_that_turns(scaling.get("beta_fast", Positive, 32))
    last = pair_that_turns(scaling.get("beta_slow", Positive, 1))
    if scaling.get("truncate", bool, True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, dim - 1)
    frequencies = tuple(_blend(f, factor, (i - first) / (last - first or 1e-3)) for i, f in enumerate(plain))

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    own, shared = scaling.get("mscale", _Weight), scaling.get("mscale_all_dim", _Weight)
    magnitude = scaling.get("attention_factor", Positive, gain(own) / gain(shared) if own and shared else gain(1))
    return Rope(frequencies, magnitude, max(positions, int(trained * factor)), gain(shared or 0))
