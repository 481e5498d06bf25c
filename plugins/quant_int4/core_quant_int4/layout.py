"""Repacks the weights of every 4-bit variant into the one layout that the kernel reads."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from core.api import Weights
from core.api.kernels.launch import aligned, ceil_div
from core_quant_int4.codecs import Codec, pack_last_axis
from core_quant_int4.variants import Variant

STEP = 128
"""The input features per loop iteration (`BLOCK_K`). Both dimensions are padded to it, so weight loads need no mask."""
# The bits of the 16-bit float whose last place is worth 1, so ORing a 4-bit value into it adds that value.
MAGIC = {torch.float16: 0x6400, torch.bfloat16: 0x4300}


def groups_per_step(variant: Variant) -> int:
    """Return the number of quantization groups in `STEP` input features."""
    return STEP // (variant.group or STEP)


@dataclass(frozen=True, slots=True)
class Packed:
    """One layer's repacked weights. The first axis is the expert; a linear layer has one.

    The weights that a tile reads in one loop iteration are contiguous in memory.
    """

    words: Tensor
    """The packed 4-bit values, int32 `[experts, steps, rows, 16]`, in the order that `kernels._decode` expects."""
    groups: Tensor
    """Each group's parameters, int32 `[experts, steps, rows, groups]`.

    The low 16 bits are the scale, and the high 16 bits are the zero point plus `MAGIC`, both as 16-bit floats.
    """
    order: Tensor | None
    """With act-order, the input feature that each repacked column reads, int32 `[experts, columns]`."""
    bias: Tensor | None

    @classmethod
    def of(cls, weights: Weights, variant: Variant, dtype: torch.dtype, gated: bool) -> Self:
        stacked = {suffix: each.reshape(-1, *each.shape[-2:]) for suffix, each in weights.tensors.items()}
        experts, results = len(next(iter(stacked.values()))), list[Tensor]()
        for expert in range(experts):  # One at a time: unpacking all experts would take more memory than the layer.
            own = _repack({suffix: each[expert] for suffix, each in stacked.items()}, variant, dtype, gated)
            results = results or [each.new_empty((experts, *each.shape)) for each in own]
            for whole, each in zip(results, own, strict=True):
                whole[expert] = each
        words, groups, *order = results
        return cls(words, groups, order[0] if order else None, None if weights.bias is None else aligned(weights.bias))


def _repack(tensors: Mapping[str, Tensor], variant: Variant, dtype: torch.dtype, gated: bool) -> list[Tensor]:
    codes, zeros, scales, order = Codec(variant).unpack(tensors)
    rows, steps = len(codes), ceil_div(codes.shape[1], STEP)

    def by_step(matrix: Tensor, width: int) -> Tensor:
        if gated:
            matrix = torch.unflatten(matrix, 0, (2, -1)).transpose(0, 1).flatten(0, 1)
        padded = pad(matrix, (0, steps * width - matrix.shape[1], 0, -rows % STEP))
        return padded.reshape(-1, steps, width).transpose(0, 1)

    # The MMA instruction takes two of every eight columns from each of four threads. To avoid shuffles, each thread's
    # sixteen bytes hold all of its pairs: [word, pair, thread, 2] -> [thread, word, 8].
    by_thread = torch.unflatten(by_step(codes, STEP), 2, (4, 4, 4, 2)).permute(0, 1, 4, 2, 3, 5)
    words = pack_last_axis(by_thread.reshape(steps, -1, 16, 8), evens_first=True)
    halves = torch.stack([scales.to(dtype).view(torch.int16), zeros.short() + MAGIC[dtype]], dim=-1)
    groups = halves.view(torch.int32)[:, :, 0]
    groups = by_step(groups if variant.group else groups.expand(-1, steps), groups_per_step(variant))
    return [words, groups, *([] if order is None else [order.int()])]
