"""The `dsv4` backend's kernel, which chooses the tiles and the split over keys, and launches the Triton kernels."""

from typing import Any

import torch
from torch import Tensor
from triton import next_power_of_2

from core.api import (
    E4M3,
    AttentionNeed,
    BuildContext,
    CompressedBatch,
    CompressedKernel,
    CompressedQueries,
    CompressedTransform,
    HostBatch,
)
from core.api.kernels.attention import merge
from core.api.kernels.launch import ceil_div, launches_early, multiprocessors
from core_attn_dsv4.cache import Entries, Window
from core_attn_dsv4.indexer import Indexer
from core_attn_dsv4.kernels.attend import attend
from core_attn_dsv4.kernels.common import batch_arguments

_FEWEST_HEADS = 16
_MOST_SPLITS = 32
_LARGE_SHARED_MEMORY = {"sm80", "sm90", "sm100", "sm103"}


class TritonCompressed(CompressedKernel[Window, Entries]):
    """Compressed attention in Triton.

    A step of many tokens gives each program as many of a token's heads as fit, to read its keys once. A step of a few
    would leave most SMs idle that way, so its programs take 16 heads and a split of the keys.
    """

    def __init__(self, need: AttentionNeed, context: BuildContext) -> None:
        super().__init__(need, context)
        self._indexer = Indexer(need, context) if need.index_topk else None
        self._multiprocessors = multiprocessors(context.device)
        self._longest: int | None = None
        is_tight = context.dtype.itemsize > 2 or need.device not in _LARGE_SHARED_MEMORY
        # Widening an FP8 cache takes registers, and only Hopper has the shared memory for 64 keys.
        most_heads = _FEWEST_HEADS if is_tight else 32 if need.kv_dtype == E4M3 else 64
        self._heads = min(max(next_power_of_2(need.heads), _FEWEST_HEADS), most_heads)
        self._keys = 16 if is_tight else 64 if need.device == "sm90" else 32
        self._constants: dict[str, Any] = {
            "HEADS": need.heads,
            "DIM": need.head_dim,
            "ROPE": need.rope_dim,
            "WINDOW": need.window,
            "TOPK": need.index_topk,
            "RATIO": need.compress_ratio,
            "PAGE_SIZE": need.page_size,
            "TOKENS_PER_SLOT": need.tokens_per_slot,
            "BLOCK_KEYS": self._keys,
            "num_stages": 2,
            "launch_pdl": launches_early(),
        }

    def plan(self, batch: HostBatch) -> None:
        """Note the longest prompt. Other phases may be captured, so they must be ready for any length."""
        self._longest = int(batch.lengths.max(initial=0)) if self.need.phase == "prefill" else None

    def run(
        self,
        queries: CompressedQueries,
        window: Window,
        entries: Entries | None,
        transform: CompressedTransform,
        batch: CompressedBatch,
        out: Tensor,
    ) -> None:
        need, tokens, cos_sin, picks = self.need, len(out), transform.cos_sin, None
        if not tokens:
            return
        longest = self._longest or batch.entry_table.shape[1] * need.page_size
        if self._indexer and entries:
            picks = self._indexer.picks(queries, entries.index_keys, cos_sin, batch, longest)
        heads, splits = self._tiling(tokens, longest)
        parts, log_totals = out, None
        if splits > 1:
            parts = out.new_empty((tokens, need.heads, splits, need.head_dim))
            log_totals = out.new_empty((tokens, need.heads, splits), dtype=torch.float32)
        attend[tokens * ceil_div(need.heads, heads), splits](
            *batch_arguments(batch), batch.sequences.page_table, batch.entry_table, queries.heads,
            queries.heads.stride(0), cos_sin, len(cos_sin), transform.sinks, window.keys, entries and entries.keys,
            picks, parts, log_totals, transform.norm_eps, need.scale, BLOCK_HEADS=heads,
            num_warps=8 if heads > _FEWEST_HEADS or need.kv_dtype == E4M3 else 4, **self._constants,
        )  # fmt: skip
        if splits > 1:
            merge[(tokens * need.heads,)](
                parts, log_totals, out, splits, need.head_dim, _MOST_SPLITS, launch_pdl=launches_early()
            )

    def _tiling(self, tokens: int, longest: int) -> tuple[int, int]:
        """Return the heads of one program, and the number of splits of a token's keys.

        The token count alone decides whether there are splits, so that no length compiles a new variant.
        """
        need = self.need
        if (room := self._multiprocessors // (tokens * ceil_div(need.heads, _FEWEST_HEADS))) < 2:
            return self._heads, 1
        if not need.compress_ratio:  # A window alone takes less time than the launch of a merge.
            return _FEWEST_HEADS, 1
        blocks = ceil_div(need.window + (need.index_topk or longest // need.compress_ratio), self._keys)
        return _FEWEST_HEADS, max(min(room, blocks, _MOST_SPLITS), 2)
