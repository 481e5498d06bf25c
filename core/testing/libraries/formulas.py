"""Plain torch formulas to write stand-ins with: FP8 and NVFP4 rounding, swizzled scales, and a mixture of experts."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import linear

FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
"""The value of each e2m1 code. The high bit is the sign."""
E4M3_MAX = 448
_FP4_MAX, _FP4_BLOCK, _FP8_BLOCK = 6, 16, 128


def round_fp8(x: Tensor) -> Tensor:
    """Round to e4m3, saturating as kernels do, and return float32."""
    return x.clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn).float()


def from_fp8_blocks(values: Tensor, scales: Tensor) -> Tensor:
    """Dequantize an FP8 matrix that has one scale for each 128 x 128 block."""
    rows, columns = (torch.arange(size, device=values.device) // _FP8_BLOCK for size in values.shape)
    return values.float() * scales[rows[:, None], columns]


def to_fp4(x: Tensor, global_scale: Tensor) -> tuple[Tensor, Tensor]:
    """Quantize `x * global_scale` to NVFP4. Returns the codes, two to a byte, and an e4m3 scale for each 16 values.

    A block's scale saturates, as it does in FlashInfer's kernel.
    """
    factor = global_scale.item()
    limit = _FP4_MAX * E4M3_MAX / factor
    blocks = x.float().clamp(-limit, limit).unflatten(1, (-1, _FP4_BLOCK))
    scales = (blocks.abs().amax(dim=2) / _FP4_MAX * factor).to(torch.float8_e4m3fn)
    steps = scales.float().where(scales.float() > 0, 1)
    scaled = (blocks * factor / steps[..., None]).flatten(1)
    magnitudes = FP4_VALUES[:8].to(x.device)
    codes = torch.bucketize(scaled.abs(), (magnitudes[:-1] + magnitudes[1:]) / 2) + 8 * (scaled < 0)
    return (codes[:, 0::2] + 16 * codes[:, 1::2]).byte(), scales


def from_fp4(values: Tensor, block_scales: Tensor) -> Tensor:
    """Dequantize an NVFP4 matrix from its packed codes and unswizzled block scales. No global scale is applied."""
    packed = values.view(torch.uint8).long()
    codes = torch.stack([packed % 16, packed // 16], dim=2).flatten(1)
    scales = block_scales.view(torch.float8_e4m3fn).float().repeat_interleave(_FP4_BLOCK, dim=1)
    return FP4_VALUES.to(values.device)[codes] * scales


def round_fp4(x: Tensor) -> Tensor:
    """Round a matrix to NVFP4 with a global scale of 1, and return float32."""
    return from_fp4(*to_fp4(x, x.new_ones(())))


def swizzle(scales: Tensor) -> Tensor:
    """Pad block scales and arrange them in the 128 x 4 tiles that Blackwell's kernels read. The result is flat."""
    offsets, size = _swizzled_offsets(*scales.shape[-2:])
    out = scales.new_zeros(*scales.shape[:-2], size)
    out[..., offsets] = scales
    return out.flatten()


def unswizzle(scales: Tensor, rows: int, columns: int) -> Tensor:
    """Read a `rows` x `columns` matrix of e4m3 block scales back from the 128 x 4 tiles of Blackwell's kernels."""
    offsets, size = _swizzled_offsets(rows, columns)
    return scales.view(torch.uint8).view(size)[offsets].view(torch.float8_e4m3fn)


def _swizzled_offsets(rows: int, columns: int) -> tuple[Tensor, int]:
    """Return each scale's offset in the 128 x 4 layout, as FlashInfer's `get_sf_out_offset_128x4`, and its size."""
    row, column = torch.arange(rows)[:, None], torch.arange(columns)
    tiles_across = -(-columns // 4)
    tile = row // 128 * tiles_across + column // 4
    return tile * 512 + row % 32 * 16 + row % 128 // 32 * 4 + column % 4, -(-rows // 128) * tiles_across * 512


def mixture(
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    first_expert: int,
    matrices: Iterable[tuple[Tensor, Tensor]],
    factors: Sequence[Tensor] | None = None,
    rounding: Callable[[Tensor], Tensor] = lambda x: x,
    biases: Sequence[Tensor | None] = (None, None),
    swiglu: Sequence[Tensor | None] = (None, None, None),
) -> Tensor:
    """Compute one rank's SwiGLU experts, which start at `first_expert`, on tokens that are already routed.

    `matrices` yields each local expert's `([up; gate], down)`. `factors` holds three vectors, with a multiplier for
    each expert's gate, up and down products. `rounding` is applied to the input of the down projection.

    `biases` holds the two projections' biases, and `swiglu` the vectors of alpha, beta and the clamp's limit. As in
    TensorRT-LLM's kernels, biases, beta and the limit apply before the factors do.
    """
    out = torch.zeros_like(x)
    for index, (up_gate, down) in enumerate(matrices):
        tokens, choices = torch.where(topk_ids == first_expert + index)
        if len(tokens):
            for_gate, for_up, for_down = (1, 1, 1) if factors is None else (each[index] for each in factors)
            first_bias, second_bias = (None if each is None else each[index] for each in biases)
            alpha, beta, limit = (
                default if each is None else float(each[index])
                for each, default in zip(swiglu, (1, 0, torch.inf), strict=True)
            )
            up, gate = linear(x[tokens], up_gate.float(), first_bias).chunk(2, dim=1)
            gate, up = gate.clamp(max=limit) * for_gate, (up.clamp(-limit, limit) + beta) * for_up
            product = linear(rounding(gate * (alpha * gate).sigmoid() * up), down.float(), second_bias) * for_down
            out.index_add_(0, tokens, product * topk_weights[tokens, choices, None])
    return out
