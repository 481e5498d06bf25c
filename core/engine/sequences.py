"""What the device knows of each request. Its lengths are the truth: the host learns them a step late."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from core.api import BuildContext, KVCache
from core.engine.step import NULL_ROW
from core.layers.batch import Batch, Span
from core.plan import Plan

Caches = Sequence[Mapping[str, KVCache]]
"""One model's: for each group of layers, by site."""


class DeviceSequences:
    def __init__(self, plan: Plan, context: BuildContext) -> None:
        rows = plan.max_sequences + 1
        self._page_size = plan.kv.page_size
        shape = plan.kv.groups, rows, plan.pages_per_sequence
        self.page_tables = torch.zeros(shape, dtype=torch.int32, device=context.device)
        self.page_table = self.page_tables[0]
        """The first group's."""
        self.lengths = self.page_table.new_zeros(rows)
        self.last_tokens = self.page_table.new_zeros(rows)
        self.counting = torch.arange(max(rows, plan.step_width), dtype=torch.int32, device=context.device)
        """0, 1, 2 and so on, for slicing."""

    def slots(self, rows: Tensor, positions: Tensor) -> Tensor:
        """`[groups, positions]`, the last flat. `rows` is broadcast to `positions`."""
        entries = torch.add(positions // self._page_size, rows, alpha=self.page_table.shape[1])
        pages = self.page_tables.flatten(1).index_select(1, entries.flatten())
        return torch.add(positions.flatten() % self._page_size, pages, alpha=self._page_size)

    def batch(self, positions: Tensor, slots: Tensor, spans: list[Span], caches: Caches, peer_tokens: int = 0) -> Batch:
        """`spans` are those of the first group."""
        sliding = None
        if len(caches) > 1:
            table = self.page_tables[1]
            own = [replace(span, sequences=replace(span.sequences, page_table=table)) for span in spans]
            sliding = Batch(positions, slots[1], own, caches[1], peer_tokens)
        return Batch(positions, slots[0], spans, caches[0], peer_tokens, sliding)

    def advance(self, rows: Tensor, lengths: Tensor, last_tokens: Tensor) -> None:
        indices = rows.long()
        self.last_tokens.index_copy_(0, indices, last_tokens)
        self.lengths.index_copy_(0, indices, lengths)
        self.lengths[NULL_ROW].zero_()
