"""The launcher of the Triton kernels for block-sparse attention."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from core.api import AttentionBatch, AttentionNeed, BuildContext, HostBatch, KVScales, LayerParameters
from core.api.kernels.launch import ceil_div, launches_early, multiprocessors
from core_minimax_m3.attention import SCORES_BYTES
from core_minimax_m3.attention.cache import IndexedCache
from core_minimax_m3.attention.kernel import Kernel
from core_minimax_m3.attention.kernels.attend import attend_blocks, merge_splits
from core_minimax_m3.attention.kernels.selection import merge_picks, pick_blocks, score_blocks

_LARGE_SHARED_MEMORY = {"sm80", "sm90", "sm100", "sm103"}
_MOST_TILE_TOKENS = 16
_MOST_SPLITS = 16
_FEWEST_SCORE_SPLITS = 16
"""However large the batch, this many programs share a sequence's blocks, since it may be far longer than the others."""


def _power_of_2(size: int, least: int = 1) -> int:
    return max(1 << (size - 1).bit_length(), least)


@dataclass(frozen=True, slots=True)
class _Pass:
    """The tokens of a step whose scores are in memory together."""

    start: int
    stop: int
    most_queries: int
    """An upper bound on the tokens that any one sequence has in the pass."""

    @property
    def tokens(self) -> int:
        return self.stop - self.start


class TritonBlockSparse(Kernel):
    """Triton block-sparse attention for every phase. Decode and verify read all metadata on the device.

    Decode and verify attend one token at a time. Prefill attends a tile of tokens to the union of their picks, with a
    mask: neighbours pick many of the same blocks, and a block costs little more for a tile than for one token.
    """

    def __init__(self, need: AttentionNeed, context: BuildContext) -> None:
        super().__init__(need, context)
        self._is_prefill, self._picks = need.phase == "prefill", need.index_topk // need.index_block
        self._multiprocessors = multiprocessors(context.device)
        self._most_queries = self._longest = 0
        # The tiles are sized for 16-bit values on a GPU with large shared memory, and shrink by this factor.
        pressure = context.dtype.itemsize // 2 * (1 if need.device in _LARGE_SHARED_MEMORY else 2)
        rows = 128 // pressure if self._is_prefill else 16
        self._tile = min(max(rows // need.group_size, 1), _MOST_TILE_TOKENS) if self._is_prefill else 1
        self._score_tile = max(rows // need.kv_heads, 1)
        shared = {"PAGE_SIZE": need.page_size, "BLOCK": need.index_block, "PICKS": self._picks}
        self._score_constants = shared | {
            "HEADS": need.kv_heads,
            "DIM": need.index_dim,
            "TOKENS": self._score_tile,
            "ROWS": _power_of_2(self._score_tile * need.kv_heads, 16),
            "KEYS": _power_of_2(need.index_block, 16),
            "num_warps": 8 if rows == 128 else 4,
            "num_stages": max(3 // pressure, 1),
        }
        self._attend_constants = shared | {
            "KV_HEADS": need.kv_heads,
            "GROUP": need.group_size,
            "DIM": need.head_dim,
            "TOKENS": self._tile,
            "ROWS": _power_of_2(self._tile * need.group_size, 16),
            "KEYS": min(_power_of_2(need.index_block, 16), 64 // pressure),
            "num_warps": 8 if self._tile * need.group_size > 64 else 4,
            "num_stages": 3,
        }

    def plan(self, batch: HostBatch) -> None:
        if self._is_prefill:
            self._most_queries = int(np.diff(batch.query_starts).max(initial=0))
            self._longest = int(batch.lengths.max(initial=0))

    def run_with(
        self,
        queries: Tensor,
        index_queries: Tensor,
        cache: IndexedCache,
        batch: AttentionBatch,
        out: Tensor,
        layer: LayerParameters,
    ) -> None:
        if not (tokens := len(queries)):
            return
        need, most_queries, longest = self.need, self._most_queries, self._longest
        if not self._is_prefill:
            most_queries, longest = tokens // len(batch.rows), batch.page_table.shape[1] * need.page_size
        scored = (longest - 1) // need.index_block if longest > need.index_topk else 0
        at_once = max(SCORES_BYTES // (4 * need.kv_heads * max(scored, 1)), 1)
        for start in range(0, tokens, at_once):
            part = _Pass(start, min(start + at_once, tokens), min(most_queries, at_once))
            picks, counts = self._pick(self._score(index_queries, cache, batch, part, scored), batch, part)
            blocks, members = self._merge(picks, counts, batch, part) if self._tile > 1 else (picks, None)
            self._attend(
                queries, cache, batch, part, (blocks, members, counts), layer.kv_scales, out[start : part.stop]
            )

    def _score(self, queries: Tensor, cache: IndexedCache, batch: AttentionBatch, part: _Pass, blocks: int) -> Tensor:
        """Return `[kv_heads, tokens, blocks]` scores, which are filled in only where a query has to choose."""
        scores = queries.new_empty((self.need.kv_heads, part.tokens, max(blocks, 1)), dtype=torch.float32)
        if blocks:
            tiles = max(ceil_div(part.tokens, self._score_tile), len(batch.rows))
            splits = min(max(4 * self._multiprocessors // tiles, _FEWEST_SCORE_SPLITS), blocks)
            score_blocks[ceil_div(part.most_queries, self._score_tile), splits, len(batch.rows)](
                queries, cache.index_keys, scores, batch.page_table, batch.rows, batch.lengths, batch.query_starts,
                queries.stride(0), batch.page_table.stride(0), blocks, part.start, part.stop,
                **self._score_constants, launch_pdl=launches_early(),
            )  # fmt: skip
        return scores

    def _pick(self, scores: Tensor, batch: AttentionBatch, part: _Pass) -> tuple[Tensor, Tensor]:
        """Return each query's blocks, `[kv_heads, tokens, picks]`, and how many it has."""
        heads, tokens, blocks = scores.shape
        picks = scores.new_empty((heads, tokens, self._picks), dtype=torch.int32)
        counts = picks.new_empty((heads, tokens))
        pick_blocks[tokens, heads](
            scores, picks, counts, batch.lengths, batch.query_starts, len(batch.rows), blocks, part.start,
            BLOCK=self.need.index_block, PICKS=self._picks, WIDTH=_power_of_2(self._picks, 2), SCORES=256,
            num_warps=1, launch_pdl=launches_early(),
        )  # fmt: skip
        return picks, counts

    def _merge(self, picks: Tensor, counts: Tensor, batch: AttentionBatch, part: _Pass) -> tuple[Tensor, Tensor]:
        """Return each tile's blocks, and which of its queries picked each. `counts` is updated to match."""
        blocks, members = torch.empty_like(picks), torch.empty_like(picks)
        merge_picks[ceil_div(part.most_queries, self._tile), self.need.kv_heads, len(batch.rows)](
            picks, blocks, members, counts, batch.lengths, batch.query_starts, part.start, part.stop,
            PICKS=self._picks, WIDTH=_power_of_2(self._picks), TOKENS=self._tile, ROWS=_power_of_2(self._tile),
            num_warps=1, launch_pdl=launches_early(),
        )  # fmt: skip
        return blocks, members

    def _attend(
        self,
        queries: Tensor,
        cache: IndexedCache,
        batch: AttentionBatch,
        part: _Pass,
        lists: tuple[Tensor, Tensor | None, Tensor],
        scales: KVScales,
        out: Tensor,
    ) -> None:
        """Attend to the listed blocks. A pass with too few tiles to fill the GPU splits each tile's list."""
        need = self.need
        programs = ceil_div(part.tokens, self._tile) * need.kv_heads
        splits = min(max((2 if self._is_prefill else 4) * self._multiprocessors // programs, 1), _MOST_SPLITS)
        parts, log_totals = out, None
        if splits > 1:
            log_totals = queries.new_empty((part.tokens, need.heads, splits), dtype=torch.float32)
            parts = log_totals.new_empty((*log_totals.shape, need.head_dim))
        attend_blocks[ceil_div(part.most_queries, self._tile) * need.kv_heads, splits, len(batch.rows)](
            queries, cache.keys, cache.values, parts, log_totals, *lists,
            batch.page_table, batch.rows, batch.lengths, batch.query_starts,
            queries.stride(0), batch.page_table.stride(0), part.start, part.stop,
            need.scale * scales.keys * math.log2(math.e), float(scales.values),
            **self._attend_constants, launch_pdl=launches_early(),
        )  # fmt: skip
        if splits > 1:
            merge_splits[(part.tokens * need.heads,)](
                parts, log_totals, out, splits, DIM=need.head_dim, MOST_SPLITS=_MOST_SPLITS, launch_pdl=launches_early()
            )
