"""The prefix cache's tier in host memory: which prefixes are written to it, and which are loaded back.

The tier has a radix tree and pools of its own, of the same classes as the device's. Both trees change as soon as a copy
is planned, and nothing stays locked while it runs: `CopyQueue` orders the copy against the steps. So no decision here
depends on how long a copy takes, and all ranks make the same ones.
"""

import numpy as np

from core.engine.cache.copy_queue import CopyQueue
from core.engine.cache.free_list import NULL_PAGE
from core.engine.cache.manager import Prefix
from core.engine.cache.prefix_cache import Node
from core.engine.cache.tier import Rows, Selection, Tier, copy_prefix
from core.engine.step import NO_INTS, NULL_SLOT, HostCopy, Ints
from core.plan import HostPlan, KVCost

BRIEF_LOAD_BYTES = 64 * 2**20
"""A load up to this size takes a millisecond or two, so the next step waits for it, and not the request."""
_WRITTEN_AHEAD = 1 / 8
"""The share of each device pool, next in line for eviction, that write-back keeps copied to the host."""
_STEPS_BETWEEN_SCANS = 8


class HostTier:
    """Writes the prefixes of ended requests to host memory, and loads them back for waiting requests."""

    def __init__(self, kv: KVCost, plan: HostPlan, device: Tier) -> None:
        self.copies = CopyQueue(dict(device.uses()))
        self.written_tokens = self.loaded_tokens = 0
        self._device, self._host = device, Tier.on_host(kv, plan)
        self._page_size = kv.page_size
        self._row_bytes = {
            "full": kv.bytes_per_token * kv.page_size,
            "sliding": kv.sliding.bytes_per_token * kv.page_size if kv.sliding else 0,
            "state": kv.state.bytes_per_slot if kv.state else 0,
        }
        self._unwritten = np.full(device.pages.pages + 1, None, object) if plan.write_back else None
        """Under write-back, the node that ends the prefix to write when each device page nears eviction, if any."""
        self._steps = 0

    @property
    def used_tokens(self) -> int:
        return (self._host.pages.pages - self._host.pages.free.count) * self._page_size

    def note_released(self, node: Node) -> None:
        """Write the prefix that an ended request has left on the device: now, or under write-back before it goes."""
        if self._unwritten is None:
            self._write(node)
        else:
            self._unwritten[node.prefix_pages()] = node

    def note_step(self) -> None:
        """Keep write-back ahead of the pages that decoding evicts."""
        self._steps += 1
        if self._steps % _STEPS_BETWEEN_SCANS == 0:
            self.write_ahead(0)

    def write_ahead(self, pages: int) -> None:
        """Under write-back, write the prefixes that will be near eviction once a request has taken `pages` pages."""
        if self._unwritten is None:
            return
        device = self._device
        threatened = [device.pages.next_evicted(pages + int(_WRITTEN_AHEAD * device.pages.pages))]
        if device.windows:
            threatened.append(device.windows.next_evicted(pages + int(_WRITTEN_AHEAD * device.windows.pages)))
        if device.states:  # A prompt takes a slot, and about two more for snapshots that are no guesses.
            threatened.append(device.states.next_evicted(3 + int(_WRITTEN_AHEAD * device.states.slots)))
        oldest = np.concatenate(threatened)
        for node in filter(None, dict.fromkeys(self._unwritten[oldest].tolist())):
            self._write(node)
            self._unwritten[node.prefix_pages()] = None
        self._unwritten[oldest] = None

    def load(self, prefix: Prefix) -> int:
        """Load what lengthens the hit of a request that fits on the device. Returns how many tokens the hit gains."""
        stored = self._host.pages.find(prefix.keys, prefix.salt)
        if len(stored) <= prefix.hit:
            return 0
        count = max(len(stored), len(prefix.matched))
        stored, matched = (np.pad(each, (0, count - len(each))) for each in (stored, prefix.matched))
        if (hit := self._longest_hit(stored, matched)) <= prefix.hit:
            return 0
        window = NO_INTS
        if windows := self._device.windows:
            window = np.arange(int(windows.window_start(np.array(hit * self._page_size))), hit, dtype=np.int32)
            if len(window) > windows.available:
                return 0
        keys, last = prefix.keys[: hit * self._page_size], np.array([hit - 1], np.int32)
        if not (
            rows := copy_prefix(self._host, self._device, Selection(prefix.salt, keys, stored[:hit], window, last))
        ):
            return 0
        size = sum(len(sources) * self._row_bytes[group] for group, (sources, _) in rows.items())
        self.copies.add(_as_copy(rows, to_host=False), delays_admission=size > BRIEF_LOAD_BYTES)
        self.loaded_tokens += (gained := (hit - prefix.hit) * self._page_size)
        return gained

    def invalidate(self, node: Node) -> None:
        """Make sure that nothing which shares a page with this prefix of the device's tree is ever loaded."""
        if (salt := node.tree_salt()) is not None:
            lock, _ = self._host.pages.lock_prefix(node.prefix_keys()[: self._page_size], salt)
            self._host.pages.invalidate(lock)
            self._host.pages.unlock(lock)

    def flush(self) -> None:
        self._host.pages.flush()
        self.copies.cancel_writes()
        if self._unwritten is not None:
            self._unwritten[:] = None

    def _write(self, node: Node) -> None:
        """Copy what the host lacks of a prefix. Snapshots that are mere guesses would cost more than all its KV."""
        if (salt := node.tree_salt()) is None or not len(pages := node.prefix_pages()):
            return
        device, windows, snapshots = self._device, NO_INTS, NO_INTS
        if device.windows:
            windows = np.flatnonzero(device.windows.pages_of(pages)).astype(np.int32)
        if device.states:
            snapshots = device.states.protected_among(pages)
        if rows := copy_prefix(device, self._host, Selection(salt, node.prefix_keys(), pages, windows, snapshots)):
            self.copies.add(_as_copy(rows, to_host=True))
            self.written_tokens += len(rows["full"][0]) * self._page_size if "full" in rows else 0

    def _longest_hit(self, stored: Ints, matched: Ints) -> int:
        """Return the most pages after which every cache group can continue, from what either tier has."""
        host, device = self._host, self._device
        resumable = np.ones(len(stored) + 1, np.bool_)
        if host.windows and device.windows:
            in_either = (host.windows.pages_of(stored) != NULL_PAGE) | (device.windows.pages_of(matched) != NULL_PAGE)
            resumable &= device.windows.whole_windows(in_either)
        if host.states and device.states:
            resumable[1:] &= (host.states.snapshots[stored] != NULL_SLOT) | (
                device.states.snapshots[matched] != NULL_SLOT
            )
        return int(np.flatnonzero(resumable)[-1])


def _as_copy(rows: Rows, to_host: bool) -> HostCopy:
    sources, destinations = ({group: pair[side].copy() for group, pair in rows.items()} for side in (0, 1))
    return HostCopy(True, sources, destinations) if to_host else HostCopy(False, destinations, sources)
