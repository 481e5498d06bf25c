"""Who owns each KV page: the free list, the prefix cache, or one request."""

from dataclasses import dataclass

from core.engine.cache.free_list import FreeList
from core.engine.cache.prefix_cache import Keys, Node, PrefixCache
from core.engine.cache.swa_pool import SWAPool
from core.engine.step import Ints


@dataclass(slots=True)
class PrefixLock:
    """A request's hold on its leading pages, which belong to the prefix cache. The rest are its own."""

    node: Node
    shared: int


class PagePool:
    def __init__(self, pages: int, page_size: int, caching: bool, swa_pages: SWAPool | None = None) -> None:
        """`pages` does not count the null page."""
        self.pages = pages
        self._page_size = page_size
        self._caching = caching
        self._cache = PrefixCache(page_size)
        self.free = FreeList(pages)
        self._swa_pages = swa_pages
        self._free_lists = [self.free, swa_pages.free] if swa_pages else [self.free]

    @property
    def available(self) -> int:
        return self.free.count + self._cache.idle_pages

    def allocate(self, count: int) -> Ints:
        if count > self.free.count:
            self._give_back(self._cache.evict(count - self.free.count))
        return self.free.take(count)

    def prefix_lock(self, tokens: Keys, salt: str = "") -> tuple[PrefixLock, Ints]:
        node, pages = self._cache.acquire(tokens, salt)
        if self._swa_pages and (usable := self._swa_pages.reusable(pages)) < len(pages):
            longest, (node, pages) = node, self._cache.acquire(tokens[: usable * self._page_size], salt)
            self._cache.release(longest)
        return PrefixLock(node, len(pages)), pages

    def share(self, prefix_lock: PrefixLock, tokens: Keys, pages: Ints) -> None:
        """Let other requests use a running one's full pages, unless the cache has its own copy of them."""
        if self._caching and not self._cache.continues(
            prefix_lock.node, tokens[prefix_lock.shared * self._page_size :]
        ):
            self._extend(prefix_lock, tokens, pages)

    def release(self, prefix_lock: PrefixLock, tokens: Keys, pages: Ints) -> None:
        """Take back all of a request's pages. Those that `tokens` fill stay cached."""
        if self._caching:
            self._give_back(self._extend(prefix_lock, tokens, pages))
        self._give_back(pages[prefix_lock.shared :])
        self._cache.release(prefix_lock.node)

    def invalidate(self, prefix_lock: PrefixLock) -> None:
        """Its request met NaN: in its cached pages, in its own, or in what an earlier owner left in one."""
        self._cache.hide(prefix_lock.node)
        for each in self._free_lists:
            each.mark_dirty()

    def take_pages_to_zero(self) -> tuple[list[int], ...]:
        return tuple(each.take_pages_to_zero() for each in self._free_lists)

    def flush(self) -> None:
        self._give_back(self._cache.evict(self._cache.idle_pages))

    def _extend(self, prefix_lock: PrefixLock, tokens: Keys, pages: Ints) -> Ints:
        """Returns the pages that the cache had no use for."""
        first, last = prefix_lock.shared, max(len(tokens) // self._page_size, prefix_lock.shared)
        prefix_lock.node, originals = self._cache.extend(
            prefix_lock.node, tokens[first * self._page_size :], pages[first:last]
        )
        prefix_lock.shared = last
        copies = pages[first : first + len(originals)]
        if self._swa_pages:
            self._swa_pages.pass_on(copies, originals)
        return copies

    def _give_back(self, pages: Ints) -> None:
        self.free.put(pages)
        if self._swa_pages:
            self._swa_pages.forget(pages)
