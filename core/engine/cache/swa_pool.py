"""The pages of sliding-window layers, which a request holds only while they are in its window.

Such a page is the *twin* of the full layers' page for the same positions, and lives no longer than that does. So the
prefix cache needs to know only the full pages. A twin that nobody holds is kept for hits until its room is needed.
"""

from collections import OrderedDict

import numpy as np

from core.engine.cache.free_list import NULL_PAGE, FreeList
from core.engine.cache.request_table import RequestTable
from core.engine.step import Ints


class SWAPool:
    """Its methods take the numbers of full pages."""

    def __init__(self, pages: int, full_pages: int, window: int, page_size: int) -> None:
        self._window = window
        self._page_size = page_size
        self.free = FreeList(pages)
        self._swa_pages = np.full(full_pages + 1, NULL_PAGE, np.int32)
        self._users = np.zeros(full_pages + 1, np.int32)
        self._idle: OrderedDict[int, None] = OrderedDict()
        """Least recently used first."""

    @property
    def available(self) -> int:
        return self.free.count + len(self._idle)

    def first_seen(self, positions: Ints) -> Ints:
        """For a query at each position, the index of the first page in its window."""
        pages: Ints = np.maximum(positions - (self._window - 1), 0) // self._page_size
        return pages

    def reusable(self, prefix: Ints) -> int:
        """The most leading pages of a cached prefix after which a query finds its whole window."""
        counts = np.arange(len(prefix) + 1, dtype=np.int32)
        lost_before = np.append(0, (self._swa_pages[prefix] == NULL_PAGE).cumsum())
        return int(np.flatnonzero(lost_before == lost_before[self.first_seen(counts * self._page_size)])[-1])

    def create(self, pages: Ints) -> Ints:
        """New twins, already held."""
        if (short := len(pages) - self.free.count) > 0:
            self._destroy(np.array([self._idle.popitem(last=False)[0] for _ in range(short)], np.int32))
        self._swa_pages[pages] = swa_pages = self.free.take(len(pages))
        self._users[pages] = 1
        return swa_pages

    def hold(self, pages: Ints) -> Ints:
        for page in pages[self._users[pages] == 0].tolist():
            del self._idle[page]
        self._users[pages] += 1
        return self._swa_pages[pages]

    def let_go(self, pages: Ints) -> None:
        np.subtract.at(self._users, pages, 1)  # Requests with a common prefix may name one page together.
        self._idle.update(dict.fromkeys(pages[self._users[pages] == 0].tolist()))

    def pass_on(self, copies: Ints, originals: Ints) -> None:
        """Cached pages that have lost their twins take those of pages that were computed again."""
        useful = (self._swa_pages[originals] == NULL_PAGE) & (self._swa_pages[copies] != NULL_PAGE)
        for copy, original in zip(copies[useful].tolist(), originals[useful].tolist(), strict=True):
            self._idle[original] = self._idle.pop(copy)
            self._swa_pages[original], self._swa_pages[copy] = self._swa_pages[copy], NULL_PAGE

    def forget(self, pages: Ints) -> None:
        """These are being freed."""
        has_swa_page = pages[self._swa_pages[pages] != NULL_PAGE]
        for page in has_swa_page.tolist():
            del self._idle[page]
        self._destroy(has_swa_page)

    def _destroy(self, pages: Ints) -> None:
        self.free.put(self._swa_pages[pages])
        self._swa_pages[pages] = NULL_PAGE


class Windows:
    """Which twins each running request holds: those of one run of its pages.

    Steps run in order, so a twin that the next step does not read can be reused by it, even with a step in flight.
    """

    def __init__(self, pool: SWAPool, table: RequestTable, page_size: int, most_held: int) -> None:
        """No request holds more than `most_held` pages."""
        self.pool = pool
        self._table = table
        self._page_size = page_size
        self._most_held = most_held
        self._starts = np.zeros_like(table.page_counts)
        self._stops = np.zeros_like(table.page_counts)
        self._changes: list[tuple[Ints, Ints]] = []

    def admit(self, row: int, cached: Ints, missing: int, spare: int) -> bool:
        """Hold the window at the end of a cached prefix, if that leaves room for the rest of the prompt."""
        self._stops[row] = len(cached)
        self._starts[row] = start = int(self.pool.first_seen(self._stops[row] * self._page_size))
        swa_pages = self.pool.hold(cached[start:])
        if min(missing, self._most_held - len(swa_pages)) + spare > self.pool.available:
            self.pool.let_go(cached[start:])
            return False
        self._changes.append((self._table.entries(row, start, len(cached)), swa_pages))
        return True

    def release(self, row: int) -> None:
        self.pool.let_go(self._table.page_table[row, self._starts[row] : self._stops[row]])

    def slide(self, rows: Ints, positions: Ints) -> None:
        """The rows have no more queries before these positions."""
        starts, before = self.pool.first_seen(positions), self._starts[rows]
        if (moved := starts > before).any():
            rows, before, counts = rows[moved], before[moved], (starts - before)[moved]
            columns = np.arange(counts.sum()) + (before - (counts.cumsum() - counts)).repeat(counts)
            self.pool.let_go(self._table.page_table[rows.repeat(counts), columns])
            self._starts[rows] += counts

    def reach(self, row: int) -> int:
        """The length up to which there are pages for a row's prompt."""
        return (int(self._stops[row]) + self.pool.available) * self._page_size

    def cover(self, row: int, length: int) -> None:
        self.grow(self._table.entries(row, int(self._stops[row]), -(-length // self._page_size)))

    def grow(self, entries: Ints) -> None:
        """Make twins for entries of the page table that continue their rows' runs."""
        if len(entries):
            np.add.at(self._stops, entries // self._table.page_table.shape[1], 1)
            self._changes.append((entries, self.pool.create(self._table.page_table.take(entries))))

    def add_changes(self, entries: Ints, pages: Ints) -> tuple[Ints, Ints]:
        """Join a step's changes to the full layers' table with those to this one, which lies after it."""
        changes, self._changes = self._changes, []
        own = [each + self._table.page_table.size for each, _ in changes]
        return np.concatenate([entries, *own]), np.concatenate([pages, *(swa_pages for _, swa_pages in changes)])
