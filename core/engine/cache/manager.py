"""`CacheManager`, the interface through which the scheduler reserves each cache group's memory.

A cache group is the set of layers that keep their past in the same way: every token's KV, the KV of a sliding window,
or a recurrent state. There is one radix tree, which holds the first group's pages. Other groups attach what they keep
to those pages.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from core.engine.cache.page_pool import PrefixLock
from core.engine.cache.prefix_cache import Keys
from core.engine.step import Ints, StateChanges


@dataclass(frozen=True, slots=True)
class Prefix:
    """What the prefix cache has for a request that is about to be admitted."""

    lock: PrefixLock
    matched: Ints
    """The pages of the longest prefix in the radix tree."""
    hit: int
    """How many of those pages every cache group accepts. The request's prefill starts after them."""
    missing: int
    """How many pages the request needs besides the locked ones."""
    keys: Keys
    """The cache keys that were looked up, in the tree of `salt`."""
    salt: str

    @property
    def locked(self) -> Ints:
        """The pages that the request shares: those of the hit, and perhaps the other matched ones."""
        return self.matched[: self.lock.page_count]


@dataclass(slots=True)
class CacheChanges:
    """What a step must do to the device's caches, as the managers collect it. `Step` documents the fields."""

    entries: list[Ints]
    pages: list[Ints]
    state: StateChanges | None = None


class CacheManager(ABC):
    """Gives running requests the memory of one cache group, and says which cached prefixes that group can resume."""

    can_share_past_hit = True
    """Whether a request may share the matched pages past its hit, although it computes their positions again."""

    def longest_hit(self, pages: Ints) -> int:
        """Return the most leading pages of a cached prefix after which this group can continue."""
        return len(pages)

    @abstractmethod
    def can_admit(self, prefix: Prefix, spare: int) -> bool:
        """Whether a request can start now, leaving `spare` pages for the running ones."""

    @abstractmethod
    def admit(self, request_index: int, prefix: Prefix) -> None:
        """Take what a request starts with. It is already in the request table, and `can_admit` has agreed."""

    def cut_chunk(self, request_index: int, stop: int) -> int:
        """Return where a request's next chunk must end, at `stop` or before. A first chunk is never cut to nothing."""
        return stop

    def reserve_chunk(self, request_index: int, stop: int) -> None:  # noqa: B027
        """Take what a request needs to prefill up to position `stop`."""

    def skip_to(self, request_index: int, length: int) -> None:  # noqa: B027
        """Take what a newly admitted request needs to start at `length`, with its past copied in from elsewhere."""

    def can_decode(self, rows: Ints, prefilling: int | None) -> bool:
        """Give up what the next step will not read, and return whether all these requests can decode in it.

        `prefilling` is the index of the request whose prompt is partly prefilled, if there is one.
        """
        return True

    @abstractmethod
    def reserve_decode(self, rows: Ints) -> None:
        """Take what the requests need for one more decode step. `can_decode` has just agreed to the same ones."""

    def release(self, request_index: int) -> None:  # noqa: B027
        """Give up what an ended request holds, before its pages go to the radix tree or are freed."""

    @abstractmethod
    def finish_step(self, changes: CacheChanges) -> None:
        """Add this group's part to the changes of the step that has been scheduled."""
