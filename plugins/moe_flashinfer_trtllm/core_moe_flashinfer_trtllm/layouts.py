"""The orders in which the kernels read stacked `[experts, rows, columns]` weights. Each function copies once."""

import torch
from torch import Tensor

_BLOCK_BYTES = 128


def up_first(gate_up: Tensor) -> Tensor:
    return gate_up.view(torch.uint8).roll(gate_up.shape[1] // 2, dims=1).view(gate_up.dtype)


def shuffled(weights: Tensor, *, gated: bool) -> Tensor:
    return weights.view(torch.uint8).index_select(1, _row_order(weights, gated)).view(weights.dtype)


def shuffled_in_blocks(weights: Tensor, *, gated: bool) -> Tensor:
    """As `[experts, blocks, rows, 128 bytes of a row]`, which the library calls BlockMajorK."""
    blocks = weights.view(*weights.shape[:2], -1, _BLOCK_BYTES // weights.element_size()).transpose(1, 2)
    return blocks.index_select(2, _row_order(weights, gated)).contiguous()


def _row_order(weights: Tensor, gated: bool) -> Tensor:
    rows = torch.arange(weights.shape[1], device=weights.device)
    if gated:
        # The activation is fused into the first product, and finds each up row just ahead of its gate row.
        gate, up = rows.chunk(2)
        rows = torch.stack([up, gate], dim=1)
    # The kernels write their result transposed, and for that want every 32 rows as an 8 x 4 transpose.
    return rows.view(-1, 8, 4).transpose(1, 2).flatten()
