import numpy as np

from core.engine.prefix_cache import Ints

NULL_PAGE = 0


class FreeList:
    """A stack of page numbers. `pages` does not count the null page, which is never handed out."""

    def __init__(self, pages: int) -> None:
        self._pages = np.arange(pages, NULL_PAGE, -1, dtype=np.int32)
        self.count = pages

    def take(self, count: int) -> Ints:
        self.count -= count
        return self._pages[self.count : self.count + count][::-1].copy()

    def put(self, pages: Ints) -> None:
        self._pages[self.count : self.count + len(pages)] = pages
        self.count += len(pages)
