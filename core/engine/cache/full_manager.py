"""The manager of the first cache group, whose attention layers keep the KV of every token."""

import numpy as np

from core.engine.cache.manager import CacheChanges, CacheManager, Prefix
from core.engine.cache.page_pool import PagePool
from core.engine.cache.request_table import RequestTable
from core.engine.step import NO_INTS, Ints


class FullManager(CacheManager):
    """Fills the requests' page tables: with a whole prompt's pages on admission, then as each request decodes."""

    def __init__(self, pool: PagePool, table: RequestTable) -> None:
        self._pool = pool
        self._table = table
        self._shortfalls = NO_INTS
        self._entries: list[Ints] = []

    def can_admit(self, prefix: Prefix, spare: int) -> bool:
        return prefix.missing + spare <= self._pool.available

    def admit(self, request_index: int, prefix: Prefix) -> None:
        table, pages = self._table, np.append(prefix.locked, self._pool.allocate(prefix.missing))
        table.page_table[request_index, : len(pages)] = pages
        table.page_counts[request_index] = len(pages)
        self._entries.append(table.entries(request_index, 0, len(pages)))

    def can_decode(self, rows: Ints, prefilling: int | None) -> bool:
        self._shortfalls = self._table.shortfalls(rows, self._table.page_counts)
        return int(self._shortfalls.sum()) <= self._pool.available

    def reserve_decode(self, rows: Ints) -> None:
        table = self._table
        for entries in table.grow(rows, self._shortfalls, table.page_counts):
            table.page_table.put(entries, self._pool.allocate(len(entries)))
            self._entries.append(entries)

    def finish_step(self, changes: CacheChanges) -> None:
        for entries in self._entries:
            changes.entries.append(entries)
            changes.pages.append(self._table.page_table.take(entries))
        self._entries.clear()
