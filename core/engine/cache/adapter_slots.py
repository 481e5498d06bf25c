"""Decides which LoRA adapter each of the device's slots holds. The runner copies the weights."""

from collections import Counter, OrderedDict

from core.engine.step import NO_ADAPTER_SLOT
from core.plan import LoRAPlan


class AdapterSlots:
    """The device's adapter slots, with LRU eviction. Adapters go by id, and id 0, the base model, takes no slot."""

    def __init__(self, lora: LoRAPlan | None) -> None:
        self.pinned = {each.id for each in lora.adapters if each.pinned} if lora else set()
        self._free = list(reversed(range(lora.slots if lora else 0)))
        self._slots: dict[int, int] = {}
        self._users: Counter[int] = Counter()
        self._evictable: OrderedDict[int, None] = OrderedDict()
        """The unpinned adapters that have a slot but no request, the least recently used first."""

    def has_room(self, adapter: int) -> bool:
        """Whether a request for this adapter could start now."""
        return not adapter or adapter in self._slots or bool(self._free or self._evictable)

    def acquire(self, adapter: int) -> int:
        """Return the adapter's slot, and keep it there until `release`. Call this only if it `has_room`."""
        if not adapter:
            return NO_ADAPTER_SLOT
        if adapter not in self._slots:
            self._slots[adapter] = self._free.pop() if self._free else self._evict()
        self._evictable.pop(adapter, None)
        self._users[adapter] += 1
        return self._slots[adapter]

    def release(self, adapter: int) -> None:
        if adapter:
            self._users[adapter] -= 1
            if not self._users[adapter]:
                del self._users[adapter]
                # An unloaded adapter stays pinned while its last requests run, so pins could fill every slot.
                if adapter not in self.pinned or (not self._free and self.pinned.issuperset(self._slots)):
                    self._evictable[adapter] = None

    def unload(self, adapter: int) -> None:
        """Make an adapter's slot the next to be reused, or evictable once a step in flight has finished with it."""
        self.pinned.discard(adapter)
        if adapter in self._slots and adapter not in self._users:
            self._evictable.pop(adapter, None)
            self._free.append(self._slots.pop(adapter))

    def _evict(self) -> int:
        return self._slots.pop(self._evictable.popitem(last=False)[0])
