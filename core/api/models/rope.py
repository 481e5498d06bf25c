"""Computes RoPE frequencies from a config, without torch."""

import math
from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta

from core.api.models.config import LARGEST, Config, Count, Positive

Theta = Annotated[float, Meta(gt=1, le=LARGEST)]
"""The type of a config field that holds a RoPE base."""
_Weight = Annotated[float, Meta(ge=0, le=LARGEST)]
_PARTIAL = "partial_rotary_factor"


@dataclass(frozen=True, slots=True)
class Rope:
    """The parameters of a model's rotary position embedding, after any scaling."""

    frequencies: tuple[float, ...]
    """The rotation of each pair of values, in radians per position."""
    magnitude: float
    """The factor by which the cosines and sines are multiplied."""
    max_positions: int
    whole_head_scale: float = 1.0
    """The factor by which DeepSeek's YaRN scales whole queries and keys, including their parts without RoPE."""

    @property
    def dim(self) -> int:
        """The number of values of a head that are rotated."""
        return 2 * len(self.frequencies)


def read_rope(config: Config, dim: int, default_theta: float = 1e4, partial_by_default: float | None = None) -> Rope:
    """Read a config's RoPE, from `rope_scaling` and `rope_theta` or from transformers 5's `rope_parameters`.

    A family that can rotate only part of a head of `dim` values gives its default for `partial_rotary_factor` as
    `partial_by_default`, and reads the result's `dim`. For any other family, a factor other than 1 is refused.
    """
    saved, legacy = config.section("rope_parameters"), config.section("rope_scaling")
    # An override in the old spelling must win over the new one that the file was saved with.
    scaling = legacy if legacy.values else saved
    theta = config.get("rope_theta", Theta, default_theta)
    fraction, source = 1.0 if partial_by_default is None else partial_by_default, config
    for holder in (saved, config, legacy) if legacy.values else (config, saved):
        if (given := holder.get(_PARTIAL, Positive)) is not None:
            fraction, source = given, holder
        if partial_by_default is None and fraction != 1:
            raise holder.error(_PARTIAL, "must be 1 for this architecture")
    # The tolerance is for a fraction that a family has computed from a number of values.
    if (rotated := int(dim * fraction + 1e-9)) not in (dim, *range(2, dim, 2)):
        raise source.error(_PARTIAL, f"is {fraction}, so RoPE would turn {rotated} of {dim} values, not whole pairs")
    # Beside the old spelling of the scaling, transformers takes the base in the old spelling too.
    if not (legacy.values and config.values.get("rope_theta")):
        theta = saved.get("rope_theta", Theta, theta)
    return scaled_rope(scaling, theta, rotated, config.require("max_position_embeddings", Count))


def scaled_rope(scaling: Config, theta: float, dim: int, positions: int) -> Rope:
    """Compute the RoPE of `dim` rotated values under a config's scaling: default, dynamic, linear, llama3, yarn."""
    theta = scaling.get("rope_theta", Theta, theta)
    plain = tuple(theta ** (-2 * pair / dim) for pair in range(dim // 2))

    match scaling.get("rope_type", str, scaling.get("type", str, "default")):
        case "default":
            return Rope(plain, 1.0, positions)
        case "dynamic":
            if scaling.get("alpha", float):
                raise scaling.error("alpha", "is not supported")
            return Rope(plain, 1.0, positions)  # Dynamic NTK scaling changes nothing up to this length.
        case "linear":
            factor = scaling.require("factor", Positive)
            return Rope(tuple(frequency / factor for frequency in plain), 1.0, int(positions * factor))
        case "llama3":
            return Rope(_llama3(scaling, plain), 1.0, positions)
        case "yarn":
            return _yarn(scaling, plain, theta, positions)
        case other:
            raise scaling.error("rope_type", f"is {other!r}; supported are default, dynamic, linear, llama3 and yarn")


def _blend(frequency: float, factor: float, stretched_fraction: float) -> float:
    """Interpolate between a frequency and that frequency divided by `factor`."""
    fraction = min(max(stretched_fraction, 0.0), 1.0)
    return frequency * (1 - fraction + fraction / factor)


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

    def mscale(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    own, shared = scaling.get("mscale", _Weight), scaling.get("mscale_all_dim", _Weight)
    magnitude = scaling.get("attention_factor", Positive, mscale(own) / mscale(shared) if own and shared else mscale(1))
    return Rope(frequencies, magnitude, max(positions, int(trained * factor)), mscale(shared or 0))
