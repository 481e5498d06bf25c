"""Detects a module's 4-bit variant from the quantization config of an AWQ, GPTQ or compressed-tensors export."""

import json
import re
from collections.abc import Mapping
from functools import lru_cache, partial
from typing import Any

from core.api import compressed_tensors_scheme
from core_quant_int4.variants import COMPRESSED_TENSORS, Packing, Variant

Fields = Mapping[str, Any]
_PACKINGS: dict[str, dict[str, Packing]] = {"awq": {"gemm": "awq"}, "gptq": {"gptq": "gptq", "gptq_v2": "gptq_v2"}}
# Each setting is a pair: the config keys that exporters use for it, and the supported values. The first value is the
# default when the config has none of the keys.
_BITS = ("bits", "w_bit", "wbits"), (4,)
_GROUP = ("group_size", "q_group_size"), (128, 64, 32, -1)
_FIXED = [
    (("pack_dtype",), ("int32",)),
    (("zero_point",), (True,)),
    (("is_marlin_format",), (False,)),
    (("lm_head",), (False,)),
]
_LAYOUT_KEYS = ("checkpoint_format", "format", "version")


class _Unreadable(Exception):
    """Raised for a 4-bit config that this plugin does not support. The message says why."""


def stored_variant(quantization: Fields, module: str) -> Variant | None:
    """Return the variant that `module` is stored in, or None if it is not in a supported 4-bit format."""
    try:
        return _variant(quantization, module)
    except _Unreadable:
        return None


def explain(quantization: Fields, module: str) -> str | None:
    """Return why `module`'s 4-bit settings are unsupported, or None if that is not the case."""
    try:
        _variant(quantization, module)
    except _Unreadable as cause:
        return str(cause)
    return None


def _variant(quantization: Fields, module: str) -> Variant | None:
    if (method := _method(quantization)) == COMPRESSED_TENSORS:
        return _pack_quantized(compressed_tensors_scheme(quantization, module))
    if method not in _PACKINGS or (fields := _fields_for(quantization, module)) is None:
        return None
    read = partial(_read, method.upper(), fields)
    for setting in (_BITS, *_FIXED):
        read(*setting)
    if fields.get("backend") == "llm-awq" or fields.get("adapter"):
        raise _Unreadable("it has an adapter" if fields.get("adapter") else 'its backend "llm-awq" packs another way')
    packing, group = _PACKINGS[method][read(_LAYOUT_KEYS, tuple(_PACKINGS[method]))], max(int(read(*_GROUP)), 0)
    # Static groups are fixed before the input features are reordered, so they stay contiguous.
    reordered = method == "gptq" and fields.get("desc_act") and not fields.get("static_groups")
    return Variant(packing, group, act_order=bool(reordered and group))


def _pack_quantized(scheme: Fields | None) -> Variant | None:
    """Return the variant of a compressed-tensors scheme, or None if its weights are not 4-bit integers."""
    if not scheme or (scheme["weights"].get("type", "int"), scheme["weights"].get("num_bits")) != ("int", 4):
        return None
    weights = scheme["weights"]
    read = partial(_read, "compressed-tensors INT4", {**weights, "format": scheme["format"]})
    read(("format",), ("pack-quantized",))
    # These two orders matter only during calibration. The others scatter each group's input features.
    read(("actorder",), ("weight", "static", False))
    if scheme["input_activations"]:
        raise _Unreadable("it has input_activations, and compressed-tensors INT4 is read only as W4A16")
    by_group = read(("strategy",), ("group", "channel")) == "group"
    group = max(read(*_GROUP), 0) if by_group else 0
    return Variant("compressed" if read(("symmetric",), (True, False)) else "compressed_asym", group)


def _read(label: str, fields: Fields, keys: tuple[str, ...], readable: tuple[Any, ...]) -> Any:
    """Return the value under the first of `keys` that is set, or `readable[0]`. Raises if it is not in `readable`."""
    key = next((key for key in keys if fields.get(key) is not None), None)
    value = readable[0] if key is None else fields[key]
    if (value := value.lower() if isinstance(value, str) else value) not in readable:
        taken = " or ".join(map(json.dumps, readable))
        raise _Unreadable(f"its {key} is {json.dumps(value)}, and {label} is read only with {taken}")
    return value


def _method(quantization: Fields) -> str:
    if named := quantization.get("quant_method") or quantization.get("method"):
        return str(named).lower()
    # The separate config files of early exporters do not name the method.
    return "awq" if "w_bit" in quantization else "gptq" if {"bits", "desc_act"} <= quantization.keys() else ""


def _fields_for(quantization: Fields, module: str) -> Fields | None:
    """Return the config with `module`'s overrides applied, or None if the module is not quantized."""
    if any(entry in module for entry in quantization.get("modules_to_not_convert") or ()):
        return None
    chosen = quantization.get("modules_in_block_to_quantize")
    if chosen and not module.endswith(tuple(name for names in chosen for name in names)):
        return None
    rules = quantization.get("dynamic") or {}
    if (rule := _first_rule(tuple(rules), module)) is None:
        return quantization
    return None if rule.startswith("-:") else {**quantization, **rules[rule]}


@lru_cache(maxsize=1)  # Each format asks about the same module in turn.
def _first_rule(rules: tuple[str, ...], module: str) -> str | None:
    return next((rule for rule, pattern in zip(rules, _compiled(rules), strict=True) if pattern.match(module)), None)


@lru_cache(maxsize=2)  # Some exporters write a rule for each module, which is more than `re` caches.
def _compiled(rules: tuple[str, ...]) -> list[re.Pattern[str]]:
    return [re.compile(rule.removeprefix("-:").removeprefix("+:")) for rule in rules]
