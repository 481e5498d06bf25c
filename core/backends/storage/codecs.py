"""Between a plain matrix and each built-in weight format."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.functional import pad

Tensors = Mapping[str, Tensor]

_E4M3_MAX = 448.0
_FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_BLOCK = 128
# No data is at hand to calibrate a static input scale on. This bound suits activations that have been normalized.
_ASSUMED_INPUT_MAX = 16.0


def dequantize_plain(tensors: Tensors) -> Tensor:
    return tensors["weight"]


def quantize_plain(matrix: Tensor) -> Tensors:
    return {"weight": matrix}


def dequantize_rows(tensors: Tensors) -> Tensor:
    return tensors["weight"].float() * tensors["weight_scale"]


def dequantize_blocks(tensors: Tensors) -> Tensor:
    return tensors["weight"].float() * _spread(tensors["weight_scale"], tensors["weight"])


def quantize_fp8_block(matrix: Tensor) -> Tensors:
    rows, columns = matrix.shape
    padded = pad(matrix.abs(), (0, -columns % _BLOCK, 0, -rows % _BLOCK))
    scale = _scale_for(padded.view(len(padded) // _BLOCK, _BLOCK, -1, _BLOCK).amax(dim=(1, 3)), _E4M3_MAX)
    return {"weight": _to_e4m3(matrix / _spread(scale, matrix)), "weight_scale": scale}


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
    packed = tensors["weight"]
    codes = torch.stack([packed & 15, packed >> 4], dim=-1).view(len(packed), -1, 16)
    # Arithmetic, not a table: a graph cannot capture the upload of one.
    exponents, halves = (codes >> 1 & 3).float(), (codes & 1) * 0.5
    magnitudes = torch.where(exponents == 0, halves, (1 + halves) * torch.exp2(exponents - 1))
    values = torch.where(codes < 8, magnitudes, -magnitudes) * tensors["weight_scale"].float()[:, :, None]
    return values.flatten(1) * tensors["weight_scale_2"]


def quantize_nvfp4(matrix: Tensor) -> Tensors:
    largest, blocks = _FP4_MAGNITUDES[-1], matrix.float().view(len(matrix), -1, 16)
    overall = _scale_for(matrix.abs().amax(), largest * _E4M3_MAX)
    scales = _to_e4m3(blocks.abs().amax(dim=2) / (largest * overall))
    scaled = (blocks / (scales.float().clamp_min(2**-9) * overall)[:, :, None]).flatten(1)
    magnitudes = scaled.new_tensor(_FP4_MAGNITUDES)
    codes = torch.bucketize(scaled.abs(), (magnitudes[1:] + magnitudes[:-1]) / 2, out_int32=True) + 8 * (scaled < 0)
    return {
        "weight": (codes[:, 0::2] + 16 * codes[:, 1::2]).to(torch.uint8),
        "weight_scale": scales,
        "weight_scale_2": overall.repeat(len(matrix), 1),
        "input_scale": scaled.new_full((len(matrix), 1), _ASSUMED_INPUT_MAX / (largest * _E4M3_MAX)),
    }


def _scale_for(peak: Tensor, limit: float) -> Tensor:
    return peak.float().clamp_min(1e-12) / limit


def _to_e4m3(values: Tensor) -> Tensor:
    return values.clamp(-_E4M3_MAX, _E4M3_MAX).to(torch.float8_e4m3fn)


def _spread(block_scales: Tensor, matrix: Tensor) -> Tensor:
    rows, columns = matrix.shape
    return block_scales.repeat_interleave(_BLOCK, 0)[:rows].repeat_interleave(_BLOCK, 1)[:, :columns]
