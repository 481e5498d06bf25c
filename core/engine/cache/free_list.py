"""The free pages of one KV pool, and which pages must be zeroed before they are used again."""

import numpy as np

from core.engine.step import Ints

NULL_PAGE = 0
"""The page that padding reads and writes. It is never allocated to a request."""


class FreeList:
    """A stack of free page numbers. `pages` does not count the null page, which is never handed out."""

    def __init__(self, pages: int) -> None:
        self._pages = np.arange(pages, NULL_PAGE, -1, dtype=np.int32)
        self.count = pages
        self.uses = np.zeros(pages + 1, np.int32)
        """How often each page has been allocated for steps to write."""
        self._dirty = np.zeros(pages + 1, np.bool_)
        self._to_zero: list[int] = []

    def take(self, count: int, overwritten: bool = False) -> Ints:
        """Allocate `count` pages. Dirty ones are queued to be zeroed, unless a copy will have them `overwritten`."""
        self.count -= count
        pages = self._pages[self.count : self.count + count][::-1].copy()
        if not overwritten:
            self.uses[pages] += 1
            self._to_zero += pages[self._dirty[pages]].tolist()
        self._dirty[pages] = False
        return pages

    def put(self, pages: Ints) -> None:
        self._pages[self.count : self.count + len(pages)] = pages
        self.count += len(pages)

    def mark_dirty(self) -> None:
        """Mark every page, free or not, as possibly holding NaN, so that each is zeroed when it is next allocated."""
        self._dirty[:] = True
        self._to_zero.append(NULL_PAGE)  # Recomputed positions of a shared prefix write there.

    def take_pages_to_zero(self) -> list[int]:
        """Return the dirty pages allocated since the last call. The runner zeroes them before the step runs."""
        pages, self._to_zero = self._to_zero, []
        return pages
