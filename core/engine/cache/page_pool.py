"""The KV page allocator. Each page belongs to the free list, to the prefix cache, or to one request."""

from dataclasses import dataclass

from core.engine.cache.free_list import FreeList
from core.engine.cache.prefix_cache import Keys, Node, PrefixCache
from core.engine.cache.swa_pool import SWAPool
from core.engine.step import Ints


@dataclass(slots=True)
class PrefixLock:
    """A request's lock on its leading pages, which belong to the prefix cache and cannot be evicted meanwhile."""

    node: Node
    """The radix tree node at which the locked prefix ends."""
    page_count: int
    """How many pages are locked. The request's later pages are its own."""


class PagePool:
    """Allocates KV pages to requests, and evicts from the prefix cache when the free list runs short."""

    def __init__(self, pages: int, page_size: int, caching: bool, swa_pages: SWAPool | None = None) -> None:
        """Start with every page free. `pages` does not count the null page, and `caching` enables prefix caching."""
        self.pages = pages
        self._page_size = page_size
        self._caching = caching
        self._cache = PrefixCache(page_size)
        self.free = FreeList(pages)
        self._swa_pages = swa_pages
        self._free_lists = [self.free, swa_pages.free] if swa_pages else [self.free]

    @property
    def available(self) -> int:
        """The number of pages that can be allocated: the free ones and the evictable ones."""
        return self.free.count + self._cache.evictable_pages

    def allocate(self, count: int) -> Ints:
        """Allocate `count` pages. Only as many cached pages are evicted as the free list lacks."""
        if count > self.free.count:
            self._free_pages(self._cache.evict(count - self.free.count))
        return self.free.take(count)

    def lock_prefix(self, tokens: Keys, salt: str = "") -> tuple[PrefixLock, Ints]:
        """Lock the longest cached prefix of `tokens`, and return the lock and the prefix's pages.

        With sliding-window layers, the prefix is shortened until its last window still has all its SWA pages.
        """
        node, pages = self._cache.acquire(tokens, salt)
        if self._swa_pages and (usable := self._swa_pages.reusable(pages)) < len(pages):
            longest, (node, pages) = node, self._cache.acquire(tokens[: usable * self._page_size], salt)
            self._cache.release(longest)
        return PrefixLock(node, len(pages)), pages

    def cache_running(self, lock: PrefixLock, tokens: Keys, pages: Ints) -> None:
        """Add a running request's full pages to the prefix cache, unless the cache has its own copy of them."""
        if self._caching and not self._cache.continues(lock.node, tokens[lock.page_count * self._page_size :]):
            self._extend(lock, tokens, pages)

    def release(self, lock: PrefixLock, tokens: Keys, pages: Ints) -> None:
        """Take back all of a request's pages, and drop its lock. The pages that `tokens` fill stay cached."""
        if self._caching:
            self._free_pages(self._extend(lock, tokens, pages))
        self._free_pages(pages[lock.page_count :])
        self._cache.release(lock.node)

    def invalidate(self, lock: PrefixLock) -> None:
        """Keep a request's NaN from reaching other requests: invalidate its cached prefix, and mark all pages dirty.

        The NaN may be in its cached pages, in its own pages, or in what an earlier owner left in one.
        """
        self._cache.invalidate(lock.node)
        for each in self._free_lists:
            each.mark_dirty()

    def take_pages_to_zero(self) -> tuple[list[int], ...]:
        """Return the newly allocated dirty pages: a list for the full-attention pool, then one for any SWA pool."""
        return tuple(each.take_pages_to_zero() for each in self._free_lists)

    def flush(self) -> None:
        """Evict every cached page that no request has locked."""
        self._free_pages(self._cache.evict(self._cache.evictable_pages))

    def _extend(self, lock: PrefixLock, tokens: Keys, pages: Ints) -> Ints:
        """Cache the full pages past the lock, and extend the lock. Returns the pages that duplicate cached ones."""
        first, last = lock.page_count, max(len(tokens) // self._page_size, lock.page_count)
        lock.node, originals = self._cache.extend(lock.node, tokens[first * self._page_size :], pages[first:last])
        lock.page_count = last
        duplicates = pages[first : first + len(originals)]
        if self._swa_pages:
            self._swa_pages.transfer(duplicates, originals)
        return duplicates

    def _free_pages(self, pages: Ints) -> None:
        self.free.put(pages)
        if self._swa_pages:
            self._swa_pages.discard(pages)
