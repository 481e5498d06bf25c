"""The manager of the cache group whose layers keep a recurrent state, and its choice of where to take snapshots.

A state is valid at one length only, so a prefix can be hit only where some request left a snapshot.
"""

from collections import deque
from collections.abc import Sequence

import numpy as np

from core.engine.cache.manager import CacheChanges, CacheManager, Prefix
from core.engine.cache.request_table import RequestTable
from core.engine.cache.state_pool import StatePool
from core.engine.step import Ints, StateChanges
from core.plan import StatePlan

_GENERATION_PROMPT = 8
"""How many of a prompt's last tokens the next turn may lack: chat templates drop an opened `<think>` from history."""
_OUTER_BOUNDARIES = 3
"""How many message boundaries at each end of a prompt get a snapshot."""


class StateManager(CacheManager):
    """Gives each running request a state slot, and takes snapshots while there are slots to spare."""

    def __init__(self, pool: StatePool, table: RequestTable, plan: StatePlan, page_size: int, width: int) -> None:
        """Start with no slot taken. `width` is the most tokens that a request gains in one decode step."""
        self.pool = pool
        self._table = table
        self._page_size = page_size
        self._interval = plan.track_interval
        self._alignment = plan.alignment
        self._verified = width if width > 1 else 0
        """How far a step's commit of draft tokens can advance a state; 0 without speculation."""
        self._slots = np.zeros_like(table.page_counts)
        self._tracked = np.zeros_like(table.page_counts)
        """The length of each request's next snapshot while it decodes."""
        self._latest = np.zeros_like(table.page_counts)
        """The page of each request's last such snapshot, or 0."""
        self._crossing: dict[int, int] = {}
        """By request index, the page of the pending snapshot at the tracked length, which a commit may yet reach."""
        self._planned: list[deque[tuple[int, bool]]] = [deque() for _ in table.page_counts]
        """By request index, the length of each snapshot to come in the prompt, and whether it is a guess."""
        self._prefilled: list[int] = []
        """The pages whose snapshots this step's chunks write."""
        self._copied: list[tuple[int, int]] = []
        """The request index and page of each snapshot that this step copies from a decoding request's state."""
        self._hit: dict[int, None] = {}
        """The pages whose snapshots this step's chunks read, in order."""
        self._changes = StateChanges()

    def longest_hit(self, pages: Ints) -> int:
        return self.pool.longest_hit(pages)

    def can_admit(self, prefix: Prefix, spare: int) -> bool:
        """Whether there is a slot, and no snapshot that this step is about to write would give a longer hit.

        Waiting one step for that snapshot lets requests that arrive together compute their shared prefix only once.
        """
        pool, matched = self.pool, prefix.matched
        locks_one = prefix.hit > 0 and int(matched[prefix.hit - 1]) not in self._hit
        return pool.available > locks_one and pool.longest_hit(matched, pending=True) == pool.longest_hit(matched)

    def admit(self, request_index: int, prefix: Prefix) -> None:
        if prefix.hit:
            self._hit[page := int(prefix.matched[prefix.hit - 1])] = None
            self._changes.sources[request_index] = self.pool.lock(page)
        self._slots[request_index] = self._changes.slots[request_index] = self.pool.allocate()
        if self._interval:
            length = int(self._table.known[request_index])
            boundaries = self._table.message_boundaries[request_index]
            self._planned[request_index] = self._plan_snapshots(prefix, length, boundaries)
            self._latest[request_index] = 0
            self._track_after(request_index, length)

    def cut_chunk(self, request_index: int, stop: int) -> int:
        """Keep chunks aligned while snapshots are to come: a kernel takes one only at an aligned offset or the end."""
        start, alignment = int(self._table.scheduled[request_index]), self._alignment
        following = start - start % alignment + alignment
        if not (planned := self._planned[request_index]) or stop <= following:
            return stop
        if start % alignment:
            return following
        return stop if stop > planned[-1][0] else stop - stop % alignment

    def reserve_chunk(self, request_index: int, stop: int) -> None:
        due, planned = [], self._planned[request_index]
        while planned and planned[0][0] <= stop:
            due.append(planned.popleft())
        taken = []
        # If slots run short, guesses go without, and the earliest first.
        for length, is_guess in sorted(due, key=lambda each: (each[1], -each[0])):
            page = self._page_before(request_index, length)
            if slot := self.pool.create(page, is_guess):
                self._prefilled.append(page)
                taken.append((length, slot))
            elif not is_guess:
                self.pool.protect(page)
        if taken:
            self._changes.snapshots[request_index] = sorted(taken)

    def skip_to(self, request_index: int, length: int) -> None:
        """Forget the hit and the snapshots up to `length`, since the request's own slot is to be given that state."""
        self._changes.sources.pop(request_index, None)
        self._planned[request_index] = deque(each for each in self._planned[request_index] if each[0] > length)

    def slot_of(self, request_index: int) -> int:
        return int(self._slots[request_index])

    def reserve_decode(self, rows: Ints) -> None:
        if self._interval:
            track = self._track_commit if self._verified else self._track_decode
            for request_index in rows[self._table.scheduled[rows] + self._verified >= self._tracked[rows]].tolist():
                track(request_index)

    def release(self, request_index: int) -> None:
        # If no commit reached the snapshot, its page is not full, and the two are about to be freed.
        if page := self._crossing.pop(request_index, 0):
            self._publish_tracked(request_index, page)
        self.pool.free.append(int(self._slots[request_index]))

    def finish_step(self, changes: CacheChanges) -> None:
        for request_index, page in self._copied:
            self._publish_tracked(request_index, page)
        for page in reversed(self._prefilled):
            self.pool.publish(page)
        for page in self._hit:
            self.pool.unlock(page)
        self._copied.clear()
        self._prefilled.clear()
        self._hit.clear()
        changes.state, self._changes = self._changes, StateChanges()

    def _plan_snapshots(self, prefix: Prefix, length: int, boundaries: Sequence[int]) -> deque[tuple[int, bool]]:
        """Choose where to take snapshots in a prompt of `length` tokens, past its hit.

        Three places are likely to be hit: the end of its first message, which is the system prompt; where it left the
        radix tree; and its end, for the next turn. The boundaries of its first and last messages are guesses. A shared
        prefix may also end where nothing shows it, so there are more guesses at doubling distances from both ends of
        the prompt. The second use of such a prefix recomputes only a part comparable to the shorter side.
        """
        unit = self._alignment
        end = (length - 1) // unit  # The same prompt again must compute at least its last token.
        distances = [1 << power for power in range(end.bit_length())]
        marked = sorted({each // unit for each in boundaries} - {0})
        guesses = [end, *distances, *(end - each for each in distances)]
        guesses += marked[:_OUTER_BOUNDARIES] + marked[-_OUTER_BOUNDARIES:]
        likely = [*marked[:1], len(prefix.matched) * self._page_size // unit, (length - _GENERATION_PROMPT) // unit]
        chosen = dict.fromkeys(guesses, True) | dict.fromkeys(likely, False)
        start = prefix.hit * self._page_size
        return deque(sorted((each * unit, is_guess) for each, is_guess in chosen.items() if each * unit > start))

    def _track_decode(self, request_index: int) -> None:
        """Copy the state of a request that is exactly at its tracked length, before the step advances it."""
        length = int(self._tracked[request_index])
        if slot := self.pool.create(page := self._page_before(request_index, length), is_guess=False):
            self._changes.copies.append((int(self._slots[request_index]), slot))
            self._copied.append((request_index, page))
        self._track_after(request_index, length + 1)

    def _track_commit(self, request_index: int) -> None:
        """Offer a snapshot to each step whose accepted tokens may reach the tracked length, until one surely has."""
        table, crossing = self._table, self._crossing
        if request_index in crossing and table.known[request_index] > self._tracked[request_index]:
            self._publish_tracked(request_index, crossing.pop(request_index))
        if request_index not in crossing:
            # A step in flight may pass any length up to the scheduled one.
            self._track_after(request_index, int(table.scheduled[request_index]) + 1)
            if (length := int(self._tracked[request_index])) > table.scheduled[request_index] + self._verified:
                return
            if not self.pool.create(page := self._page_before(request_index, length), is_guess=False):
                return
            crossing[request_index] = page
        slot = int(self.pool.snapshots[crossing[request_index]])
        self._changes.snapshots[request_index] = [(int(self._tracked[request_index]), slot)]

    def _publish_tracked(self, request_index: int, page: int) -> None:
        """Publish a snapshot of a request's reply. The next turn will want only the last, so demote the one before."""
        self.pool.publish(page)
        self.pool.demote(int(self._latest[request_index]))
        self._latest[request_index] = page

    def _track_after(self, request_index: int, least: int) -> None:
        self._tracked[request_index] = -(-least // self._interval) * self._interval

    def _page_before(self, request_index: int, length: int) -> int:
        return int(self._table.page_table[request_index, length // self._page_size - 1])
