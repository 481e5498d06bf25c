"""Reorders `[experts, out_features, in_features]` weights for the TensorRT-LLM kernels. Each function copies once."""

import torch
from torch import Tensor
from torch.nn.functional import pad

_BLOCK_BYTES = 128


def up_first(gate_up: Tensor) -> Tensor:
    """Swap the gate and up halves of the output features."""
    return gate_up.view(torch.uint8).roll(gate_up.shape[1] // 2, dims=1).view(gate_up.dtype)


def padded(weights: Tensor, rows: int, columns: int, *, gated: bool) -> Tensor:
    """Pad each expert with zeros to `rows` x `columns`, unless it has that shape. If `gated`, pad each half to it."""
    parts = weights.unflatten(1, (2 if gated else 1, -1))
    missing = 0, columns - parts.shape[3], 0, rows - parts.shape[2]
    return pad(parts, missing).flatten(1, 2) if any(missing) else weights


def shuffled(weights: Tensor, *, gated: bool) -> Tensor:
    """Permute the output features into the kernels' shuffled order. If `gated`, also interleave up and gate."""
    return weights.view(torch.uint8).index_select(1, _row_order(weights, gated)).view(weights.dtype)


def shuffled_in_blocks(weights: Tensor, *, gated: bool) -> Tensor:
    """Shuffle the weights and split each row into 128-byte blocks: `[experts, blocks, rows, block]`, or BlockMajorK."""
    blocks = weights.view(*weights.shape[:2], -1, _BLOCK_BYTES // weights.element_size()).transpose(1, 2)
    return blocks.index_select(2, _row_order(weights, gated)).contiguous()


def _row_order(weights: Tensor, gated: bool) -> Tensor:
    rows = torch.arange(weights.shape[1], device=weights.device)
    if gated:
        # The activation is fused into the first GEMM, and expects each up row just before its gate row.
        gate, up = rows.chunk(2)
        rows = torch.stack([up, gate], dim=1)
    # The kernels write their output transposed, which needs every 32 rows permuted as an 8 x 4 transpose.
    return rows.view(-1, 8, 4).transpose(1, 2).flatten()
