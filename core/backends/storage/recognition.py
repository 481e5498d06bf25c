"""Detects a module's built-in weight format from a native FP8, ModelOpt or compressed-tensors quantization config."""

import re
from collections.abc import Mapping, Sequence
from fnmatch import translate
from functools import lru_cache
from typing import Any

from core.api import FP8_BLOCK, FP8_CHANNEL, FP8_TENSOR, FP8_TENSOR_STATIC, NVFP4, NVFP4_A16, compressed_tensors_scheme

Fields = Mapping[str, Any]
_SKIP_LISTS = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules")
_MODELOPT = {
    "FP8": FP8_TENSOR_STATIC,
    "FP8_PER_CHANNEL_PER_TOKEN": FP8_CHANNEL,
    "FP8_PB_WO": FP8_BLOCK,
    "FP8_BLOCK_SCALES": FP8_BLOCK,
    "NVFP4": NVFP4,
    "W4A16_NVFP4": NVFP4_A16,
}


def stored_format(quantization: Fields, module: str) -> str | None:
    """Return the name of the built-in quantized format that `module` is stored in, or None if there is none."""
    if quantization.get("quant_method") == "compressed-tensors":
        scheme = compressed_tensors_scheme(quantization, module)
        return _compressed_tensors(scheme) if scheme else None
    if _is_skipped(quantization, module):
        return None
    if scheme := _modelopt_scheme(quantization, module):
        named = _MODELOPT.get(scheme["quant_algo"].upper())
        return named if scheme.get("group_size") in (None, 128 if named == FP8_BLOCK else 16) else None
    if quantization.get("quant_method") == "fp8":
        return _native_fp8(quantization)
    return None


def unread_algorithm(quantization: Fields, module: str) -> str | None:
    """Explain a module that ModelOpt's mixed precision lists and no format matches, lest it pass for unquantized."""
    if not _is_mixed(quantization) or _is_skipped(quantization, module):
        return None
    if scheme := _modelopt_scheme(quantization, module):
        return f"no installed weight format reads its layers with {', '.join(f'{k} {v}' for k, v in scheme.items())}"
    return None


def _is_skipped(quantization: Fields, module: str) -> bool:
    return any(_is_listed(quantization.get(key) or (), module) for key in _SKIP_LISTS)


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


def _native_fp8(quantization: Fields) -> str | None:
    if block := quantization.get("weight_block_size"):
        return FP8_BLOCK if block == [128, 128] else None
    return FP8_TENSOR_STATIC if quantization.get("activation_scheme") == "static" else FP8_TENSOR


def _compressed_tensors(scheme: Fields) -> str | None:
    weights, inputs = scheme["weights"], scheme["input_activations"]
    if (weights.get("type"), weights.get("num_bits")) != ("float", 8):
        return None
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
