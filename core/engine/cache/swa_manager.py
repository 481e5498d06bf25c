"""The manager of the cache group whose attention layers keep only a sliding window (SWA)."""

import numpy as np

from core.engine.cache.manager import CacheChanges, CacheManager, Prefix
from core.engine.cache.request_table import RequestTable
from core.engine.cache.swa_pool import SWAPool
from core.engine.step import NO_INTS, Ints


class SWAManager(CacheManager):
    """Tracks which SWA pages each running request has locked: always those of one contiguous run of its pages.

    Steps run in order, so the next step can reuse an SWA page that it does not read, even with a step in flight.
    """

    can_share_past_hit = False
    """Past the hit a request needs new SWA pages, and a shared page may already have one."""

    def __init__(self, pool: SWAPool, table: RequestTable, page_size: int, max_pages: int) -> None:
        """Start with no page locked. `max_pages` is the most SWA pages that one request ever holds."""
        self.pool = pool
        self._table = table
        self._page_size = page_size
        self._max_pages = max_pages
        self._starts = np.zeros_like(table.page_counts)
        self._stops = np.zeros_like(table.page_counts)
        self._shortfalls = NO_INTS
        self._changes: list[tuple[Ints, Ints]] = []

    def longest_hit(self, pages: Ints) -> int:
        return self.pool.reusable(pages)

    def can_admit(self, prefix: Prefix, spare: int) -> bool:
        """Whether the hit's window, the missing pages up to the most that a request holds, and `spare` more all fit."""
        window = prefix.locked[self._window_start(prefix) :]
        self.pool.acquire(window)
        fits = min(prefix.missing, self._max_pages - len(window)) + spare <= self.pool.available
        self.pool.release(window)
        return fits

    def admit(self, request_index: int, prefix: Prefix) -> None:
        start = self._window_start(prefix)
        self._starts[request_index], self._stops[request_index] = start, prefix.hit
        entries = self._table.entries(request_index, start, prefix.hit)
        self._changes.append((entries, self.pool.acquire(prefix.locked[start:])))

    def cut_chunk(self, request_index: int, stop: int) -> int:
        return min(stop, (int(self._stops[request_index]) + self.pool.available) * self._page_size)

    def reserve_chunk(self, request_index: int, stop: int) -> None:
        entries = self._table.entries(request_index, int(self._stops[request_index]), -(-stop // self._page_size))
        self._stops[request_index] += len(entries)
        self._create(entries)

    def skip_to(self, request_index: int, length: int) -> None:
        """Hold only the window of the query at `length`, that query's own page included."""
        start, held = int(self.pool.window_start(np.array(length))), self._stops[request_index]
        self.pool.release(self._table.page_table[request_index, self._starts[request_index] : min(start, held)])
        self._starts[request_index], self._stops[request_index] = start, max(start, held)
        self.reserve_chunk(request_index, length + 1)

    def can_decode(self, rows: Ints, prefilling: int | None) -> bool:
        table = self._table
        # These are lower bounds: a step in flight may accept any number of draft tokens.
        self._slide(rows, table.known[rows] - 1)
        if prefilling is not None:
            alone = np.array([prefilling], np.int32)
            self._slide(alone, table.scheduled[alone])
        self._shortfalls = table.shortfalls(rows, self._stops)
        return int(self._shortfalls.sum()) <= self.pool.available

    def reserve_decode(self, rows: Ints) -> None:
        if rounds := self._table.grow(rows, self._shortfalls, self._stops):
            self._create(np.concatenate(rounds))

    def release(self, request_index: int) -> None:
        start, stop = self._starts[request_index], self._stops[request_index]
        self.pool.release(self._table.page_table[request_index, start:stop])

    def finish_step(self, changes: CacheChanges) -> None:
        for entries, swa_pages in self._changes:
            changes.entries.append(entries + self._table.page_table.size)  # The SWA page table follows the first.
            changes.pages.append(swa_pages)
        self._changes.clear()

    def _window_start(self, prefix: Prefix) -> int:
        return int(self.pool.window_start(np.array(prefix.hit * self._page_size)))

    def _slide(self, rows: Ints, positions: Ints) -> None:
        """Unlock the SWA pages that have left each request's window, given that no query precedes `positions`."""
        starts, before = self.pool.window_start(positions), self._starts[rows]
        if (moved := starts > before).any():
            rows, before, counts = rows[moved], before[moved], (starts - before)[moved]
            columns = np.arange(counts.sum()) + (before - (counts.cumsum() - counts)).repeat(counts)
            self.pool.release(self._table.page_table[rows.repeat(counts), columns])
            self._starts[rows] += counts

    def _create(self, entries: Ints) -> None:
        """Allocate SWA pages for flat entries of the first group's page table."""
        if len(entries):
            self._changes.append((entries, self.pool.create(self._table.page_table.take(entries))))
