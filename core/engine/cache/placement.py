"""`Placement`, which says where a rank keeps the past of one request."""

from dataclasses import dataclass, replace

from core.engine.step import NO_INTS, NULL_SLOT, Ints


@dataclass(frozen=True, slots=True)
class Placement:
    """The pages and the state slot that hold a request's first `length` positions."""

    length: int
    pages: Ints
    """The full-attention pages, from position 0. The last may be partly filled."""
    swa_pages: Ints
    """The SWA pages that go with the last of `pages`."""
    slot: int
    """The slot of recurrent state, or `NULL_SLOT`."""
    shared_pages: int = 0
    """How many leading pages came from the prefix cache, and must not be written."""

    def partial(self, length: int, page_size: int) -> "Placement":
        """Return what is final while only `length` positions are computed: their whole full-attention pages."""
        if length >= self.length:
            return self
        return replace(self, length=length, pages=self.pages[: length // page_size], swa_pages=NO_INTS, slot=NULL_SLOT)
