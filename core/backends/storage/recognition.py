"""Detects a module's built-in weight format from a native, ModelOpt or compressed-tensors quantization config."""

import re
from collections.abc import Mapping, Sequence
from fnmatch import translate
from functools import lru_cache
from typing import Any

from core.api import (
    FP8_BLOCK,
    FP8_CHANNEL,
    FP8_TENSOR,
    FP8_TENSOR_STATIC,
    MXFP4,
    MXFP8,
    NVFP4,
    NVFP4_A16,
    compressed_tensors_scheme,
)

Fields = Mapping[str, Any]
_NATIVE_SKIP_LISTS = ("modules_to_not_convert", "ignored_layers")
_SKIP_LISTS = (*_NATIVE_SKIP_LISTS, "ignore", "exclude_modules")
_MODELOPT = {
    "FP8": FP8_TENSOR_STATIC,
    "FP8_PER_CHANNEL_PER_TOKEN": FP8_CHANNEL,
    "FP8_PB_WO": FP8_BLOCK,
    "FP8_BLOCK_SCALES": FP8_BLOCK,
    "NVFP4": NVFP4,
    "W4A16_NVFP4": NVFP4_A16,
    "MXFP8": MXFP8,
}
_GROUP_SIZES = {FP8_BLOCK: 128, MXFP8: 32}


def stored_format(quantization: Fields, module: str) -> str | None:
    """Return the name of the built-in quantized format that `module` is stored in, or None if there is none."""
    if quantization.get("quant_method") == "compressed-tensors":
        scheme = compressed_tensors_scheme(quantization, module)
        return _compressed_tensors(scheme) if scheme else None
    if (scheme := _modelopt_scheme(quantization, module)) and not _is_skipped(quantization, module):
        named = _MODELOPT.get(scheme["quant_algo"].upper())
        return named if named and scheme.get("group_size") in (None, _GROUP_SIZES.get(named, 16)) else None
    # ModelOpt's mixed precision may start from a quantized checkpoint. What it then skips keeps its native format.
    lists = _NATIVE_SKIP_LISTS if _is_mixed(quantization) else _SKIP_LISTS
    return None if _is_skipped(quantization, module, lists) else _native(quantization, module)


def unread_algorithm(quantization: Fields, module: str) -> str | None:
    """Explain a module that ModelOpt's mixed precision lists and no format matches, lest it pass for unquantized."""
    if not _is_mixed(quantization) or _is_skipped(quantization, module):
        return None
    if scheme := _modelopt_scheme(quantization, module):
        return f"no installed weight format reads its layers with {', '.join(f'{k} {v}' for k, v in scheme.items())}"
    return None


def _is_skipped(quantization: Fields, module: str, lists: Sequence[str] = _SKIP_LISTS) -> bool:
    return any(_is_listed(quantization.get(key) or (), module) for key in lists)


def _is_mixed(quantization: Fields) -> bool:
    return str(quantization.get("quant_algo")).upper() == "MIXED_PRECISION"


def _modelopt_scheme(quantization: Fields, module: str) -> Fields | None:
    """Return the fields that hold a module's `quant_algo`. Mixed precision lists the module, or one that holds it."""
    if not _is_mixed(quantization):
        return quantization if quantization.get("quant_algo") else None
    layers: Mapping[str, Fields] = quantization.get("quantized_layers") or {}
    while module and module not in layers:
        module = module.rpartition(".")[0]
    return layers.get(module)


def _native(quantization: Fields, module: str) -> str | None:
    is_expert = ".experts." in module
    match quantization.get("quant_method"):
        case "mxfp4" if is_expert:
            return MXFP4
        case "mxfp8" if quantization.get("weight_block_size") in (None, [1, 32]):
            return MXFP8
        case "fp8":
            return MXFP4 if is_expert and quantization.get("expert_dtype") == "fp4" else _native_fp8(quantization)
    return None


def _native_fp8(quantization: Fields) -> str | None:
    if block := quantization.get("weight_block_size"):
        return FP8_BLOCK if block == [128, 128] else None
    return FP8_TENSOR_STATIC if quantization.get("activation_scheme") == "static" else FP8_TENSOR


def _compressed_tensors(scheme: Fields) -> str | None:
    weights, inputs = scheme["weights"], scheme["input_activations"]
    match weights.get("type"), weights.get("num_bits"), weights.get("strategy"), weights.get("group_size"):
        case "float", 4, "tensor_group", 16:
            return NVFP4 if inputs and inputs.get("num_bits") == 4 else NVFP4_A16
        case "float", 4, "group", 32 if scheme["format"] == "mxfp4-pack-quantized":
            return MXFP4
        case "float", 8, "group", 32 if scheme["format"] == "mxfp8-quantized":
            return MXFP8
        case "float", 8, _, _:
            return _compressed_fp8(weights, inputs)
    return None


def _compressed_fp8(weights: Fields, inputs: Fields | None) -> str | None:
    match weights.get("strategy"):
        case "tensor":
            return FP8_TENSOR_STATIC if inputs and not inputs.get("dynamic") else FP8_TENSOR
        case "channel":
            return FP8_CHANNEL
        case "block" if weights.get("block_structure") == [128, 128]:
            return FP8_BLOCK
    return None


def _is_listed(entries: Sequence[str], module: str) -> bool:
    """Return whether any entry of a config's module list matches `module`."""
    return bool(entries) and _matches_any(tuple(entries), module)


@lru_cache(maxsize=16)  # Every format asks about the same module in turn.
def _matches_any(entries: tuple[str, ...], module: str) -> bool:
    plain, patterns = _compiled(entries)
    path = module.split(".")
    # A plain entry must match whole path components: `mlp.gate` does not match `mlp.gate_proj`.
    runs = (".".join(path[start:stop]) for start in range(len(path)) for stop in range(start + 1, len(path) + 1))
    return (bool(plain) and not plain.isdisjoint(runs)) or any(pattern.match(module) for pattern in patterns)


@lru_cache(maxsize=16)
def _compiled(entries: tuple[str, ...]) -> tuple[frozenset[str], list[re.Pattern[str]]]:
    """Compile a module list into a set of plain names and a list of patterns.

    A regular expression starts with `re:`. ModelOpt writes globs, in which `*` also matches dots.
    """
    expressions = [entry.removeprefix("re:") for entry in entries if entry.startswith("re:")]
    globs = [translate(entry) for entry in entries if "*" in entry and not entry.startswith("re:")]
    return frozenset(entries), [re.compile(each) for each in expressions + ["|".join(globs)] * bool(globs)]
