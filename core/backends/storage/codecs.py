"""Quantization and dequantization for the built-in weight formats, in plain PyTorch.

The `quantize_*` functions take an `[out_features, in_features]` matrix and return the format's tensors by suffix. The
`dequantize_*` functions do the reverse.
"""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.functional import pad

Tensors = Mapping[str, Tensor]

_E4M3_MAX = 448.0
_FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_BLOCK = 128
_MX_BLOCK, _E8M0_BIAS = 32, 127
# There is no calibration data for a static input scale, so assume a bound that suits normalized activations.
_ASSUMED_INPUT_MAX = 16.0


def dequantize_plain(tensors: Tensors) -> Tensor:
    return tensors["weight"]


def quantize_plain(matrix: Tensor) -> Tensors:
    return {"weight": matrix}


def dequantize_rows(tensors: Tensors) -> Tensor:
    """Dequantize FP8 weights that have one scale per output feature: the per-channel and per-tensor formats."""
    return tensors["weight"].float() * tensors["weight_scale"]


def dequantize_blocks(tensors: Tensors) -> Tensor:
    """Dequantize FP8 weights that have one scale per 128 x 128 block."""
    return tensors["weight"].float() * _expand_scales(tensors["weight_scale"], tensors["weight"])


def quantize_fp8_block(matrix: Tensor) -> Tensors:
    rows, columns = matrix.shape
    padded = pad(matrix.abs(), (0, -columns % _BLOCK, 0, -rows % _BLOCK))
    scale = _scale_for(padded.view(len(padded) // _BLOCK, _BLOCK, -1, _BLOCK).amax(dim=(1, 3)), _E4M3_MAX)
    return {"weight": _to_e4m3(matrix / _expand_scales(scale, matrix)), "weight_scale": scale}


def quantize_fp8_channel(matrix: Tensor) -> Tensors:
    scale = _scale_for(matrix.abs().amax(dim=1, keepdim=True), _E4M3_MAX)
    return {"weight": _to_e4m3(matrix / scale), "weight_scale": scale}


def quantize_fp8_tensor(matrix: Tensor) -> Tensors:
    scale = _scale_for(matrix.abs().amax(), _E4M3_MAX).repeat(len(matrix), 1)
    return {"weight": _to_e4m3(matrix / scale), "weight_scale": scale}


def quantize_fp8_tensor_static(matrix: Tensor) -> Tensors:
    tensors = quantize_fp8_tensor(matrix)
    return {**tensors, "input_scale": torch.full_like(tensors["weight_scale"], _ASSUMED_INPUT_MAX / _E4M3_MAX)}


def dequantize_nvfp4(tensors: Tensors) -> Tensor:
    return _scale_blocks(_from_fp4(tensors["weight"]), tensors["weight_scale"].float(), 16) * tensors["weight_scale_2"]


def quantize_nvfp4(matrix: Tensor) -> Tensors:
    largest, blocks = _FP4_MAGNITUDES[-1], matrix.float().view(len(matrix), -1, 16)
    global_scale = _scale_for(matrix.abs().amax(), largest * _E4M3_MAX)
    scales = _to_e4m3(blocks.abs().amax(dim=2) / (largest * global_scale))
    scaled = (blocks / (scales.float().clamp_min(2**-9) * global_scale)[:, :, None]).flatten(1)
    return {
        "weight": _to_fp4(scaled),
        "weight_scale": scales,
        "weight_scale_2": global_scale.repeat(len(matrix), 1),
        "input_scale": scaled.new_full((len(matrix), 1), _ASSUMED_INPUT_MAX / (largest * _E4M3_MAX)),
    }


def quantize_nvfp4_a16(matrix: Tensor) -> Tensors:
    return {suffix: each for suffix, each in quantize_nvfp4(matrix).items() if suffix != "input_scale"}


def dequantize_mxfp4(tensors: Tensors) -> Tensor:
    return _scale_blocks(_from_fp4(tensors["weight"]), _from_e8m0(tensors["weight_scale"]))


def quantize_mxfp4(matrix: Tensor) -> Tensors:
    scaled, scales = _microscale(matrix, _FP4_MAGNITUDES[-1])
    return {"weight": _to_fp4(scaled), "weight_scale": scales}


def dequantize_mxfp8(tensors: Tensors) -> Tensor:
    return _scale_blocks(tensors["weight"].float(), _from_e8m0(tensors["weight_scale"]))


def quantize_mxfp8(matrix: Tensor) -> Tensors:
    scaled, scales = _microscale(matrix, _E4M3_MAX)
    return {"weight": _to_e4m3(scaled), "weight_scale": scales}


def _microscale(matrix: Tensor, limit: float) -> tuple[Tensor, Tensor]:
    """Divide each block by the least power of two that brings it within `limit`. Also returns those powers as E8M0."""
    blocks = matrix.float().reshape(len(matrix), -1, _MX_BLOCK)
    exponents = _scale_for(blocks.abs().amax(dim=2), limit).log2().ceil()
    return (blocks / exponents.exp2()[:, :, None]).flatten(1), (exponents + _E8M0_BIAS).to(torch.uint8)


def _scale_blocks(values: Tensor, scales: Tensor, block: int = _MX_BLOCK) -> Tensor:
    """Multiply each `block` input features of a row by their scale."""
    return (values.view(*scales.shape, block) * scales[:, :, None]).flatten(1)


def _from_e8m0(exponents: Tensor) -> Tensor:
    return (exponents.float() - _E8M0_BIAS).exp2()


def _from_fp4(packed: Tensor) -> Tensor:
    codes = torch.stack([packed & 15, packed >> 4], dim=-1).flatten(1)
    # Decode with arithmetic rather than a lookup table, because a CUDA graph cannot capture the table's upload.
    exponents, halves = (codes >> 1 & 3).float(), (codes & 1) * 0.5
    magnitudes = torch.where(exponents == 0, halves, (1 + halves) * torch.exp2(exponents - 1))
    return torch.where(codes < 8, magnitudes, -magnitudes)


def _to_fp4(values: Tensor) -> Tensor:
    magnitudes = values.new_tensor(_FP4_MAGNITUDES)
    codes = torch.bucketize(values.abs(), (magnitudes[1:] + magnitudes[:-1]) / 2, out_int32=True) + 8 * (values < 0)
    return (codes[:, 0::2] + 16 * codes[:, 1::2]).to(torch.uint8)


def _scale_for(amax: Tensor, limit: float) -> Tensor:
    return amax.float().clamp_min(1e-12) / limit


def _to_e4m3(values: Tensor) -> Tensor:
    return values.clamp(-_E4M3_MAX, _E4M3_MAX).to(torch.float8_e4m3fn)


def _expand_scales(block_scales: Tensor, matrix: Tensor) -> Tensor:
    """Expand per-block scales to the shape of `matrix`."""
    rows, columns = matrix.shape
    return block_scales.repeat_interleave(_BLOCK, 0)[:rows].repeat_interleave(_BLOCK, 1)[:, :columns]
