"""Tiny exports in MXFP4 and MXFP8, and in compressed-tensors' NVFP4 and mixed precision, for `write_quantized`."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from core.testing.libraries.formulas import FP4_VALUES
from core.testing.models.quantized import (
    BLOCK_SIZES,
    FP8_BLOCKS,
    Encoded,
    QuantizedExport,
    encode_nvfp4,
    fp8_encoder,
)


def _exponents(shape: tuple[int, int], columns: int, typical_code: float) -> Tensor:
    """Return random E8M0 bytes, around the scale that keeps a layer's outputs as large as its inputs."""
    return (127 - round(math.log2(typical_code * math.sqrt(columns))) + torch.randint(-2, 2, shape)).byte()


def mx_encoder(bits: int, weight: str = "weight", scale: str = "weight_scale") -> Callable[[int, int], Encoded]:
    """Return an encoder of random MXFP4 or MXFP8 matrices, whose two tensors have these suffixes."""

    def encode(rows: int, columns: int) -> Encoded:
        if bits == 4:
            codes, values = torch.randint(256, (rows, columns // 2)), torch.empty(rows, columns)
            values[:, 0::2], values[:, 1::2] = FP4_VALUES[codes % 16], FP4_VALUES[codes // 16]
            codes = codes.byte()
        else:
            codes = (torch.randn(rows, columns) * 60).to(torch.float8_e4m3fn)
            values = codes.float()
        exponents = _exponents((rows, columns // 32), columns, 3 if bits == 4 else 60)
        return {weight: codes, scale: exponents}, values * 2.0 ** (exponents.int() - 127).repeat_interleave(32, 1)

    return encode


def encode_deepseek_fp4(rows: int, columns: int) -> Encoded:
    """Encode a random MXFP4 matrix as DeepSeek-V4 stores its experts: signed bytes, and a `scale` typed E8M0."""
    tensors, matrix = mx_encoder(4, scale="scale")(rows, columns)
    return {"weight": tensors["weight"].view(torch.int8), "scale": tensors["scale"].view(torch.float8_e8m0fnu)}, matrix


def encode_deepseek_fp8(rows: int, columns: int) -> Encoded:
    """Encode a random block FP8 matrix as DeepSeek-V4 stores its linear layers, with a `scale` typed E8M0."""
    codes = (torch.randn(rows, columns) * 60).to(torch.float8_e4m3fn)
    exponents = _exponents((-(-rows // 128), -(-columns // 128)), columns, 60)
    spread = exponents[torch.arange(rows)[:, None] // 128, torch.arange(columns) // 128]
    return {"weight": codes, "scale": exponents.view(torch.float8_e8m0fnu)}, codes.float() * 2.0 ** (spread.int() - 127)


def _compressed_nvfp4_encoder(activations: bool) -> Callable[[int, int], Encoded]:
    def encode(rows: int, columns: int) -> Encoded:
        tensors, matrix = encode_nvfp4(rows, columns)
        stored = {"weight_packed": tensors["weight"], "weight_scale": tensors["weight_scale"]}
        divisors = {"weight_global_scale": "weight_scale_2"} | (
            {"input_global_scale": "input_scale"} if activations else {}
        )
        return stored | {name: 1 / tensors[scale].reshape(1) for name, scale in divisors.items()}, matrix

    return encode


def _scheme(
    packing: str, bits: int, strategy: str, group: int | None, inputs: bool, target: str = "Linear"
) -> dict[str, Any]:
    weights = {"type": "float", "num_bits": bits, "strategy": strategy, "group_size": group}
    activations = weights | {"dynamic": "local" if strategy == "tensor_group" else True} if inputs else None
    return {"format": packing, "targets": [target], "weights": weights, "input_activations": activations}


def _compressed(*schemes: dict[str, Any]) -> dict[str, Any]:
    return {
        "quant_method": "compressed-tensors",
        "format": schemes[0]["format"] if len(schemes) == 1 else "mixed-precision",
        "config_groups": {f"group_{number}": scheme for number, scheme in enumerate(schemes)},
        "ignore": ["lm_head", "re:.*mlp.gate$"],
    }


_NVFP4 = "nvfp4-pack-quantized", 4, "tensor_group", 16
_SIZES = BLOCK_SIZES | {"head_dim": 64}
_FP4_EXPERTS = _SIZES | {"expert_dtype": "fp4"}
# Three scale blocks, which no number of ranks above one but three divides.
_ODD_BLOCKS = {"hidden_size": 64, "intermediate_size": 128, "moe_intermediate_size": 96, "head_dim": 32}
MICROSCALED = {
    "deepseek-fp4-experts": QuantizedExport(
        "qwen3-moe",
        _FP4_EXPERTS,
        encode_deepseek_fp8,
        FP8_BLOCKS | {"scale_fmt": "ue8m0"},
        mixed={".experts.": encode_deepseek_fp4},
    ),
    # NVIDIA converts some experts to NVFP4. What its lists skip stays as DeepSeek published it.
    "modelopt-over-deepseek": QuantizedExport(
        "qwen3-moe",
        _FP4_EXPERTS,
        encode_deepseek_fp8,
        FP8_BLOCKS
        | {"quant_algo": "MIXED_PRECISION", "ignore": ["*.self_attn.*", "model.layers.1.*"]}
        | {"quantized_layers": {"model.layers.0.mlp.experts": {"quant_algo": "NVFP4", "group_size": 16}}},
        mixed={"layers.0.mlp.experts.": encode_nvfp4, ".experts.": encode_deepseek_fp4},
    ),
    "mxfp8": QuantizedExport(
        "qwen3-moe",
        _ODD_BLOCKS,
        mx_encoder(8, scale="weight_scale_inv"),
        {"quant_method": "mxfp8", "weight_block_size": [1, 32], "ignored_layers": ["model.layers.0.self_attn"]},
        ("model.layers.0.self_attn",),
    ),
    "modelopt-mxfp8": QuantizedExport(
        "qwen3", _ODD_BLOCKS, mx_encoder(8), {"quant_algo": "MXFP8", "group_size": 32, "exclude_modules": ["lm_head"]}
    ),
    "compressed-mxfp4": QuantizedExport(
        "qwen3-moe",
        _ODD_BLOCKS,
        mx_encoder(4, "weight_packed"),
        _compressed(_scheme("mxfp4-pack-quantized", 4, "group", 32, inputs=False)),
    ),
    "compressed-nvfp4": QuantizedExport(
        "qwen3-moe", _ODD_BLOCKS, _compressed_nvfp4_encoder(True), _compressed(_scheme(*_NVFP4, inputs=True))
    ),
    "compressed-mixed": QuantizedExport(
        "qwen3-moe",
        _ODD_BLOCKS,
        _compressed_nvfp4_encoder(False),
        _compressed(
            _scheme(*_NVFP4, inputs=False),
            _scheme("float-quantized", 8, "channel", None, inputs=True, target=r"re:.*\.[qkv]_proj$"),
            _scheme("mxfp8-quantized", 8, "group", 32, inputs=True, target=r"re:.*\.o_proj$"),
        ),
        mixed={"o_proj": mx_encoder(8), **dict.fromkeys([".q_proj", ".k_proj", ".v_proj"], fp8_encoder("channel"))},
    ),
}
"""Exports by name, each of which `write_quantized` takes."""
