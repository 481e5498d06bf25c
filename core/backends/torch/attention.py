from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from core.api import AttentionBatch, AttentionKernel, AttentionNeed, BuildContext, HostBatch, PagedKVCache


@dataclass(frozen=True, slots=True)
class _Group:
    """Neighbouring sequences that attend in one call, padded to the longest."""

    tokens: slice
    slots: Tensor
    """`[sequences, keys]`"""
    visible: Tensor
    """`[sequences, 1, queries, keys]`"""


class TorchAttention(AttentionKernel[PagedKVCache]):
    def __init__(self, need: AttentionNeed, context: BuildContext) -> None:
        super().__init__(need, context)
        self._groups: list[_Group] = []

    def plan(self, batch: HostBatch) -> None:
        self._groups = [self._group(batch, first, last) for first, last in _similar_runs(batch)]

    def run(self, queries: Tensor, cache: PagedKVCache, batch: AttentionBatch, out: Tensor) -> None:
        for group in self._groups:
            sequences = len(group.slots)
            keys, values = (
                pool.flatten(0, 1).index_select(0, group.slots.flatten()).unflatten(0, (sequences, -1))
                for pool in (cache.keys, cache.values)
            )
            attended = scaled_dot_product_attention(
                queries[group.tokens].unflatten(0, (sequences, -1)).transpose(1, 2),
                keys.transpose(1, 2),
                values.transpose(1, 2),
                attn_mask=group.visible,
                scale=self.need.scale,
                enable_gqa=True,
            )
            out[group.tokens] = attended.transpose(1, 2).flatten(0, 1)

    def _group(self, batch: HostBatch, first: int, last: int) -> _Group:
        page_size, lengths = self.need.page_size, batch.lengths[first:last, None]
        tokens = slice(int(batch.query_starts[first]), int(batch.query_starts[last]))
        queries = (tokens.stop - tokens.start) // (last - first)
        key_positions = np.arange(lengths.max())
        # Padding repeats the sequence's last key: a masked NaN of some other request would still spread.
        own = np.minimum(key_positions, lengths - 1)
        slots = batch.page_table[batch.rows[first:last, None], own // page_size] * page_size + own % page_size
        distances = (lengths - queries + np.arange(queries))[:, None, :, None] - key_positions
        visible = (distances >= 0) & (distances < (self.need.window or len(key_positions)))
        device = self.context.device
        return _Group(tokens, torch.from_numpy(slots).to(device), torch.from_numpy(visible).to(device))


def _similar_runs(batch: HostBatch) -> Iterator[tuple[int, int]]:
    """Runs of sequences with equally many queries, and lengths within a factor of two."""
    queries, lengths = np.diff(batch.query_starts).tolist(), batch.lengths.tolist()
    first = 0
    for last in range(1, len(lengths)):
        run = lengths[first : last + 1]
        if queries[last] != queries[first] or max(run) > 2 * min(run):
            yield first, last
            first = last
    yield first, len(lengths)
