"""All of a model's cache groups together, as the scheduler uses them."""

from collections.abc import Sequence

import numpy as np

from core.engine.cache.full_manager import FullManager
from core.engine.cache.host_tier import HostTier
from core.engine.cache.manager import CacheChanges, CacheManager, Prefix
from core.engine.cache.page_pool import Attachments, PagePool, PrefixLock
from core.engine.cache.placement import Placement
from core.engine.cache.prefix_cache import Keys
from core.engine.cache.request_table import RequestTable
from core.engine.cache.state_manager import StateManager
from core.engine.cache.state_pool import StatePool
from core.engine.cache.swa_manager import SWAManager
from core.engine.cache.swa_pool import SWAPool
from core.engine.cache.tier import Tier
from core.engine.step import NO_INTS, NULL_SLOT, Ints, StateChanges
from core.plan import Plan


class CacheGroups:
    """Holds the radix tree and a `CacheManager` for each group. Nothing is reserved unless every group has room."""

    def __init__(self, plan: Plan, pages: int, table: RequestTable) -> None:
        kv, others = plan.kv, list[CacheManager]()
        attached: list[Attachments] = []
        free_lists, swa_pages = [], None
        if kv.sliding:
            swa_pages = SWAPool(kv.group_pages(pages)[1], pages, kv.sliding.window, kv.page_size)
            others.append(SWAManager(swa_pages, table, kv.page_size, kv.sliding.min_tokens // kv.page_size))
            attached.append(swa_pages)
            free_lists.append(swa_pages.free)
        self.states: StatePool | None = None
        if kv.state:
            self.states = StatePool(kv.state.slots, pages)
            others.append(StateManager(self.states, table, kv.state, kv.page_size, plan.step_width))
            attached.append(self.states)
        self.pool = PagePool(pages, kv.page_size, plan.prefix_cache, attached)
        self.managers = (FullManager(self.pool, table), *others)
        self.host = HostTier(kv, kv.host, Tier(self.pool, swa_pages, self.states)) if kv.host else None
        self._free_lists = [self.pool.free, *free_lists]
        alignment = kv.state.alignment if kv.state and kv.state.track_interval else 1
        self.least_budget = alignment if alignment <= plan.chunk_size else 1
        """The fewest tokens of a step's prefill budget that are worth a chunk. Fewer could not reach a snapshot."""
        self._page_size = kv.page_size
        self._table = table

    def lock_prefix(self, keys: Keys, salt: str, length: int) -> Prefix:
        """Find and lock the cached prefix of a prompt of `length` tokens. Its hit is what every group accepts."""
        lock, matched = self.pool.lock_prefix(keys, salt)
        hit = len(matched)
        while (accepted := min(each.longest_hit(matched[:hit]) for each in self.managers)) < hit:
            hit = accepted
        if hit < len(matched) and not all(each.can_share_past_hit for each in self.managers):
            longest, (lock, _) = lock, self.pool.lock_prefix(keys[: hit * self._page_size], salt)
            self.pool.unlock(longest)
        return Prefix(lock, matched, hit, -(-length // self._page_size) - lock.page_count, keys, salt)

    def refusing(self, prefix: Prefix, spare: int) -> CacheManager | None:
        """Return the first manager that cannot admit a request now, or None if all can."""
        return next((each for each in self.managers if not each.can_admit(prefix, spare)), None)

    def admit(self, request_index: int, prefix: Prefix) -> None:
        for each in self.managers:
            each.admit(request_index, prefix)

    def reserve_chunk(self, request_index: int, stop: int, unsplit: Sequence[range] = ()) -> int:
        """Reserve what a request needs to prefill as far towards `stop` as there is room, and return how far.

        The chunk does not end inside any of the `unsplit` ranges of positions.
        """
        for each in self.managers:
            stop = each.cut_chunk(request_index, stop)
        for positions in unsplit:
            if stop in positions:  # A prefix hit may have ended inside the range.
                stop = max(positions.start, int(self._table.scheduled[request_index]))
        for each in self.managers:
            each.reserve_chunk(request_index, stop)
        return stop

    def skip_to(self, request_index: int, length: int) -> None:
        """Reserve what a newly admitted request needs to start at `length`, with its past copied in from elsewhere."""
        for each in self.managers:
            each.skip_to(request_index, length)

    def placement(self, request_index: int, length: int, shared_pages: int = 0) -> Placement:
        """Say where a request keeps its first `length` positions. Its window and state must be at that length."""
        pages = self._table.page_table[request_index, : -(-length // self._page_size)].copy()
        swa_pages, slot = NO_INTS, NULL_SLOT
        for each in self.managers:
            if isinstance(each, SWAManager):
                window_start = int(each.pool.window_start(np.array(length)))
                swa_pages = each.pool.pages_of(pages[max(window_start, shared_pages) :])
            elif isinstance(each, StateManager):
                slot = each.slot_of(request_index)
        return Placement(length, pages, swa_pages, slot, shared_pages)

    def reserve_decode(self, rows: Ints, prefilling: int | None) -> bool:
        """Reserve what the requests need for one more decode step, and return whether there was room."""
        fits = True
        for each in self.managers:
            fits &= each.can_decode(rows, prefilling)
        if fits:
            for each in self.managers:
                each.reserve_decode(rows)
        return fits

    def release(self, request_index: int, lock: PrefixLock, keys: Keys) -> None:
        """Take back all that an ended request holds. What covers `keys` stays cached."""
        for each in self.managers:
            each.release(request_index)
        self.pool.release(lock, keys, self._table.pages(request_index))
        if self.host:
            self.host.note_released(lock.node)

    def flush(self) -> None:
        """Drop every cached prefix that no request has locked, in both tiers."""
        self.pool.flush()
        if self.host:
            self.host.flush()

    def invalidate(self, lock: PrefixLock) -> None:
        """Keep a request's NaN from reaching other requests: invalidate its cached prefix, and mark all pages dirty.

        The NaN may be in its cached pages or their snapshots, in its own pages, or in what an earlier owner left in
        one. State slots need no cleaning, since nothing reads one before overwriting it.
        """
        if self.host:
            self.host.invalidate(lock.node)
        self.pool.invalidate(lock)
        for each in self._free_lists:
            each.mark_dirty()

    def finish_step(self) -> tuple[Ints, Ints, tuple[list[int], ...], StateChanges | None]:
        """Return a scheduled step's `new_entries`, `new_pages`, `pages_to_zero` and `state`."""
        changes = CacheChanges([], [])
        for each in self.managers:
            each.finish_step(changes)
        to_zero = tuple([each.take_pages_to_zero() for each in self._free_lists])
        if not changes.entries:
            return NO_INTS, NO_INTS, to_zero, changes.state
        return np.concatenate(changes.entries), np.concatenate(changes.pages), to_zero, changes.state
