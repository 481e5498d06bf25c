"""Quantization, dequantization and unpacking of 4-bit tensors, which core passes with output features first."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from core_quant_int4.variants import COMPRESSED_TENSORS, PER_WORD, VARIANTS, Variant

# GPTQ v1 stores each zero point minus one. GPTQModel subtracts this constant from whole int32 words, so a zero point of
# 0 borrows from its neighbour, and only adding it back to the whole word restores both.
_ONES = 0x11111111
# compressed-tensors adds 8 to its signed values and zero points before it packs them, so a symmetric zero point is 8.
_MIDDLE = 8


class Unpacked(NamedTuple):
    """A 4-bit matrix with one value per element, in the same form for every variant."""

    codes: Tensor
    """The quantized values, uint8 `[out_features, in_features]`, ordered so that each group is contiguous."""
    zeros: Tensor
    """The zero points, uint8 `[out_features, groups]`."""
    scales: Tensor
    order: Tensor | None
    """With act-order, the input feature that each column of `codes` belongs to."""


@dataclass(frozen=True, slots=True)
class Codec:
    """Converts between a plain matrix and the checkpoint tensors of one variant."""

    variant: Variant

    def unpack(self, tensors: Mapping[str, Tensor]) -> Unpacked:
        if self.variant.method == COMPRESSED_TENSORS:
            scales, words = tensors["weight_scale"], tensors.get("weight_zero_point")
            zeros = torch.full_like(scales, _MIDDLE, dtype=torch.uint8) if words is None else _nibbles(words, 0, False)
            return Unpacked(_nibbles(tensors["weight_packed"], 1, False), zeros[: len(scales)], scales, None)
        awq = self.variant.packing == "awq"
        codes = _nibbles(tensors["qweight"], 0 if awq else 1, awq)
        zeros = _nibbles(tensors["qzeros"] + self._zero_offset, 0, awq)
        # All groups have the same size, so sorting recovers them, and a bad `g_idx` cannot index out of bounds.
        order = tensors["g_idx"][0].argsort(stable=True) if self.variant.act_order else None
        return Unpacked(codes if order is None else codes[:, order], zeros, tensors["scales"], order)

    def dequantize(self, tensors: Mapping[str, Tensor]) -> Tensor:
        codes, zeros, scales, order = self.unpack(tensors)
        matrix = (self._grouped(codes).float() - zeros[:, :, None]).mul_(scales[:, :, None])
        matrix = matrix.flatten(1)[:, : codes.shape[1]]
        return matrix if order is None else torch.empty_like(matrix).index_copy_(1, order, matrix)

    def quantize(self, matrix: Tensor) -> dict[str, Tensor]:
        """Quantize by round-to-nearest, without calibration. Act-order sorts the input features by their norm."""
        awq, columns, tensors = self.variant.packing == "awq", matrix.shape[1], {}
        order = matrix.float().norm(dim=0).argsort() if self.variant.act_order else None
        groups = self._grouped(matrix.float() if order is None else matrix.float()[:, order])
        low, high = groups.amin(dim=2).clamp_max(0), groups.amax(dim=2).clamp_min(0)
        symmetric = self.variant.packing == "compressed"
        scales = (torch.maximum(high, -low) / 7 if symmetric else (high - low) / 15).clamp_min(1e-6).half()
        zeros = torch.full_like(low, _MIDDLE) if symmetric else (-low / scales).round().clamp(0, 15)
        codes = ((groups / scales[:, :, None]).round() + zeros[:, :, None]).clamp(0, 15).flatten(1)[:, :columns]
        if self.variant.method == COMPRESSED_TENSORS:
            zero_points = {} if symmetric else {"weight_zero_point": _words(zeros, 0, False)}
            return {"weight_packed": _words(codes, 1, False), "weight_scale": scales.float(), **zero_points}
        if order is not None:
            inverse_order = order.argsort()
            codes, tensors["g_idx"] = codes[:, inverse_order], (inverse_order // self.variant.group).int()[None]
        qzeros = _words(zeros, 0, awq) - self._zero_offset
        return tensors | {"qweight": _words(codes, 0 if awq else 1, awq), "qzeros": qzeros, "scales": scales}

    @property
    def _zero_offset(self) -> int:
        return _ONES if self.variant.packing == "gptq" else 0

    def _grouped(self, matrix: Tensor) -> Tensor:
        group = self.variant.group or matrix.shape[1]
        return pad(matrix, (0, -matrix.shape[1] % group)).reshape(len(matrix), -1, group)


def __getattr__(name: str) -> Codec:
    """Return the codec of the variant called `name`, so that a `WeightFormat` can refer to it as `module:attribute`."""
    if name not in VARIANTS:
        raise AttributeError(name)
    return Codec(VARIANTS[name])


def _shifts(evens_first: bool) -> list[int]:
    """Return the bit offset in an int32 of each of eight consecutive values. AWQ puts the even ones in the low half."""
    return [4 * (index // 2 + index % 2 * 4 if evens_first else index) for index in range(PER_WORD)]


def _nibbles(words: Tensor, axis: int, evens_first: bool) -> Tensor:
    nibbles = [(words >> shift).to(torch.uint8) & 15 for shift in _shifts(evens_first)]
    return torch.stack(nibbles, dim=axis + 1).flatten(axis, axis + 1)


def pack_last_axis(nibbles: Tensor, evens_first: bool) -> Tensor:
    """Pack 4-bit values of shape `[..., 8]` into int32 words of shape `[...]`."""
    words = torch.zeros(nibbles.shape[:-1], dtype=torch.int32, device=nibbles.device)
    for nibble, shift in zip(nibbles.unbind(-1), _shifts(evens_first), strict=True):
        words |= nibble.int() << shift
    return words


def _words(nibbles: Tensor, axis: int, evens_first: bool) -> Tensor:
    return pack_last_axis(torch.unflatten(nibbles, axis, (-1, PER_WORD)).movedim(axis + 1, -1), evens_first)
