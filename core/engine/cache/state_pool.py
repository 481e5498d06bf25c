"""The slots of recurrent state. Each belongs to the free list, to one running request, or to one snapshot.

A snapshot is the state after the last token of a KV page. It is attached to that page and never outlives it, so the
prefix cache only needs to track pages, and a snapshot can be hit only once its page is in the radix tree. A page gets
there only if the host knows all its tokens. That keeps out the snapshots of a step that ran past a stop token.
"""

from collections import OrderedDict
from itertools import islice

import numpy as np

from core.engine.step import NULL_SLOT, Ints

_PROBATION_SHARE = 0.25


class StatePool:
    """Allocates state slots, and evicts snapshots by segmented LRU. Its methods name a snapshot by its KV page.

    Most snapshots are guesses at where a later prompt will branch. They are on probation until they are hit, and under
    pressure they get only a share of the snapshots' slots, so that they cannot push out the useful ones.
    """

    def __init__(self, slots: int, pages: int) -> None:
        """Start with every slot free. Neither count includes the null slot or the null page."""
        self.slots = slots
        self.free = list(range(slots, NULL_SLOT, -1))
        self.uses = np.zeros(slots + 1, np.int32)
        """How often each slot has been allocated."""
        self.snapshots = np.full(pages + 1, NULL_SLOT, np.int32)
        """The slot of each KV page's snapshot, or `NULL_SLOT` if it has none."""
        self.pending: dict[int, bool] = {}
        """Whether it is a guess, for each snapshot that is yet to be written, and so can be neither hit nor evicted."""
        # The LRU queues of the other snapshots, oldest first.
        self._probation: OrderedDict[int, None] = OrderedDict()
        self._protected: OrderedDict[int, None] = OrderedDict()

    @property
    def evictable(self) -> int:
        """The number of snapshots that can be evicted."""
        return len(self._probation) + len(self._protected)

    @property
    def available(self) -> int:
        """The number of slots that can be allocated: the free ones and those of evictable snapshots."""
        return len(self.free) + self.evictable

    def longest_hit(self, pages: Ints, pending: bool = False) -> int:
        """Return how many pages lead up to the last one with a snapshot. Pending ones count only if asked for."""
        for index in np.flatnonzero(self.snapshots[pages])[::-1].tolist():
            if pending or int(pages[index]) not in self.pending:
                return int(index) + 1
        return 0

    def protected_among(self, pages: Ints) -> Ints:
        """Return the indices of the pages whose snapshots have been written, and are not on probation."""
        indices = np.flatnonzero(self.snapshots[pages]).astype(np.int32)
        kept = [page not in self.pending and page not in self._probation for page in pages[indices].tolist()]
        return indices[np.array(kept, np.bool_)]

    def next_evicted(self, count: int) -> Ints:
        """Return the pages of the protected snapshots that allocating `count` slots could evict."""
        return np.fromiter(islice(self._protected, max(count - len(self.free), 0)), np.int32)

    def allocate(self, for_guess: bool = False) -> int:
        """Allocate a slot, evicting a snapshot if none is free. Returns `NULL_SLOT` if none may be evicted."""
        slot = self.free.pop() if self.free else self._evict(for_guess)
        self.uses[slot] += 1
        return slot

    def _evict(self, for_guess: bool) -> int:
        guesses = len(self._probation) + sum(self.pending.values())
        if guesses < _PROBATION_SHARE * (self.available + len(self.pending)):
            queue = self._protected or self._probation
        else:
            queue = self._probation if for_guess else self._probation or self._protected
        return self._detach(queue.popitem(last=False)[0]) if queue else NULL_SLOT

    def create(self, page: int, is_guess: bool) -> int:
        """Allocate a pending snapshot for a page. Returns its slot; `NULL_SLOT` if it has one or none is spare."""
        if self.snapshots[page] or not (slot := self.allocate(is_guess)):
            return NULL_SLOT
        self.snapshots[page], self.pending[page] = slot, is_guess
        return slot

    def publish(self, page: int) -> None:
        """Let a pending snapshot be hit and evicted. What writes it must come before any step still to be scheduled."""
        (self._probation if self.pending.pop(page) else self._protected)[page] = None

    def lock(self, page: int) -> int:
        """Keep a published snapshot from eviction until `unlock`, and return its slot."""
        self._dequeue(page)
        return int(self.snapshots[page])

    def unlock(self, page: int) -> None:
        """Make a snapshot that has been hit the last to be evicted."""
        self._protected[page] = None

    def protect(self, page: int) -> None:
        """Make a page's snapshot, if it has an evictable one, the last to be evicted."""
        if self._dequeue(page):
            self._protected[page] = None

    def demote(self, page: int) -> None:
        """Put a page's snapshot, if it has an evictable one, on probation."""
        if self._dequeue(page):
            self._probation[page] = None

    def transfer(self, duplicates: Ints, originals: Ints) -> None:
        """If a cached page has no snapshot, give it the snapshot of its recomputed duplicate."""
        useful = (self.snapshots[originals] == NULL_SLOT) & (self.snapshots[duplicates] != NULL_SLOT)
        for duplicate, original in zip(duplicates[useful].tolist(), originals[useful].tolist(), strict=True):
            queue = self._probation if duplicate in self._probation else self._protected
            queue[original] = queue.pop(duplicate)
            self.snapshots[original] = self._detach(duplicate)

    def discard(self, pages: Ints) -> None:
        """Free the snapshots of pages that are being freed."""
        for page in pages[self.snapshots[pages] != NULL_SLOT].tolist():
            self._dequeue(page)
            self.free.append(self._detach(page))

    def _dequeue(self, page: int) -> bool:
        for queue in (self._probation, self._protected):
            if page in queue:
                del queue[page]
                return True
        return False

    def _detach(self, page: int) -> int:
        slot, self.snapshots[page] = int(self.snapshots[page]), NULL_SLOT
        return slot
