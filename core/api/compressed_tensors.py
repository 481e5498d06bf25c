"""Reads which quantization scheme a compressed-tensors config gives to a module, for a `WeightFormat`'s `match`."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

_REGEX, _CLASS = "re:", "Linear"


def compressed_tensors_scheme(quantization: Mapping[str, Any], module: str) -> Mapping[str, Any] | None:
    """Return the entry of a compressed-tensors config's `config_groups` that applies to a linear module.

    The entry has `weights`, `input_activations` and `format`, which is the config's own unless the entry names one. The
    result is None if the config is of another kind, or if the module's weights are not quantized: it is in `ignore`,
    or in no entry's `targets`.

    As in the compressed-tensors library, an item of those lists is a module's whole name, a regular expression after
    `re:`, or the class name `Linear`. A name takes precedence over an expression, and an expression over the class.
    """
    if quantization.get("quant_method") != "compressed-tensors":
        return None
    if _best_match(tuple(quantization.get("ignore") or ()), module):
        return None
    groups = (quantization.get("config_groups") or {}).values()
    by_target = {target: group for group in groups for target in group.get("targets") or ()}
    if not (target := _best_match(tuple(by_target), module)) or not (scheme := by_target[target]).get("weights"):
        return None
    return {"input_activations": None, **scheme, "format": scheme.get("format") or quantization.get("format")}


@lru_cache(maxsize=16)  # Every format asks about the same module in turn.
def _best_match(items: tuple[str, ...], module: str) -> str | None:
    names, patterns = _compiled(items)
    if module in names:
        return module
    matches = (item for item, pattern in patterns.items() if pattern.match(module))
    return next(matches, _CLASS if _CLASS in names else None)


@lru_cache(maxsize=16)
def _compiled(items: tuple[str, ...]) -> tuple[frozenset[str], dict[str, re.Pattern[str]]]:
    """Return the items as a set, and the regular expressions in the order that the library tries them: alphabetical."""
    expressions = sorted(item for item in items if item.startswith(_REGEX))
    return frozenset(items), {item: re.compile(item.removeprefix(_REGEX)) for item in expressions}
