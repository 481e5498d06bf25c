"""Where a case's sequences lie in the cache."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from core.api import AttentionBatch, HostBatch

_INT16_SLOTS = 2**15


class ShuffledPages:
    """Pages and rows are out of order, so that a kernel which assumes an order fails."""

    def __init__(
        self, shapes: Sequence[tuple[int, int]], page_size: int, window: int, device: torch.device, far: bool = False
    ) -> None:
        """Each shape is a sequence's number of queries and its whole length.

        With `far`, the pages lie in three stretches, 32,768 slots apart. Slot numbers that are cut to 16 bits then
        collide, so the fault shows even if writing and reading share it.
        """
        queries, lengths = np.array(shapes, np.int32).T.copy()
        shuffle, counts = np.random.default_rng(0).permutation, -(-lengths // page_size)
        numbers = shuffle(counts.sum())
        if far:
            numbers = numbers // 3 + numbers % 3 * max(_INT16_SLOTS // page_size, len(numbers))
        pages = np.split(1 + numbers, counts.cumsum()[:-1])
        rows, table = shuffle(len(shapes)).astype(np.int32), np.zeros((len(shapes), counts.max()), np.int32)
        self._device = device
        self.count = 2 + int(numbers.max())
        """With the null page."""
        self.slots = []
        for row, own, count, length in zip(rows, pages, queries, lengths, strict=True):
            table[row, : len(own)] = own
            if window:  # The engine has given these pages to others.
                table[row, : max(length - count - window + 1, 0) // page_size] = pages[0][0]
            slots = (own[:, None] * page_size + np.arange(page_size)).flatten()[:length]
            self.slots.append(torch.tensor(slots, dtype=torch.int32, device=device))
        self.host = HostBatch(table, rows, lengths, np.append(0, queries.cumsum()).astype(np.int32), captured=False)

    def batch(self, tree: Tensor | None) -> AttentionBatch:
        arrays = self.host.page_table, self.host.rows, self.host.lengths, self.host.query_starts
        table, rows, lengths, query_starts = (torch.tensor(each, device=self._device) for each in arrays)
        return AttentionBatch(table, rows, lengths, query_starts, tree)
