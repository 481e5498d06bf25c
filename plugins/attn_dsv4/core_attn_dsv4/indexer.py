"""Launches the indexer's kernels, in passes over as many tokens as a fixed buffer has room to score."""

from typing import Any

import torch
from torch import Tensor
from triton import next_power_of_2

from core.api import AttentionNeed, BuildContext, CompressedBatch, CompressedQueries
from core.api.kernels.launch import ceil_div, launches_early, multiprocessors
from core_attn_dsv4 import SCORE_BYTES
from core_attn_dsv4.kernels.common import batch_arguments
from core_attn_dsv4.kernels.indexer import score, select

_SCORED_AT_ONCE = 64
_PROGRAMS_PER_SM = 4


class Indexer:
    """Picks the entries that each token attends to."""

    def __init__(self, need: AttentionNeed, context: BuildContext) -> None:
        self._need, self._programs = need, _PROGRAMS_PER_SM * multiprocessors(context.device)
        self._block = max(next_power_of_2(need.index_topk), 32)
        self._held = 4 * self._block
        # The buffer is allocated now, so that the KV pool is sized around it: the warm-up has no long sequences.
        wanted = context.max_tokens * self._stride(context.context_length)
        self._scores = torch.empty(min(wanted, SCORE_BYTES // 4), dtype=torch.float32, device=context.device)
        self._constants: dict[str, Any] = {
            "TOPK": need.index_topk,
            "RATIO": need.compress_ratio,
            "PAGE_SIZE": need.page_size,
            "TOKENS_PER_SLOT": need.tokens_per_slot,
            "launch_pdl": launches_early(),
        }

    def picks(
        self, queries: CompressedQueries, keys: Tensor, cos_sin: Tensor, batch: CompressedBatch, longest: int
    ) -> Tensor:
        """Return the cache rows of each token's best entries, `[tokens, index_topk]`. No sequence exceeds `longest`.

        The row of a token that has no more than `index_topk` entries is left unwritten.
        """
        need, heads, weights = self._need, queries.index_heads, queries.index_weights
        assert heads is not None and weights is not None
        picks = batch.entry_table.new_empty((len(heads), need.index_topk))
        if (entries := longest // need.compress_ratio) <= need.index_topk:
            return picks
        stride = self._stride(longest)
        at_once = len(self._scores) // stride
        for first in range(0, len(heads), at_once):
            tokens = min(at_once, len(heads) - first)
            shared = *batch_arguments(batch), batch.entry_table, first, self._scores, stride
            splits = min(ceil_div(self._programs, tokens), ceil_div(entries, _SCORED_AT_ONCE))
            score[tokens, splits](
                *shared, heads, heads.stride(0), weights, weights.stride(0), cos_sin, len(cos_sin), keys,
                HEADS=need.index_heads, DIM=need.index_dim, ROPE=need.rope_dim, BLOCK=_SCORED_AT_ONCE,
                num_stages=2 if heads.itemsize > 2 else 4, **self._constants,
            )  # fmt: skip
            warps = 4 if self._block <= 512 else 8
            select[(tokens,)](*shared, picks, BLOCK=self._block, HELD=self._held, num_warps=warps, **self._constants)
        return picks

    def _stride(self, longest: int) -> int:
        """Return the floats that a token takes: its scores in whole vectors, and the spare ones that `select` uses."""
        return 16 * ceil_div(longest // self._need.compress_ratio, 16) + self._held
