"""KV pages for sliding-window attention (SWA) layers, which a request holds only while they are in its window.

Each SWA page is paired with the full-attention page for the same positions, and never outlives it. So the prefix cache
only needs to track full pages. An unlocked SWA page is kept for prefix cache hits until its room is needed.
"""

from collections import OrderedDict
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from core.engine.cache.free_list import NULL_PAGE, FreeList
from core.engine.step import Ints


class SWAPool:
    """Allocates SWA pages, and evicts the least recently used. Its methods take the numbers of the full pages."""

    def __init__(self, pages: int, full_pages: int, window: int, page_size: int) -> None:
        self.pages = pages
        self._window = window
        self._page_size = page_size
        self.free = FreeList(pages)
        self._swa_pages = np.full(full_pages + 1, NULL_PAGE, np.int32)
        """The SWA page of each full page, or `NULL_PAGE` if it has none."""
        self._lock_counts = np.zeros(full_pages + 1, np.int32)
        self._evictable: OrderedDict[int, None] = OrderedDict()
        """The LRU queue, oldest first, of the full pages whose SWA page no request has locked."""

    @property
    def available(self) -> int:
        """The number of SWA pages that can be allocated: the free ones and the evictable ones."""
        return self.free.count + len(self._evictable)

    def window_start(self, positions: Ints) -> Ints:
        """Return, for a query at each position, the index of the first page in its window."""
        pages: Ints = np.maximum(positions - (self._window - 1), 0) // self._page_size
        return pages

    def reusable(self, prefix: Ints) -> int:
        """Return the most leading pages of a cached prefix after which a query still finds its whole window."""
        return int(np.flatnonzero(self.whole_windows(self._swa_pages[prefix] != NULL_PAGE))[-1])

    def whole_windows(self, has_swa_page: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Return, for each count of a prefix's leading pages from 0 on, whether the next query finds its window."""
        counts = np.arange(len(has_swa_page) + 1, dtype=np.int32)
        lost_before = np.append(0, (~has_swa_page).cumsum())
        whole: NDArray[np.bool_] = lost_before == lost_before[self.window_start(counts * self._page_size)]
        return whole

    def pages_of(self, pages: Ints) -> Ints:
        """Return the SWA page of each full page, or `NULL_PAGE` where it has none."""
        return self._swa_pages[pages]

    def next_evicted(self, count: int) -> Ints:
        """Return the full pages whose SWA pages would be evicted to make room for `count` more."""
        return np.fromiter(islice(self._evictable, max(count - self.free.count, 0)), np.int32)

    def create(self, pages: Ints, overwritten: bool = False) -> Ints:
        """Allocate and lock an SWA page for each full page, evicting unlocked ones if too few are free."""
        if (short := len(pages) - self.free.count) > 0:
            self._destroy(np.array([self._evictable.popitem(last=False)[0] for _ in range(short)], np.int32))
        self._swa_pages[pages] = swa_pages = self.free.take(len(pages), overwritten)
        self._lock_counts[pages] = 1
        return swa_pages

    def acquire(self, pages: Ints) -> Ints:
        """Lock the existing SWA pages of these full pages, and return them."""
        for page in pages[self._lock_counts[pages] == 0].tolist():
            del self._evictable[page]
        self._lock_counts[pages] += 1
        return self._swa_pages[pages]

    def release(self, pages: Ints) -> None:
        """Unlock the SWA pages of these full pages. Any that is left with no lock becomes evictable."""
        np.subtract.at(self._lock_counts, pages, 1)  # A page may be listed twice, by requests that share a prefix.
        self._evictable.update(dict.fromkeys(pages[self._lock_counts[pages] == 0].tolist()))

    def transfer(self, duplicates: Ints, originals: Ints) -> None:
        """If a cached page's SWA page was evicted, give it the SWA page of its recomputed duplicate."""
        useful = (self._swa_pages[originals] == NULL_PAGE) & (self._swa_pages[duplicates] != NULL_PAGE)
        for duplicate, original in zip(duplicates[useful].tolist(), originals[useful].tolist(), strict=True):
            self._evictable[original] = self._evictable.pop(duplicate)
            self._swa_pages[original], self._swa_pages[duplicate] = self._swa_pages[duplicate], NULL_PAGE

    def discard(self, pages: Ints) -> None:
        """Free the SWA pages of full pages that are being freed."""
        has_swa_page = pages[self._swa_pages[pages] != NULL_PAGE]
        for page in has_swa_page.tolist():
            del self._evictable[page]
        self._destroy(has_swa_page)

    def _destroy(self, pages: Ints) -> None:
        self.free.put(self._swa_pages[pages])
        self._swa_pages[pages] = NULL_PAGE
