"""A tier of the prefix cache, on the device or in host memory, and the copy of a prefix from one tier to the other."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from core.engine.cache.free_list import NULL_PAGE
from core.engine.cache.page_pool import PagePool
from core.engine.cache.prefix_cache import Keys
from core.engine.cache.state_pool import StatePool
from core.engine.cache.swa_pool import SWAPool
from core.engine.step import CacheGroup, Ints
from core.plan import HostPlan, KVCost

Rows = dict[CacheGroup, tuple[Ints, Ints]]
"""For each cache group, the pages or state slots to copy from, and those to copy to."""


@dataclass(frozen=True, slots=True)
class Tier:
    """The pools of all cache groups in one kind of memory. `pages` holds the tier's radix tree."""

    pages: PagePool
    windows: SWAPool | None
    states: StatePool | None

    @classmethod
    def on_host(cls, kv: KVCost, host: HostPlan) -> "Tier":
        windows = SWAPool(host.swa_pages, host.pages, kv.sliding.window, kv.page_size) if kv.sliding else None
        states = StatePool(host.state_slots, host.pages) if kv.state else None
        return cls(
            PagePool(host.pages, kv.page_size, True, [each for each in (windows, states) if each]), windows, states
        )

    def uses(self) -> Iterator[tuple[CacheGroup, Ints]]:
        """Yield each cache group, with how often each of its pages or slots has been allocated for steps to write."""
        yield "full", self.pages.free.uses
        if self.windows:
            yield "sliding", self.windows.free.uses
        if self.states:
            yield "state", self.states.uses


@dataclass(frozen=True, slots=True)
class Selection:
    """A cached prefix, and which of the things attached to its pages are to be copied with it."""

    salt: str
    keys: Keys
    pages: Ints
    """The prefix's pages in the source tier. One that the target has may be `NULL_PAGE`."""
    windows: Ints
    """The indices in `pages` whose SWA pages the target is to have, in ascending order."""
    snapshots: Ints
    """The same for snapshots of recurrent state."""


def copy_prefix(source: Tier, target: Tier, prefix: Selection) -> Rows:
    """Make a prefix the most recently used in `target`, as far as it fits. Returns the copies that this calls for."""
    lock, known = target.pages.lock_prefix(prefix.keys, prefix.salt)
    count = min(len(prefix.pages) - len(known), target.pages.available)
    own = np.append(known, target.pages.allocate(count, overwritten=True))
    rows: Rows = {"full": (prefix.pages[len(known) : len(own)], own[len(known) :])}
    if source.windows and target.windows:
        indices = prefix.windows[prefix.windows < len(own)]
        indices = indices[max(len(indices) - target.windows.available, 0) :]  # A next turn needs the last ones.
        rows["sliding"] = _copy_windows(source.windows.pages_of(prefix.pages[indices]), target.windows, own[indices])
    if source.states and target.states:
        indices = prefix.snapshots[prefix.snapshots < len(own)]
        rows["state"] = _copy_snapshots(source.states.snapshots[prefix.pages[indices]], target.states, own[indices])
    target.pages.release(lock, prefix.keys[: len(own) * target.pages.page_size], own)
    return {group: pair for group, pair in rows.items() if len(pair[0])}


def _copy_windows(sources: Ints, pool: SWAPool, pages: Ints) -> tuple[Ints, Ints]:
    lacking = pool.pages_of(pages) == NULL_PAGE
    pool.acquire(pages[~lacking])
    created = pool.create(pages[lacking], overwritten=True)
    pool.release(pages)
    return sources[lacking], created


def _copy_snapshots(sources: Ints, pool: StatePool, pages: Ints) -> tuple[Ints, Ints]:
    """Create the latest snapshots first, in case slots run short. None evicts another, as all are pending till last."""
    created = np.zeros(len(pages), np.bool_)
    for index, page in reversed(list(enumerate(pages.tolist()))):
        pool.protect(page)
        created[index] = pool.create(page, is_guess=False)
    for page in pages[created].tolist():
        pool.publish(page)
    return sources[created], pool.snapshots[pages[created]]
