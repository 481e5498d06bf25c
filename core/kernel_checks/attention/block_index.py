"""The indexer's part of a test case for block-sparse attention.

Rounding could change which blocks are picked, and with them the output. To prevent that, every index vector is exact
after its norm and RoPE, and a query with a tie for its last block is drawn again.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from core.api import AttentionNeed, BlockSparseCache, BuildContext, QKTransform
from core.kernel_checks.attention.sparse import rope_neox

_ANGLES = 61
_QUERIES_AT_ONCE = 256
_MOST_DRAWS = 64


class BlockIndex:
    """Writes random index keys to a cache, and computes which positions each index query leaves out."""

    def __init__(self, need: AttentionNeed, context: BuildContext, generator: torch.Generator) -> None:
        self._need, self._context, self._generator = need, context, generator
        angles = self._randint(4, _ANGLES, (need.rotary_dim or need.head_dim) // 2) * (torch.pi / 2)
        self._cos_sin = torch.cat([angles.cos(), angles.sin()], dim=1).round()
        self._query_weight, self._key_weight = (1.0 + self._randint(32, need.index_dim) for _ in range(2))
        self._queries: list[Tensor] = []

    def queries(self) -> Tensor:
        """Return the index queries of all sequences as the cache transformed them, strided as in a fused projection."""
        return torch.cat(self._queries).repeat(1, 2, 1)[:, : self._need.kv_heads]

    def write(self, cache: BlockSparseCache, slots: Tensor, steps: Sequence[slice], count: int) -> Tensor:
        """Write one sequence, whose last `count` tokens are queries.

        Returns whether each position is outside the picked blocks, as `[count, kv_heads, length]`.
        """
        length, heads = len(slots), self._need.kv_heads
        angles, signs = self._randint(_ANGLES, length).int(), self._signs(length, heads + 1)
        keys = self._rotated(signs[:, heads:] * self._key_weight, angles)[:, 0]
        unpicked = []
        for positions in torch.arange(length - count, length, device=slots.device).split(_QUERIES_AT_ONCE):
            signs[positions, :heads], left_out = self._draw_queries(keys, positions, angles[positions])
            unpicked.append(left_out)
        # The norm recovers the signs from any multiple of them.
        projected = (signs * (1 + self._randint(4, length, heads + 1, 1))).to(self._context.dtype).flatten(1)
        transform = QKTransform(self._cos_sin, (self._query_weight, self._key_weight), 1e-12)
        written = [cache.write_index(projected[step], angles[step], slots[step], transform) for step in steps]
        self._queries.append(torch.cat(written)[-count:])
        return torch.cat(unpicked)

    def _draw_queries(self, keys: Tensor, positions: Tensor, angles: Tensor) -> tuple[Tensor, Tensor]:
        """Draw the signs of index queries that have no tie. Return them, and the positions that they leave out."""
        size, budget = self._need.index_block, self._need.index_topk // self._need.index_block
        signs = self._signs(len(positions), self._need.kv_heads)
        block_of_key = torch.arange(len(keys), device=keys.device) // size
        blocks = torch.arange(max(len(keys) // size, budget) + 1, device=keys.device)
        own = positions[:, None, None] // size
        padded = torch.nn.functional.pad(keys, (0, 0, 0, len(blocks) * size - len(keys)))
        for _ in range(_MOST_DRAWS):
            scores = (self._rotated(signs * self._query_weight, angles) @ padded.T).unflatten(2, (-1, size)).amax(dim=3)
            scores = scores.masked_fill(blocks > own, -torch.inf).masked_fill(blocks == own, torch.inf)
            last, runner_up = scores.topk(budget + 1).values[..., -2:].split(1, dim=2)
            if not (tied := (last == runner_up) & last.isfinite()).any():
                return signs, (scores < last)[..., block_of_key]
            signs = torch.where(tied, self._signs(*signs.shape[:2]), signs)
        raise ValueError("the indexer is too small to tell this many blocks apart")

    def _rotated(self, heads: Tensor, angles: Tensor) -> Tensor:
        return rope_neox(heads, *self._cos_sin[angles, None].chunk(2, dim=2))

    def _signs(self, tokens: int, heads: int) -> Tensor:
        return 2.0 * self._randint(2, tokens, heads, self._need.index_dim) - 1

    def _randint(self, limit: int, *shape: int) -> Tensor:
        return torch.randint(limit, shape, generator=self._generator, device=self._context.device)
