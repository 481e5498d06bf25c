"""Who owns each KV page: the free list, the prefix cache, or one request."""

from dataclasses import dataclass

from core.engine.cache.free_list import FreeList
from core.engine.cache.prefix_cache import Keys, Node, PrefixCache
from core.engine.cache.swa_pool import TwinPool
from core.engine.step import Ints


@dataclass(slots=True)
class Lease:
    """A request's hold on its leading pages, which belong to the prefix cache. The rest are its own."""

    node: Node
    shared: int


class PagePool:
    def __init__(self, pages: int, page_size: int, caching: bool, twins: TwinPool | None = None) -> None:
        """`pages` does not count the null page."""
        self.pages = pages
        self._page_size = page_size
        self._caching = caching
        self._cache = PrefixCache(page_size)
        self.free = FreeList(pages)
        self._twins = twins
        self._free_lists = [self.free, twins.free] if twins else [self.free]

    @property
    def available(self) -> int:
        return self.free.count + self._cache.idle_pages

    def allocate(self, count: int) -> Ints:
        if count > self.free.count:
            self._give_back(self._cache.evict(count - self.free.count))
        return self.free.take(count)

    def lease(self, tokens: Keys, salt: str = "") -> tuple[Lease, Ints]:
        node, pages = self._cache.acquire(tokens, salt)
        if self._twins and (usable := self._twins.reusable(pages)) < len(pages):
            longest, (node, pages) = node, self._cache.acquire(tokens[: usable * self._page_size], salt)
            self._cache.release(longest)
        return Lease(node, len(pages)), pages

    def share(self, lease: Lease, tokens: Keys, pages: Ints) -> None:
        """Let other requests use a running one's full pages, unless the cache has its own copy of them."""
        if self._caching and not self._cache.continues(lease.node, tokens[lease.shared * self._page_size :]):
            self._extend(lease, tokens, pages)

    def release(self, lease: Lease, tokens: Keys, pages: Ints) -> None:
        """Take back all of a request's pages. Those that `tokens` fill stay cached."""
        if self._caching:
            self._give_back(self._extend(lease, tokens, pages))
        self._give_back(pages[lease.shared :])
        self._cache.release(lease.node)

    def distrust(self, lease: Lease) -> None:
        """Its request met NaN: in its cached pages, in its own, or in what an earlier owner left in one."""
        self._cache.hide(lease.node)
        for each in self._free_lists:
            each.soil()

    def take_to_wipe(self) -> tuple[list[int], ...]:
        return tuple(each.take_to_wipe() for each in self._free_lists)

    def flush(self) -> None:
        self._give_back(self._cache.evict(self._cache.idle_pages))

    def _extend(self, lease: Lease, tokens: Keys, pages: Ints) -> Ints:
        """Returns the pages that the cache had no use for."""
        first, last = lease.shared, max(len(tokens) // self._page_size, lease.shared)
        lease.node, originals = self._cache.extend(lease.node, tokens[first * self._page_size :], pages[first:last])
        lease.shared = last
        copies = pages[first : first + len(originals)]
        if self._twins:
            self._twins.pass_on(copies, originals)
        return copies

    def _give_back(self, pages: Ints) -> None:
        self.free.put(pages)
        if self._twins:
            self._twins.forget(pages)
