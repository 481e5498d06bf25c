"""Assigns KV cache pages to the sequences of an attention test case."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from core.api import AttentionBatch, HostBatch

SHARED_PREFIX = 784
"""The length of the prefix that a check's sequences share. It fills no whole number of a kernel's blocks."""
_INT16_SLOTS = 2**15


def sharing_shapes(sequences: int) -> list[tuple[int, int]]:
    """Return a decode batch in which three of every four sequences are longer than `SHARED_PREFIX`."""
    return [(1, 9 + n % 90 if n % 4 == 1 else SHARED_PREFIX + 1 + 37 * n % 150) for n in range(sequences)]


class ShuffledPages:
    """A page table with shuffled pages and request indices, so that a kernel that assumes an order fails."""

    def __init__(
        self,
        shapes: Sequence[tuple[int, int]],
        page_size: int,
        window: int,
        device: torch.device,
        far: bool = False,
        shared_prefix: int = 0,
    ) -> None:
        """Allocate the pages. `shapes` has a `(query count, KV length)` pair for each sequence.

        With `far`, the pages lie in three ranges, 32,768 slots apart. Slot numbers that are truncated to 16 bits then
        collide, so the bug shows even if the write and the read both have it. Sequences that are longer than
        `shared_prefix` have the same pages for as much of it as fills them.
        """
        queries, lengths = np.array(shapes, np.int32).T.copy()
        shuffle, counts = np.random.default_rng(0).permutation, -(-lengths // page_size)
        numbers = shuffle(counts.sum())
        if far:
            numbers = numbers // 3 + numbers % 3 * max(_INT16_SLOTS // page_size, len(numbers))
        pages = np.split(1 + numbers, counts.cumsum()[:-1])
        sharing = [own for own, length in zip(pages, lengths, strict=True) if length > shared_prefix]
        for own in sharing:
            own[: shared_prefix // page_size] = sharing[0][: shared_prefix // page_size]
        rows, table = shuffle(len(shapes)).astype(np.int32), np.zeros((len(shapes), counts.max()), np.int32)
        self._device = device
        self.count = 2 + int(numbers.max())
        """The number of pages that the cache must have, including the null page."""
        slots = []
        for row, own, count, length in zip(rows, pages, queries, lengths, strict=True):
            table[row, : len(own)] = own
            if window:  # The engine frees pages outside the window, so make their entries stale.
                table[row, : max(length - count - window + 1, 0) // page_size] = pages[0][0]
            slots.append((own[:, None] * page_size + np.arange(page_size)).flatten()[:length])
        self.slots = _on_device(slots, device)
        self.host = HostBatch(table, rows, lengths, np.append(0, queries.cumsum()).astype(np.int32), captured=False)

    def batch(self, tree: Tensor | None) -> AttentionBatch:
        arrays = self.host.page_table, self.host.rows, self.host.lengths, self.host.query_starts
        table, rows, lengths, query_starts = _on_device(arrays, self._device)
        return AttentionBatch(table, rows, lengths, query_starts, tree)


def _on_device(arrays: Sequence[NDArray[np.int32]], device: torch.device) -> list[Tensor]:
    """Copy the arrays to separate tensors in one transfer, since each transfer waits for the GPU."""
    joined = torch.tensor(np.concatenate(arrays, axis=None), dtype=torch.int32, device=device)
    parts = torch.split(joined, [each.size for each in arrays])
    return [part.view(each.shape).clone() for part, each in zip(parts, arrays, strict=True)]
