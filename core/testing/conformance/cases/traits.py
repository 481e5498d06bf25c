"""Choose the values at which to try a trait, given what an offer accepts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args, get_origin

from msgspec.structs import fields

from core.api import E4M3, UNQUANTIZED, Between, DraftKind, MultipleOf, Need, OneOf
from core.api.offers import Accepted
from core.ops.eager import ACTIVATIONS
from core.testing.conformance.cases.machine import Machine

# For each trait, the typical value and then awkward ones.
_SAMPLES: Mapping[str, Sequence[Any]] = {
    "rows": (256, 328),
    "columns": (256, 328),
    "hidden": (256, 328),
    "intermediate": (128, 328),
    "experts": (16, 12),
    "top_k": (2, 1, 3),
    "groups": (1, 4),
    "kept_groups": (1, 2),
    "ep_size": (1, 2),
    "swiglu_limit": (0.0, 7.0),
    "kv_heads": (2, 1, 3),
    "group_size": (2, 1, 7),
    "head_dim": (128, 40),
    "page_size": (16, 1, 3),
    "window": (0, 20, 150),
    "soft_cap": (0.0, 1.5),
    "latent_dim": (128, 40),
    "rope_dim": (32, 8),
    "value_dim": (64, 40),
    "index_topk": (24, 100),
    "index_heads": (32, 12),
    "index_dim": (64, 40),
    "index_block": (8, 5),
    "compress_ratio": (4, 0, 6, 128),
    "key_heads": (2, 1, 3),
    "key_dim": (32, 40),
    "conv_width": (4, 2),
    "parts": (3, 1, 2),
    "rank": (16, 5, 72),
    "slots": (4, 1, 7),
    "steps": (3,),
    "draft_tokens": (4, 7),
}
# Smaller samples for Triton's interpreter, which takes milliseconds for each tile.
_INTERPRETED: Mapping[str, Sequence[int]] = {"hidden": (64, 144), "intermediate": (32, 48), "experts": (4, 12)}
# Sizes of published models, for a GPU and for timings.
PUBLISHED: Mapping[str, int] = {
    "rows": 4608,
    "columns": 2048,
    "hidden": 2048,
    "intermediate": 768,
    "experts": 64,
    "top_k": 8,
    "kv_heads": 8,
    "group_size": 4,
    "head_dim": 128,
}
PUBLISHED_MLA: Mapping[str, int] = {
    "group_size": 16,
    "head_dim": 192,
    "latent_dim": 512,
    "rope_dim": 64,
    "value_dim": 128,
    "index_topk": 2048,
    "index_heads": 64,
    "index_dim": 128,
}
PUBLISHED_COMPRESSED: Mapping[str, int] = {
    "group_size": 64,
    "head_dim": 512,
    "rope_dim": 64,
    "window": 128,
    "index_topk": 512,
    "index_heads": 64,
    "index_dim": 128,
}
PUBLISHED_BLOCK_SPARSE: Mapping[str, int] = {
    "kv_heads": 4,
    "group_size": 16,
    "index_dim": 128,
    "head_dim": 128,
    "index_topk": 2048,
    "index_block": 128,
}
PUBLISHED_RECURRENT: Mapping[str, Mapping[str, int]] = {
    "gated_delta": {"key_heads": 16, "group_size": 2, "key_dim": 128, "value_dim": 128},
    "mamba2": {"key_heads": 8, "group_size": 8, "key_dim": 128, "value_dim": 64},
}
# Without a GPU, a case has a realistic size in one of these traits at a time, and is narrow in the rest. The size is
# the first one listed that the offer accepts.
WIDE: Mapping[str, Sequence[int]] = {
    **dict.fromkeys(["rows", "columns"], (4608, 2048, 1024)),
    **dict.fromkeys(["hidden", "intermediate"], (2304, 2048, 1024)),
    "experts": (288, 256, 128, 64),
    "kv_heads": (16, 8),
    "group_size": (16,),
    "head_dim": (256,),
    "latent_dim": (512,),
    "key_heads": (16, 8),
    "key_dim": (128,),
    "window": (2100,),
}
WIDE_INTERPRETED: Mapping[str, Sequence[int]] = dict.fromkeys(["rows", "columns", "hidden", "intermediate"], (640,))
# A narrow case has the smallest sizes that the offer takes, from these up.
NARROW: Mapping[str, int] = {
    **dict.fromkeys(["rows", "columns", "hidden", "intermediate", "latent_dim", "value_dim", "index_dim"], 32),
    "experts": 4,
    "kv_heads": 1,
    "group_size": 2,
    "rope_dim": 16,
    "head_dim": 32,
}
_LARGEST = 16384
_LARGEST_BY_TRAIT: Mapping[str, int] = {
    **dict.fromkeys(["window", "index_topk", "experts"], 4096),
    **dict.fromkeys(["page_size", "head_dim", "latent_dim", "rope_dim", "value_dim", "index_dim"], 1024),
    **dict.fromkeys(["kv_heads", "key_heads", "group_size", "index_heads", "draft_tokens", "top_k", "steps"], 256),
    "key_dim": 1024,
    "conv_width": 16,
    "parts": 16,
    "rank": 512,
    "slots": 1024,
    "compress_ratio": 128,
    "index_block": 256,
}
_SPARE_SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 80, 96, 128, 144, 160, 192, 256, 384, 512, 1024, 2048)
_STEPS_INWARD = 16


@dataclass(frozen=True, slots=True)
class Choices:
    """The values to try for one trait of an offer."""

    pool: Sequence[Any]
    """Every value that a case may have, the typical one first."""
    named: Sequence[Sequence[Any]]
    """The values that the offer names. A range's edge is followed by its neighbours, in case no layer can have it."""
    samples: Sequence[Any]
    """The typical and the awkward values that the offer accepts."""
    excluded: Mapping[Any, str]
    """The values that no case on this machine can have, each with the reason."""


def choices(
    need_type: type[Need], trait: str, accepted: Accepted, machine: Machine, own_samples: Mapping[str, Sequence[Any]]
) -> Choices:
    """Return the values to try for a trait: samples, the values and range edges that the offer names, and spares."""
    samples = own_samples.get(trait) or _samples(need_type, trait, machine)
    largest = _LARGEST_BY_TRAIT.get(trait, _LARGEST)
    named: list[list[Any]] = []
    spares: list[Any] = [*_SPARE_SIZES, 0] if trait in _SAMPLES and isinstance(samples[0], int) else []
    match accepted:
        case OneOf(values):
            named = [[each] for each in sorted(values, key=lambda value: (len(str(value)), str(value)))]
        case MultipleOf(step, up_to):
            samples = [-(-each // step) * step for each in samples]
            multiples = range(step, (up_to or _STEPS_INWARD * step) + 1, step)
            named = [list(multiples[:_STEPS_INWARD]), *([list(multiples[::-1][:_STEPS_INWARD])] if up_to else [])]
        case Between(low, high):
            named = [[low + n for n in range(_STEPS_INWARD)], [high - n for n in range(_STEPS_INWARD)]]
    excluded = {}

    def usable(values: Sequence[Any]) -> list[Any]:
        reasons = {each: machine.excludes(trait, each) for each in values if each in accepted}
        reasons |= {each: "it is too large to try" for each in reasons if isinstance(each, int) and each > largest}
        excluded.update({each: reason for each, reason in reasons.items() if reason and each == values[0]})
        return [each for each, reason in reasons.items() if not reason]

    samples = [each for sample in samples for each in usable([sample])]
    named = [kept for edge in named if (kept := usable(edge) or (usable([largest]) if len(edge) > 1 else []))]
    spares = [each for each in spares if each in accepted and each <= largest]
    pool = dict.fromkeys([*samples, *(edge[0] for edge in named), *spares])
    return Choices(list(pool), named, samples, excluded)


def _samples(need_type: type[Need], trait: str, machine: Machine) -> Sequence[Any]:
    floats = ["bfloat16", "float16", "float32"]
    floats = floats if machine.has_gpu or machine.interprets else floats[::-1]
    listed: Mapping[str, Sequence[Any]] = {
        **_SAMPLES,
        **(_INTERPRETED if machine.interprets else {}),
        "dtype": floats,
        "state_dtype": floats if floats[0] == "float32" else floats[::-1],
        "kv_dtype": [*floats, E4M3],
        "weight_format": sorted(machine.registry.formats, key=lambda name: name != UNQUANTIZED),
        "activation": list(ACTIVATIONS),
        "draft_kind": get_args(DraftKind),
        "kv_layout": list(machine.registry.layouts),
    }
    if trait in listed:
        return listed[trait]
    field = next(each for each in fields(need_type) if each.name == trait)
    if get_origin(field.type) is Literal:
        return get_args(field.type)
    if field.type is bool:
        return (True, False) if field.default is True else (False, True)
    return () if field.required else (field.default,)
