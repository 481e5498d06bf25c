"""The KV page allocator. Each page belongs to the free list, to the prefix cache, or to one request."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from core.engine.cache.free_list import FreeList
from core.engine.cache.prefix_cache import Keys, Node, PrefixCache
from core.engine.step import Ints


@dataclass(slots=True)
class PrefixLock:
    """A request's lock on its leading pages, which belong to the prefix cache and cannot be evicted meanwhile."""

    node: Node
    """The radix tree node at which the locked prefix ends."""
    page_count: int
    """How many pages are locked. The request's later pages are its own."""


class Attachments(Protocol):
    """What another cache group keeps for some of the pool's pages: SWA pages, or snapshots of recurrent state."""

    def transfer(self, duplicates: Ints, originals: Ints) -> None:
        """Give cached pages what they lack and their recomputed duplicates have."""

    def discard(self, pages: Ints) -> None:
        """Free what is attached to pages that are being freed."""


class PagePool:
    """Allocates KV pages to requests, and evicts from the prefix cache when the free list runs short."""

    def __init__(self, pages: int, page_size: int, caching: bool, attached: Sequence[Attachments] = ()) -> None:
        """Start with every page free. `pages` does not count the null page, and `caching` enables prefix caching."""
        self.pages = pages
        self.page_size = page_size
        self._caching = caching
        self._cache = PrefixCache(page_size)
        self.free = FreeList(pages)
        self._attached = attached

    @property
    def available(self) -> int:
        """The number of pages that can be allocated: the free ones and the evictable ones."""
        return self.free.count + self._cache.evictable_pages

    def allocate(self, count: int, overwritten: bool = False) -> Ints:
        """Allocate `count` pages. Only as many cached pages are evicted as the free list lacks."""
        if count > self.free.count:
            self._free_pages(self._cache.evict(count - self.free.count))
        return self.free.take(count, overwritten)

    def next_evicted(self, count: int) -> Ints:
        """Return at least the cached pages that allocating `count` pages would evict."""
        return self._cache.next_evicted(count - self.free.count)

    def find(self, tokens: Keys, salt: str) -> Ints:
        """Return the pages of the longest cached prefix of `tokens`. That does not count as a use of them."""
        return self._cache.find(tokens, salt)

    def lock_prefix(self, tokens: Keys, salt: str = "") -> tuple[PrefixLock, Ints]:
        """Lock the longest cached prefix of `tokens`, and return the lock and the prefix's pages."""
        node, pages = self._cache.acquire(tokens, salt)
        return PrefixLock(node, len(pages)), pages

    def unlock(self, lock: PrefixLock) -> None:
        """Drop a lock that no admitted request holds."""
        self._cache.release(lock.node)

    def cache_running(self, lock: PrefixLock, tokens: Keys, pages: Ints) -> None:
        """Add a running request's full pages to the prefix cache, unless the cache has its own copy of them."""
        if self._caching and not self._cache.continues(lock.node, tokens[lock.page_count * self.page_size :]):
            self._extend(lock, tokens, pages)

    def release(self, lock: PrefixLock, tokens: Keys, pages: Ints) -> None:
        """Take back all of a request's pages, and drop its lock. The pages that `tokens` fill stay cached."""
        if self._caching:
            self._free_pages(self._extend(lock, tokens, pages))
        self._free_pages(pages[lock.page_count :])
        self._cache.release(lock.node)

    def invalidate(self, lock: PrefixLock) -> None:
        """Make sure that no later request matches a locked prefix, or any prefix that shares a page with it."""
        self._cache.invalidate(lock.node)

    def invalidate_all(self) -> None:
        """Make sure that no later request matches what is cached now, or what a running request caches later."""
        self._cache.invalidate_all()

    def flush(self) -> None:
        """Evict every cached page that no request has locked."""
        self._free_pages(self._cache.evict(self._cache.evictable_pages))

    def _extend(self, lock: PrefixLock, tokens: Keys, pages: Ints) -> Ints:
        """Cache the full pages past the lock, and extend the lock. Returns the pages that duplicate cached ones."""
        first, last = lock.page_count, max(len(tokens) // self.page_size, lock.page_count)
        lock.node, originals = self._cache.extend(lock.node, tokens[first * self.page_size :], pages[first:last])
        lock.page_count = last
        duplicates = pages[first : first + len(originals)]
        for each in self._attached:
            each.transfer(duplicates, originals)
        return duplicates

    def _free_pages(self, pages: Ints) -> None:
        self.free.put(pages)
        for each in self._attached:
            each.discard(pages)
