"""The radix prefix cache, which maps token prefixes to whole KV pages, and its LRU eviction policy.

The eviction policy is in two methods of `PrefixCache`. `release` appends each node that is no longer locked to the
`_evictable` queue, and `evict` takes pages from the front of that queue. `PagePool.allocate` decides when to evict,
and the host tier asks `next_evicted` what would go.
Sliding-window pages and state snapshots have LRU queues of their own, in `SWAPool` and `StatePool`.

Another policy must still evict only leaves. Here the queue's order ensures that, since a node is released before its
parent. A policy that counts hits must also know that `acquire` runs again for each attempt to admit a request, and
that `_split` makes two nodes of one.
"""

from collections import OrderedDict
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from core.engine.step import NO_INTS, Ints

Keys = NDArray[np.int32 | np.int64]
"""One cache key for each position: its token id, or what `RequestTable.cache_keys` makes for media and drafts."""


@dataclass(eq=False, slots=True, weakref_slot=True)
class Node:
    """A node of the radix tree: a run of whole pages that continues its parent's prefix."""

    parent: "Node | None"
    tokens: Keys
    """The cache keys of the node's positions, `[pages, page_size]`."""
    pages: Ints
    lock_count: int = 0
    """How many running requests have locked a prefix that includes this node. At 0 it may be evicted."""
    children: dict[bytes, "Node"] = field(default_factory=dict)
    salt: str | None = None
    """In a root, the cache salt of its tree. The root of an invalidated branch has none."""

    @property
    def key(self) -> bytes:
        """The node's key in its parent's `children`: the cache keys of its first page."""
        return self.tokens[:1].tobytes()

    def tree_salt(self) -> str | None:
        """Return the cache salt of the node's tree, or None if its branch has been invalidated."""
        return self._path()[0].salt

    def prefix_pages(self) -> Ints:
        """Return the pages from the root to the node's end, or as far as they have not been evicted."""
        return np.concatenate([each.pages for each in self._path()])

    def prefix_keys(self) -> Keys:
        """Return the cache keys of the positions in `prefix_pages`."""
        return np.concatenate([each.tokens.ravel() for each in self._path()])

    def common_pages(self, paged: Keys) -> int:
        """Return how many of the node's leading pages have the keys of those of `paged`."""
        compared = min(len(paged), len(self.pages))
        differs = (paged[:compared] != self.tokens[:compared]).any(axis=1)
        return int(differs.argmax()) if differs.any() else compared

    def _path(self) -> list["Node"]:
        path = [self]
        while path[-1].parent is not None:
            path.append(path[-1].parent)
        return path[::-1]


class PrefixCache:
    """A radix tree of cached prefixes, which evicts the least recently used leaves first."""

    def __init__(self, page_size: int) -> None:
        self._page_size = page_size
        self._roots: WeakValueDictionary[str, Node] = WeakValueDictionary()
        """The root of each cache salt's tree. A tree lasts as long as it has a page or a lock."""
        # The LRU queue of unlocked nodes, oldest first. A node is always released after its children, so the first is a
        # leaf.
        self._evictable: OrderedDict[Node, None] = OrderedDict()
        self.evictable_pages = 0

    def acquire(self, tokens: Keys, salt: str) -> tuple[Node, Ints]:
        """Lock the longest cached prefix of `tokens`. Returns its last node, for `release`, and its pages."""
        return self._descend(self._roots.setdefault(salt, Node(None, NO_INTS, NO_INTS, salt=salt)), self._paged(tokens))

    def find(self, tokens: Keys, salt: str) -> Ints:
        """Return the pages of the longest cached prefix of `tokens`, and leave the tree and its LRU order alone."""
        node, paged, found = self._roots.get(salt), self._paged(tokens), [NO_INTS]
        while node and len(paged) and (child := node.children.get(paged[0].tobytes())):
            common = child.common_pages(paged)
            found.append(child.pages[:common])
            node, paged = child if common == len(child.pages) else None, paged[common:]
        return np.concatenate(found)

    def continues(self, node: Node, tokens: Keys) -> bool:
        """Whether the first page of `tokens` is already cached as a child of `node`."""
        return tokens[: self._page_size].tobytes() in node.children

    def extend(self, node: Node, tokens: Keys, pages: Ints) -> tuple[Node, Ints]:
        """Insert the tokens that follow a locked node, and extend the lock to their end.

        Returns the new last node, and the cache's own pages for any leading tokens that it already had. The caller's
        pages for those tokens are not taken.
        """
        paged = self._paged(tokens)
        node, known = self._descend(node, paged)
        if len(known) < len(paged):
            leaf = Node(node, paged[len(known) :].copy(), pages[len(known) :].copy(), lock_count=1)
            node.children[leaf.key] = leaf
            node = leaf
        return node, known

    def release(self, node: Node) -> None:
        """Unlock the prefix that ends at `node`. Nodes left with no lock join the back of the LRU queue."""
        while node.parent is not None:
            node.lock_count -= 1
            if node.lock_count == 0:
                self._evictable[node] = None
                self.evictable_pages += len(node.pages)
            node = node.parent

    @staticmethod
    def invalidate(node: Node) -> None:
        """Detach the whole branch that holds a locked node, so that no later request matches it.

        That covers every prefix which shares a page with the node's. The detached pages are evicted as usual.
        """
        while node.parent is not None and node.parent.parent is not None:
            node = node.parent
        if node.parent is not None:
            del node.parent.children[node.key]
            node.parent = Node(None, NO_INTS, NO_INTS, children={node.key: node})

    def invalidate_all(self) -> None:
        """Start new trees, so that no later request matches a present prefix, or what its holder goes on to add."""
        for root in self._roots.values():
            root.salt = None
        self._roots.clear()

    def evict(self, count: int) -> Ints:
        """Evict `count` unlocked pages and return them. They go in the order of `release`: least recently used first.

        Pages come off the end of a leaf, so a leaf that is only partly evicted still serves a shorter prefix.
        """
        evicted = [NO_INTS]
        self.evictable_pages -= count
        while count:
            leaf = next(iter(self._evictable))
            kept = max(len(leaf.pages) - count, 0)
            evicted.append(leaf.pages[kept:])
            count -= len(leaf.pages) - kept
            if not kept:
                assert leaf.parent is not None
                del self._evictable[leaf], leaf.parent.children[leaf.key]
            leaf.tokens, leaf.pages = leaf.tokens[:kept], leaf.pages[:kept]
        return np.concatenate(evicted)

    def next_evicted(self, count: int) -> Ints:
        """Return all pages of the nodes from which `evict(count)` would take any."""
        pages, nodes = [NO_INTS], iter(self._evictable)
        while count > 0 and (node := next(nodes, None)):
            pages.append(node.pages)
            count -= len(node.pages)
        return np.concatenate(pages)

    def _paged(self, tokens: Keys) -> Keys:
        return tokens[: len(tokens) - len(tokens) % self._page_size].reshape(-1, self._page_size)

    def _descend(self, node: Node, paged: Keys) -> tuple[Node, Ints]:
        """Match pages of tokens below `node` as far as they are cached, and lock each node on the way."""
        found = [NO_INTS]
        while len(paged) and (child := node.children.get(paged[0].tobytes())):
            common = child.common_pages(paged)
            node = child if common == len(child.pages) else self._split(node, child, common)
            if node.lock_count == 0:
                self._evictable.pop(node, None)
                self.evictable_pages -= len(node.pages)
            node.lock_count += 1
            found.append(node.pages)
            paged = paged[common:]
        return node, np.concatenate(found)

    @staticmethod
    def _split(parent: Node, child: Node, pages: int) -> Node:
        """Split `child` after its first `pages` pages, and return the new node that holds those."""
        upper = Node(parent, child.tokens[:pages], child.pages[:pages], child.lock_count)
        child.parent, child.tokens, child.pages = upper, child.tokens[pages:], child.pages[pages:]
        upper.children[child.key] = child
        parent.children[upper.key] = upper
        return upper
