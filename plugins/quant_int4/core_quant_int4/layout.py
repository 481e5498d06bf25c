"""Every variant, repacked into the one layout that the kernel reads."""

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
"""The columns that the kernel takes at a time. Rows are padded to a multiple too, so that no weight needs a mask."""
# From here up a 16-bit float counts in ones, so a code that is ORed into its last bits is added to it.
MAGIC = {torch.float16: 0x6400, torch.bfloat16: 0x4300}


def groups_per_step(variant: Variant) -> int:
    return STEP // (variant.group or STEP)


@dataclass(frozen=True, slots=True)
class Packed:
    """The first axis is of the experts, of which a linear layer has one. A tile's step is one run of memory."""

    words: Tensor
    """int32, `[experts, steps, rows, 16]`, in the order that `kernels._decode` undoes."""
    groups: Tensor
    """int32, `[experts, steps, rows, groups]`: two 16-bit floats, the scale below the zero plus `MAGIC`."""
    order: Tensor | None
    """int32, `[experts, columns]`: with act-order, the input's column for each of these."""
    bias: Tensor | None

    @classmethod
    def of(cls, weights: Weights, variant: Variant, dtype: torch.dtype, gated: bool) -> Self:
        stacked = {suffix: each.reshape(-1, *each.shape[-2:]) for suffix, each in weights.tensors.items()}
        experts, results = len(stacked["scales"]), list[Tensor]()
        for expert in range(experts):  # Unpacked, all at once would outweigh the layer.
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

    # A matrix instruction wants, of every eight columns, a pair from each of four threads. So that no value has to
    # change threads, a thread's sixteen bytes hold all of its pairs: [word, pair, thread, 2] -> [thread, word, 8].
    by_thread = torch.unflatten(by_step(codes, STEP), 2, (4, 4, 4, 2)).permute(0, 1, 4, 2, 3, 5)
    words = pack_last_axis(by_thread.reshape(steps, -1, 16, 8), evens_first=True)
    halves = torch.stack([scales.to(dtype).view(torch.int16), zeros.short() + MAGIC[dtype]], dim=-1)
    groups = halves.view(torch.int32)[:, :, 0]
    groups = by_step(groups if variant.group else groups.expand(-1, steps), groups_per_step(variant))
    return [words, groups, *([] if order is None else [order.int()])]
