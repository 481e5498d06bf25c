"""A radix tree from token prefixes to the pages that hold their keys and values. It deals in whole pages."""

from collections import OrderedDict
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from core.engine.step import Ints

Keys = NDArray[np.int32 | np.int64]
"""Tokens, or whatever else stands for what a position holds."""
_NONE: Ints = np.empty(0, np.int32)


@dataclass(eq=False, slots=True, weakref_slot=True)
class Node:
    parent: "Node | None"
    tokens: Keys
    """`[pages, page_size]`"""
    pages: Ints
    users: int = 0
    """Running requests whose prefix passes through here. A node with none may be evicted."""
    children: dict[bytes, "Node"] = field(default_factory=dict)

    @property
    def key(self) -> bytes:
        return self.tokens[:1].tobytes()


class PrefixCache:
    def __init__(self, page_size: int) -> None:
        self._page_size = page_size
        self._roots: WeakValueDictionary[str, Node] = WeakValueDictionary()
        """A tree for each salt, which lasts as long as it has a page or a user."""
        # Least recently used first. A node is always released after its children, so the first is a leaf.
        self._idle: OrderedDict[Node, None] = OrderedDict()
        self.idle_pages = 0

    def acquire(self, tokens: Keys, salt: str) -> tuple[Node, Ints]:
        """The pages of the longest cached prefix, which stay cached until the node is released."""
        return self._descend(self._roots.setdefault(salt, Node(None, _NONE, _NONE)), self._paged(tokens))

    def continues(self, node: Node, tokens: Keys) -> bool:
        return tokens[: self._page_size].tobytes() in node.children

    def extend(self, node: Node, tokens: Keys, pages: Ints) -> tuple[Node, Ints]:
        """Cache what follows a held node, and move the hold to its end.

        Leading pages whose content is here already are not taken. Also returns the cache's own in their place.
        """
        paged = self._paged(tokens)
        node, known = self._descend(node, paged)
        if len(known) < len(paged):
            leaf = Node(node, paged[len(known) :].copy(), pages[len(known) :].copy(), users=1)
            node.children[leaf.key] = leaf
            node = leaf
        return node, known

    def release(self, node: Node) -> None:
        while node.parent is not None:
            node.users -= 1
            if node.users == 0:
                self._idle[node] = None
                self.idle_pages += len(node.pages)
            node = node.parent

    @staticmethod
    def hide(node: Node) -> None:
        """Let no later request find a held node, or any that shares a page with it. They are evicted as usual."""
        while node.parent is not None and node.parent.parent is not None:
            node = node.parent
        if node.parent is not None:
            del node.parent.children[node.key]
            node.parent = Node(None, _NONE, _NONE, children={node.key: node})

    def evict(self, count: int) -> Ints:
        """Give up `count` of the idle pages, from the ends of the prefixes that were used longest ago."""
        evicted = [_NONE]
        self.idle_pages -= count
        while count:
            leaf = next(iter(self._idle))
            kept = max(len(leaf.pages) - count, 0)
            evicted.append(leaf.pages[kept:])
            count -= len(leaf.pages) - kept
            if kept:
                leaf.tokens, leaf.pages = leaf.tokens[:kept], leaf.pages[:kept]
            else:
                assert leaf.parent is not None
                del self._idle[leaf], leaf.parent.children[leaf.key]
        return np.concatenate(evicted)

    def _paged(self, tokens: Keys) -> Keys:
        return tokens[: len(tokens) - len(tokens) % self._page_size].reshape(-1, self._page_size)

    def _descend(self, node: Node, paged: Keys) -> tuple[Node, Ints]:
        """Follow pages of tokens as far as they are cached, holding each node on the way."""
        found = [_NONE]
        while len(paged) and (child := node.children.get(paged[0].tobytes())):
            compared = min(len(paged), len(child.pages))
            differs = (paged[:compared] != child.tokens[:compared]).any(axis=1)
            common = int(differs.argmax()) if differs.any() else compared
            node = child if common == len(child.pages) else self._split(node, child, common)
            if node.users == 0:
                self._idle.pop(node, None)
                self.idle_pages -= len(node.pages)
            node.users += 1
            found.append(node.pages)
            paged = paged[common:]
        return node, np.concatenate(found)

    @staticmethod
    def _split(parent: Node, child: Node, pages: int) -> Node:
        upper = Node(parent, child.tokens[:pages], child.pages[:pages], child.users)
        child.parent, child.tokens, child.pages = upper, child.tokens[pages:], child.pages[pages:]
        upper.children[child.key] = child
        parent.children[upper.key] = upper
        return upper
