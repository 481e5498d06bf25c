"""The sizes of the KV cache's pools, and of the rest of a device's memory."""

from bisect import bisect_right

from msgspec import Struct

from core.api import (
    AttentionNeed,
)


class SlidingPlan(Struct, frozen=True, kw_only=True):
    """The KV pool of the sliding-window (SWA) layers. They form the second KV group, with its own page table."""

    window: int
    bytes_per_token: int
    min_tokens: int
    """The most SWA tokens that one sequence holds: its window and one step's tokens, in whole pages."""
    ratio: float
    """The SWA pool's size in tokens, as a fraction of the first KV group's."""


class StatePlan(Struct, frozen=True, kw_only=True):
    """The pool of the recurrent layers' state. Running requests take one slot each, and snapshots take the rest."""

    slots: int
    """The number of slots, not counting the scratch slot."""
    bytes_per_slot: int
    """The bytes of one state in all layers, with the inputs that it keeps of draft tokens until they are accepted."""
    track_interval: int
    """The tokens between snapshots of a reply; 0 if no snapshots are taken, of prompts either."""
    alignment: int
    """Snapshots lie at multiples of this many tokens: the end of a page, and of one of the prefill kernel's chunks."""

    @property
    def size(self) -> int:
        """The pool's bytes, the scratch slot included."""
        return (self.slots + 1) * self.bytes_per_slot


class HostPlan(Struct, frozen=True, kw_only=True):
    """One rank's tier of the prefix cache in host memory, which has a pool for each cache group."""

    pages: int
    swa_pages: int
    state_slots: int
    size: int
    """The bytes of all the pools."""
    write_back: bool
    """Whether a prefix is written only when the device is about to evict it, instead of when its request ends."""
    staging_bytes: int
    """The size of each of the two buffers on the device through which copies pass."""


class KVCost(Struct, frozen=True, kw_only=True):
    """The memory cost of the KV cache. Sizes count tokens of the first KV group, whose layers keep every token."""

    page_size: int
    bytes_per_token: int
    """The bytes that one token takes in all layers of the first KV group."""
    sliding: SlidingPlan | None
    state: StatePlan | None = None
    """The recurrent layers' pool. It does not grow with the KV pools, so `size` and `tokens_within` leave it out."""
    host: HostPlan | None = None
    """The tier in host memory, if there is one. No size here counts it."""

    @property
    def state_bytes(self) -> int:
        return self.state.size if self.state else 0

    @property
    def groups(self) -> int:
        """The number of KV groups: 2 if sliding-window layers have their own pool, or else 1."""
        return 2 if self.sliding else 1

    def group_of(self, need: AttentionNeed) -> int:
        """Return the KV group of the layers with this need: 1 for the SWA pool, or else 0."""
        return 1 if self.sliding and need.window else 0

    def sliding_tokens(self, tokens: int) -> int:
        """Return the SWA pool's size in tokens, for a first KV group of `tokens`."""
        if not self.sliding:
            return 0
        by_ratio = int(tokens * self.sliding.ratio) // self.page_size * self.page_size
        return min(tokens, max(by_ratio, self.sliding.min_tokens))

    def group_pages(self, pages: int) -> tuple[int, ...]:
        """Return each KV group's number of pages, for a first group of `pages`."""
        return (pages, self.sliding_tokens(pages * self.page_size) // self.page_size)[: self.groups]

    def size(self, tokens: int) -> int:
        """Return the bytes that a KV cache of `tokens` takes, the SWA pool included."""
        sliding = self.sliding_tokens(tokens) * self.sliding.bytes_per_token if self.sliding else 0
        return tokens * self.bytes_per_token + sliding

    def tokens_within(self, size: float) -> int:
        """Return the most tokens that fit in `size` bytes: in whole pages, and few enough for int32 slots."""
        pools = range(self.page_size, 2**31 - self.page_size, self.page_size)
        return bisect_right(pools, size, key=self.size) * self.page_size


class KVPlan(KVCost, frozen=True, kw_only=True):
    """The KV cache's dtype, layout and capacity."""

    dtype: str
    layout: str
    """The KV layout of the target model's first layer. Layers of another attention variant have their own."""
    factories: dict[str, str]
    """The `module:attribute` that makes a KV cache, for each layout in use."""
    tokens: int
    """The pool's size in tokens. On a GPU it is an estimate, since free memory is measured after loading."""
    min_tokens: int
    """The tokens that one full-length sequence takes. If the pool is smaller, start-up fails."""
    max_tokens: int
    """The upper limit on the pool's size in tokens, however much memory is free."""


class MemoryPlan(Struct, frozen=True, kw_only=True):
    """The memory budget of one device, in bytes."""

    total: int
    weights: int
    """The weights of the target and the draft, and the slots of LoRA adapters."""
    reserve: int
    """The bytes set aside for activations, CUDA graphs, workspaces and the sampler."""
