"""Chooses the tiles of the LoRA kernels, and launches them: two launches for a layer, however many parts it has."""

import math
from itertools import accumulate

import torch
from torch import Tensor
from triton import next_power_of_2

from core.api import BuildContext, LoRABatch, LoRAKernel, LoRANeed, LoRAWeights
from core.api.kernels.launch import Launch, aligned, ceil_div
from core.backends.triton.lora.kernels import expand, shrink

_FEW_TOKENS = 512
"""Up to here a step has few tiles, so it fills the GPU by splitting the input features finely."""
_COLUMNS_IN_A_SPLIT = 512
_BLOCK_ROWS = 256
_MOST_PREFETCHED = 1024


class _Tiling:
    """The two launches for tiles of one size."""

    def __init__(self, need: LoRANeed, block_tokens: int, block_bytes: int, most_splits: int, itemsize: int) -> None:
        """`block_bytes` is how much of a token's input features one step of the shrink kernel takes."""
        block_rank, block_columns = 16 if need.rank <= 16 else 32, block_bytes // itemsize
        splits = min(next_power_of_2(ceil_div(need.columns, _COLUMNS_IN_A_SPLIT) + 1) // 2, most_splits)
        steps = ceil_div(need.columns, splits * block_columns)
        unit = math.gcd(16, *need.part_rows)
        shared = {"PARTS": need.parts, "RANK": need.rank, "SLOTS": need.slots, "SPLITS": splits}
        shared |= {"BLOCK_SLOTS": next_power_of_2(need.slots), "BLOCK_TOKENS": block_tokens, "BLOCK_RANK": block_rank}
        prefetched = min(next_power_of_2(steps * block_columns), _MOST_PREFETCHED)
        self._shrink = Launch(
            shrink, COLUMNS=need.columns, BLOCK_COLUMNS=block_columns, STEPS=steps, PREFETCHED=prefetched, **shared
        )
        edges = tuple(each // unit for each in accumulate(need.part_rows, initial=0))
        self._expand = Launch(expand, ROWS=need.rows, EDGES=edges, UNIT=unit, BLOCK_ROWS=_BLOCK_ROWS, **shared)
        self._shrink_blocks = need.parts * ceil_div(need.rank, block_rank) * splits
        self._expand_blocks = sum(ceil_div(rows, _BLOCK_ROWS) for rows in need.part_rows)
        self._block_tokens, self._block_rank, self._slots = block_tokens, block_rank, need.slots

    def __call__(self, weights: LoRAWeights, x: Tensor, batch: LoRABatch, out: Tensor) -> None:
        tokens = x.shape[0]
        # The most tiles: each slot's first token opens one, and each further one takes a whole tile's tokens.
        opened = min(self._slots, tokens)
        tiles = opened + (tokens - opened) // self._block_tokens
        shrunk = x.new_empty((tokens, self._shrink_blocks, self._block_rank), dtype=torch.float32)
        groups = weights.ranks, batch.starts, batch.order
        self._shrink((self._shrink_blocks, tiles, 1), x, weights.a, *groups, shrunk)
        self._expand((self._expand_blocks, tiles, 1), shrunk, weights.b, *groups, out)


class TritonLoRA(LoRAKernel):
    """A LoRA kernel whose launches depend only on the number of tokens. It uses no atomics."""

    def __init__(self, need: LoRANeed, context: BuildContext) -> None:
        super().__init__(need, context)
        itemsize = context.dtype.itemsize
        self._few = _Tiling(need, block_tokens=16, block_bytes=512, most_splits=16, itemsize=itemsize)
        self._many = _Tiling(need, block_tokens=32, block_bytes=256, most_splits=2, itemsize=itemsize)

    def run(self, weights: LoRAWeights, x: Tensor, batch: LoRABatch, out: Tensor) -> None:
        if tokens := x.shape[0]:
            (self._few if tokens <= _FEW_TOKENS else self._many)(weights, aligned(x), batch, target := aligned(out))
            if target is not out:
                out.copy_(target)
