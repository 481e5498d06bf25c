"""Declares the built-in weight formats: unquantized, four kinds of FP8, and two of NVFP4.

`recognition.py` detects them in a checkpoint's config, and `codecs.py` quantizes and dequantizes them.
"""

from collections.abc import Callable, Mapping
from typing import Any

from core.api import (
    E4M3,
    FP8_BLOCK,
    FP8_CHANNEL,
    FP8_TENSOR,
    FP8_TENSOR_STATIC,
    NVFP4,
    NVFP4_A16,
    UNQUANTIZED,
    TensorSpec,
    WeightFormat,
    hookimpl,
)
from core.backends.storage.recognition import stored_format, unread_algorithm

_CODECS = f"{__package__}.codecs"
_FP8_WEIGHT = TensorSpec("weight", E4M3)
_FP8_SPELLINGS = {"fp8", "w8a8_fp8", "modelopt", "modelopt_fp8", "modelopt_mixed", "compressed-tensors"}


def _scalar(suffix: str, *aliases: str) -> TensorSpec:
    return TensorSpec(suffix, "float32", block=(1, 0), scalar=True, aliases=aliases)


_NVFP4_WEIGHT = (
    TensorSpec("weight", "uint8", block=(1, 2)),
    TensorSpec("weight_scale", E4M3, block=(1, 16)),
    _scalar("weight_scale_2"),
)
_NVFP4_SPELLINGS = {"modelopt", "modelopt_fp4", "modelopt_mixed"}


def _recognises(name: str) -> Callable[[Mapping[str, Any], str], bool]:
    return lambda quantization, module: stored_format(quantization, module) == name


def _fp8(name: str, scales: list[TensorSpec], **extra: Any) -> WeightFormat:
    return WeightFormat(
        name=name,
        match=_recognises(name),
        tensors=[_FP8_WEIGHT, *scales],
        dequantize=f"{_CODECS}:dequantize_{'blocks' if name == FP8_BLOCK else 'rows'}",
        quantize=f"{_CODECS}:quantize_{name}",
        ignored_suffixes=["input_scale"],  # Dynamic per-token scaling is at least as accurate.
        spellings=_FP8_SPELLINGS,
        **extra,
    )


@hookimpl
def core_quant_methods() -> list[WeightFormat]:
    return [
        WeightFormat(
            name=UNQUANTIZED,
            match=lambda quantization, module: False,  # This is the fallback when no other format matches.
            tensors=[TensorSpec("weight")],
            dequantize=f"{_CODECS}:dequantize_plain",
            quantize=f"{_CODECS}:quantize_plain",
            spellings={"unquant"},
        ),
        _fp8(FP8_BLOCK, [TensorSpec("weight_scale", "float32", block=(128, 128), aliases=("weight_scale_inv",))]),
        _fp8(FP8_CHANNEL, [TensorSpec("weight_scale", "float32", block=(1, 0))], made_at_load_for="fp8"),
        _fp8(FP8_TENSOR, [_scalar("weight_scale", "weight_scale_inv")]),
        _fp8(
            FP8_TENSOR_STATIC, [_scalar("weight_scale", "weight_scale_inv"), _scalar("input_scale", "activation_scale")]
        ),
        WeightFormat(
            name=NVFP4,
            match=_recognises(NVFP4),
            explain=unread_algorithm,
            tensors=[*_NVFP4_WEIGHT, _scalar("input_scale")],
            dequantize=f"{_CODECS}:dequantize_nvfp4",
            quantize=f"{_CODECS}:quantize_nvfp4",
            spellings=_NVFP4_SPELLINGS,
        ),
        WeightFormat(
            name=NVFP4_A16,
            match=_recognises(NVFP4_A16),
            tensors=_NVFP4_WEIGHT,
            dequantize=f"{_CODECS}:dequantize_nvfp4",
            quantize=f"{_CODECS}:quantize_nvfp4_a16",
            ignored_suffixes=["input_scale"],
            spellings=_NVFP4_SPELLINGS,
        ),
    ]
