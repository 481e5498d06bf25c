import numpy as np

from core.engine.step import Ints

NULL_PAGE = 0


class FreeList:
    """A stack of page numbers. `pages` does not count the null page, which is never handed out."""

    def __init__(self, pages: int) -> None:
        self._pages = np.arange(pages, NULL_PAGE, -1, dtype=np.int32)
        self.count = pages
        self._soiled = np.zeros(pages + 1, np.bool_)
        self._to_wipe: list[int] = []

    def take(self, count: int) -> Ints:
        self.count -= count
        pages = self._pages[self.count : self.count + count][::-1].copy()
        self._to_wipe += pages[self._soiled[pages]].tolist()
        self._soiled[pages] = False
        return pages

    def put(self, pages: Ints) -> None:
        self._pages[self.count : self.count + len(pages)] = pages
        self.count += len(pages)

    def soil(self) -> None:
        """Any page, free or not, may hold NaN. Each must be wiped when it is next taken."""
        self._soiled[:] = True

    def take_to_wipe(self) -> list[int]:
        pages, self._to_wipe = self._to_wipe, []
        return pages
