"""Checks that the values which an offer gives for a trait are ones that a need could have."""

import re
from collections.abc import Mapping
from functools import cache
from types import UnionType
from typing import Any, get_args

from msgspec.structs import fields

from core.api import (
    E4M3,
    Between,
    MultipleOf,
    Need,
    OneOf,
)
from core.api.offers import Accepted

_PLAIN_TRAITS: Mapping[type, tuple[tuple[type, ...], str]] = {
    int: ((int,), "an integer"),
    float: ((int, float), "a number"),
    bool: ((bool,), "True or False"),
    str: ((str,), "a string"),
}
_NAMED_TRAITS = {
    "device": (r"cpu|sm\d+", "'cpu' or an architecture such as 'sm90'"),
    **dict.fromkeys(["dtype", "state_dtype"], ("float32|float16|bfloat16", "'float32', 'float16' or 'bfloat16'")),
    "kv_dtype": (f"float32|float16|bfloat16|{E4M3}", f"'float32', 'float16', 'bfloat16' or {E4M3!r}"),
    "algorithm": ("[^a-z]+", "a name in capitals"),
    "draft_kind": (r"[a-z][a-z\d_]*", "a name in lower case"),
}


def check_trait(trait: str, offered: Accepted, need: type[Need], owner: str) -> None:
    """Reject a trait value that no need can have: it would match nothing, and `core verify` could not test it."""
    kind = _trait_types(need)[trait]
    match offered:
        case OneOf(values):
            for value in sorted(values, key=repr):
                if wanted := expected_instead(trait, value, kind):
                    raise ValueError(f"{trait} of {owner} has {value!r}, not {wanted}")
        case MultipleOf(step, up_to):
            if kind is not int or not _is_range(1, step, int) or not _is_range(step, up_to or step, int):
                raise ValueError(f"{trait} of {owner} cannot be {offered!r}")
        case Between(low, high):
            if kind not in (int, float) or not _is_range(low, high, int | float):
                raise ValueError(f"{trait} of {owner} cannot be {offered!r}")


def _is_range(low: Any, high: Any, kind: type | UnionType) -> bool:
    return all(isinstance(each, kind) for each in (low, high)) and bool(low <= high)


def expected_instead(trait: str, value: object, kind: Any) -> str | None:
    """Describe what a trait's value should have been, or return None if the value is valid."""
    if trait in _NAMED_TRAITS:
        pattern, wanted = _NAMED_TRAITS[trait]
        return None if isinstance(value, str) and re.fullmatch(pattern, value) else wanted
    if names := get_args(kind):
        return None if value in names else f"one of {', '.join(names)}"
    if trait == "page_size":  # The planner takes page sizes from offers, and divides by them.
        return None if type(value) is int and value > 0 else "an integer above 0"
    types, wanted = _PLAIN_TRAITS[kind]
    return None if type(value) in types else wanted


@cache
def _trait_types(need: type[Need]) -> Mapping[str, Any]:
    return {each.name: each.type for each in fields(need)}
