"""Declares the built-in weight formats: unquantized, four kinds of FP8, two of NVFP4, MXFP4 and MXFP8.

`recognition.py` detects them in a checkpoint's config, and `codecs.py` quantizes and dequantizes them.
"""

from collections.abc import Callable, Mapping
from typing import Any

from msgspec.structs import replace

from core.api import (
    E4M3,
    E8M0,
    FP8_BLOCK,
    FP8_CHANNEL,
    FP8_TENSOR,
    FP8_TENSOR_STATIC,
    MXFP4,
    MXFP8,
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


def _global_scale(suffix: str, divisor: str) -> TensorSpec:
    """Describe one of NVFP4's global scales. compressed-tensors stores its reciprocal, under the name `divisor`."""
    return replace(_scalar(suffix, divisor), reciprocals=(divisor,))


_NVFP4_WEIGHT = (
    TensorSpec("weight", "uint8", block=(1, 2), aliases=("weight_packed",)),
    TensorSpec("weight_scale", E4M3, block=(1, 16)),
    _global_scale("weight_scale_2", "weight_global_scale"),
)
_NVFP4_SPELLINGS = {"modelopt", "modelopt_fp4", "modelopt_mixed", "compressed-tensors"}
_BLOCK_SCALE = TensorSpec(
    "weight_scale", "float32", block=(128, 128), aliases=("weight_scale_inv", "scale"), other_dtypes=(E8M0,)
)
_MXFP4_WEIGHT = TensorSpec(
    "weight", "uint8", block=(1, 2), aliases=("weight_blocks", "weight_packed"), other_dtypes=("int8",), chunk=16
)
_MX_SCALE = TensorSpec(
    "weight_scale", E8M0, block=(1, 32), aliases=("weight_scales", "weight_scale_inv", "scale"), other_dtypes=("uint8",)
)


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


def _microscaled(name: str, weight: TensorSpec, spellings: set[str]) -> WeightFormat:
    return WeightFormat(
        name=name,
        match=_recognises(name),
        tensors=[weight, _MX_SCALE],
        dequantize=f"{_CODECS}:dequantize_{name}",
        quantize=f"{_CODECS}:quantize_{name}",
        spellings=spellings,
        pads_experts=True,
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
        _fp8(FP8_BLOCK, [_BLOCK_SCALE]),
        _fp8(FP8_CHANNEL, [TensorSpec("weight_scale", "float32", block=(1, 0))], made_at_load_for="fp8"),
        _fp8(FP8_TENSOR, [_scalar("weight_scale", "weight_scale_inv")]),
        _fp8(
            FP8_TENSOR_STATIC, [_scalar("weight_scale", "weight_scale_inv"), _scalar("input_scale", "activation_scale")]
        ),
        WeightFormat(
            name=NVFP4,
            match=_recognises(NVFP4),
            explain=unread_algorithm,
            tensors=[*_NVFP4_WEIGHT, _global_scale("input_scale", "input_global_scale")],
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
        _microscaled(MXFP4, _MXFP4_WEIGHT, {"compressed-tensors"}),
        _microscaled(MXFP8, _FP8_WEIGHT, {"modelopt", "modelopt_mixed", "compressed-tensors"}),
    ]
