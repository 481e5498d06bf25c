"""The attention layer of DeepSeek-V4, which keeps a sliding window in one cache group and its entries in another."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from core.api import (
    CompressedBatch,
    CompressedKernel,
    CompressedQueries,
    CompressedTransform,
    EntryCache,
    Phase,
    WindowCache,
)
from core.api.models.description import entry_cache_name
from core.layers.batch import Batch, Span


@dataclass(frozen=True, slots=True)
class CompressedAttention:
    """A compressed attention layer. It writes a step's tokens once, then compresses and attends for each phase."""

    site: str
    transform: CompressedTransform
    kernels: Mapping[Phase | None, CompressedKernel[Any, Any]]

    def __call__(
        self,
        queries: Tensor,
        kv: Tensor,
        tails: Tensor | None,
        index_queries: Tensor | None,
        index_weights: Tensor | None,
        batch: Batch,
    ) -> Tensor:
        need = self.kernels["prefill"].need
        inputs = [queries.unflatten(1, (need.heads, need.head_dim))]
        if (width := 0 if tails is None else tails.shape[1]) != need.tail_dim:
            raise ValueError(f"{self.site} takes {need.tail_dim} compressor inputs for each token, not {width}")
        if need.index_topk:
            if index_queries is None or index_weights is None:
                raise ValueError(f"{self.site} has an indexer, so it needs index queries and weights")
            inputs += [index_queries.unflatten(1, (need.index_heads, need.index_dim)), index_weights]
        entries: EntryCache[Any] | None = batch.caches[entry_cache_name(self.site)] if need.compress_ratio else None
        batch = batch.holding(self.site)
        window: WindowCache = batch.caches[self.site]
        window.write(kv, tails, batch.positions, batch.slots, self.transform)

        def attend(span: Span, out: Tensor, *inputs: Tensor) -> None:
            table = span.sequences.page_table if span.full_page_table is None else span.full_page_table
            sequences = CompressedBatch(span.sequences, table)
            if entries is not None:
                entries.compress(window, sequences, len(out), self.transform)
            self.kernels[span.phase].run(CompressedQueries(*inputs), window, entries, self.transform, sequences, out)

        return batch.attend(attend, (need.heads, need.head_dim), *inputs)
