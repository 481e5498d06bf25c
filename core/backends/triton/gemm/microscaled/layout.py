"""Repacks MXFP4 and MXFP8 weights into the order in which the GEMM's threads multiply them.

A matrix is cut into chunks of 64 x 64, stored with those of the same output features next to each other. A chunk is one
plane of 512 words for every four bits of a weight, then 32 words of scales.

Of a chunk, each of 128 threads multiplies two adjacent rows, and in each row two adjacent weights (a *pair*) of every
eight. A plane holds 16 bytes for each thread: one word for each of its two scale blocks and two rows. The halves of a
word hold the first and the second weights of its pairs, so that one instruction works on both.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from core.api import Weights
from core.api.kernels.launch import aligned, ceil_div
from core.backends.triton.gemm import MX_CHUNK

CHUNK = MX_CHUNK
PLANE_WORDS, SCALE_WORDS = 512, 32
LONGEST_STEP = 256
"""The most input features in one iteration of the GEMM. The last may read past the matrix, and multiply by zeros."""

_BLOCK = 32
_E8M0_BIAS = 127
_EXPONENT_BIAS = {4: 1, 8: 7}
# The largest finite exponent field of each dtype, and the bit at which that field starts.
_EXPONENT_FIELD = {torch.bfloat16: (254, 7), torch.float16: (30, 10)}
# For each of four FP4 pairs, the bits of a half word at which its sign and its magnitude start. See `decode`.
_FP4_FIELDS = ((15, 6), (12, 3), (13, 0), (14, 9))
_WEIGHTS_AT_ONCE = 2**26
"""Experts are repacked in batches of this many weights, which bounds both the temporary memory and the launches."""


def chunk_words(bits: int) -> int:
    """Return the size of a chunk in 32-bit words, for weights of this many bits."""
    return bits // 4 * PLANE_WORDS + SCALE_WORDS


@dataclass(frozen=True, slots=True)
class Packed:
    """One layer's repacked weights. A linear layer counts as one expert."""

    words: Tensor
    """The chunks of all experts, as flat int32."""
    factors: Tensor
    """What each expert's products are multiplied by, as float32.

    `decode` leaves a weight too small by the difference of two exponent biases. To correct that and to scale it in one
    multiplication, an expert's scales are raised until the largest is the dtype's largest power of two.
    """
    bias: Tensor | None

    @classmethod
    def of(cls, weights: Weights, bits: int, dtype: torch.dtype, gated: bool) -> Self:
        """Repack `weights`. If `gated`, gate and up features are made to alternate, so that a thread holds both."""
        codes, scales = (weights.tensors[name].view(torch.uint8) for name in ("weight", "weight_scale"))
        codes, scales = (each.reshape(-1, *each.shape[-2:]) for each in (codes, scales))
        experts, rows, columns = *scales.shape[:2], scales.shape[2] * _BLOCK
        size = ceil_div(rows, CHUNK) * ceil_div(columns, CHUNK) * chunk_words(bits)
        words = codes.new_zeros(experts * size + LONGEST_STEP // CHUNK * chunk_words(bits), dtype=torch.int32)
        largest, batch = scales.amax(dim=(1, 2)).int(), max(_WEIGHTS_AT_ONCE // (rows * columns), 1)
        for first in range(0, experts, batch):
            own = slice(first, first + batch)
            own_codes, own_scales = (_alternate(each[own]) if gated else each[own] for each in (codes, scales))
            parts = _planes(own_codes, bits), _scale_words(own_scales - largest[own, None, None], dtype)
            words[: experts * size].view(experts, size)[own] = torch.cat(parts, dim=-1).flatten(1)
        factors = (largest - _E8M0_BIAS - _EXPONENT_BIAS[bits]).float().exp2()
        bias = weights.bias
        return cls(words, factors, None if bias is None else aligned(_alternate(bias) if gated else bias))


def _alternate(gate_up: Tensor) -> Tensor:
    return torch.unflatten(gate_up, 1, (2, -1)).transpose(1, 2).flatten(1, 2)


def _by_chunk(matrices: Tensor, width: int) -> Tensor:
    """Pad matrices to whole chunks `width` wide, as `[expert, chunk down, chunk across, two rows, row, column]`."""
    padded = pad(matrices, (0, -matrices.shape[2] % width, 0, -matrices.shape[1] % CHUNK))
    return padded.view(len(padded), padded.shape[1] // CHUNK, CHUNK // 2, 2, -1, width).permute(0, 1, 4, 2, 3, 5)


def _planes(codes: Tensor, bits: int) -> Tensor:
    """Return the words of each chunk's weights, from the checkpoint's bytes."""
    if bits == 4:
        codes = torch.stack([codes & 15, codes >> 4], dim=-1).flatten(2)
    chunks = _by_chunk(codes, CHUNK)
    # [two rows, row, block, pair, thread, half] -> [pair, chunk, two rows, thread, block, row, half]
    pairs = chunks.reshape(-1, CHUNK // 2, 2, 2, 4, 4, 2).permute(4, 0, 1, 5, 3, 2, 6)
    if bits == 4:
        halves = torch.zeros(pairs.shape[1:], dtype=torch.int16, device=codes.device)
        for pair, (sign, magnitude) in zip(pairs, _FP4_FIELDS, strict=True):
            halves |= (pair >> 3).short() << sign | (pair & 7).short() << magnitude
    else:
        halves = torch.stack([pairs[first].short() << 8 | pairs[first + 1] for first in (0, 2)], dim=1).contiguous()
    return halves.view(torch.int32).view(*chunks.shape[:3], -1)


def _scale_words(below_largest: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the words of each chunk's scales, from how far each exponent is below its expert's largest.

    A word holds a thread's four exponent fields. Those of its first block are where two 16-bit floats have them, and
    those of its second are rotated right by eight bits, into the gaps.
    """
    top, start = _EXPONENT_FIELD[dtype]
    fields = _by_chunk((below_largest + top).clamp_min(0), CHUNK // _BLOCK).long() << start
    first, second = (fields[..., 0, :] | fields[..., 1, :] << 16).unbind(-1)
    return (first | second >> 8 | (second & 0xFF) << 24).int()
