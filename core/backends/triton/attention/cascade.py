"""Cascade attention: a decode batch reads the prefix that most of its sequences share once, not once for each."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from core.api import AttentionBatch, AttentionNeed, BuildContext, HostBatch, PagedKVCache
from core.api.kernels.launch import ceil_div, launches_early, multiprocessors
from core.backends.triton.attention import decode_kernels as kernels
from core.backends.triton.attention.tiling import block

_FEWEST_SEQUENCES = 16
"""A graph launches the prefix's kernel even if nothing is shared, which smaller batches would notice."""
_SHORTEST_PREFIX = 512
_MOST_SPLITS = 16
_PROGRAMS_PER_MULTIPROCESSOR = 2
_FULL_BLOCK, _STAGES = 64, 5
"""Loading the page numbers takes two, so this many double-buffer the keys. A block that had to shrink has no room."""


def shared_prefix(batch: HostBatch, page_size: int) -> tuple[NDArray[np.intp], int]:
    """Return the sequences that begin with the same pages, and how many positions those hold.

    It finds none unless they are at least half of the batch, and share `_SHORTEST_PREFIX` positions.
    """
    nothing, fewest_pages = (np.empty(0, np.intp), 0), ceil_div(_SHORTEST_PREFIX, page_size)
    (long,) = np.nonzero(batch.lengths > fewest_pages * page_size)
    if 2 * len(long) < len(batch.rows):
        return nothing
    pages = batch.page_table[batch.rows[long], fewest_pages - 1]
    distinct, counts = np.unique(pages, return_counts=True)
    if counts.max() < max(len(batch.rows) / 2, 2):
        return nothing
    members = long[pages == distinct[counts.argmax()]]
    tables = batch.page_table[batch.rows[members], : (batch.lengths[members].min() - 1) // page_size]
    # The lengths may be too long. But the page that a sequence is writing is its own, so the shared ones end before it.
    common = int(np.append((tables == tables[0]).all(axis=0), False).argmin())
    return (members, common * page_size) if common >= fewest_pages else nothing


class Cascade:
    """Attends a decode batch's queries to their shared prefix. The decode kernel goes on from those results."""

    def __init__(self, need: AttentionNeed, context: BuildContext, block_keys: int, block_pairs: int) -> None:
        self._need, self._block_keys, self._block_pairs = need, block_keys, block_pairs
        self._programs = _PROGRAMS_PER_MULTIPROCESSOR * multiprocessors(context.device)
        self._planned = np.zeros(kernels.FIRST_START.value + context.max_sequences, np.int32)
        self._prefix = torch.zeros(len(self._planned), dtype=torch.int32, device=context.device)

    def serves(self, sequences: int) -> bool:
        return _FEWEST_SEQUENCES <= sequences <= len(self._planned) - kernels.FIRST_START.value

    def plan(self, batch: HostBatch) -> None:
        """Find the batch's shared prefix, and tell the device if it has changed."""
        members, length = shared_prefix(batch, self._need.page_size)
        planned, length = np.zeros_like(self._planned), length - length % self._block_keys
        if length:
            planned[: kernels.FIRST_START.value] = batch.rows[members[0]], length
            planned[kernels.FIRST_START.value + members] = length
        if not np.array_equal(planned, self._planned):
            self._planned, staged = planned, torch.from_numpy(planned)
            self._prefix.copy_(staged.pin_memory() if self._prefix.is_cuda else staged, non_blocking=True)

    def run(
        self, queries: Tensor, cache: PagedKVCache, batch: AttentionBatch, scale: float
    ) -> tuple[Tensor, Tensor, Tensor, int]:
        """Return the decode kernel's arguments for the prefix: its plan, results, log-sum-exps and number of splits."""
        need, (tokens, heads, dim) = self._need, queries.shape
        blocks = need.kv_heads * ceil_div(tokens * need.group_size, self._block_pairs)
        splits = min(max(self._programs // blocks, 1), _MOST_SPLITS)
        parts = queries.new_empty((tokens, heads, splits, dim), dtype=torch.float32)
        log_totals = queries.new_empty((tokens, heads, splits), dtype=torch.float32)
        kernels.attend_to_prefix[blocks, splits](
            queries,
            cache.keys,
            cache.values,
            parts,
            log_totals,
            batch.page_table,
            self._prefix,
            queries.stride(0),
            batch.page_table.stride(0),
            tokens,
            scale,
            KV_HEADS=need.kv_heads,
            GROUP=need.group_size,
            DIM=dim,
            PAGE_SIZE=need.page_size,
            BLOCK_PAIRS=self._block_pairs,
            BLOCK_KEYS=self._block_keys,
            BLOCK_DIM=block(dim),
            num_stages=_STAGES if self._block_keys == _FULL_BLOCK else 3,
            launch_pdl=launches_early(),
        )
        return self._prefix, parts, log_totals, splits
