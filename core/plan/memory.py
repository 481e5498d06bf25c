"""The sizes of the KV cache's pools, and of the rest of a device's memory."""

from bisect import bisect_right

from msgspec import Struct

from core.api import (
    AttentionNeed,
)


class SlidingPlan(Struct, frozen=True, kw_only=True):
    """The second group of layers, with a page table and a pool of its own: those that see only a window."""

    window: int
    bytes_per_token: int
    min_tokens: int
    """The most that one sequence holds: its window and one step's tokens, in whole pages."""
    ratio: float
    """Of its pool's size to the first group's."""


class KVCost(Struct, frozen=True, kw_only=True):
    """What a pool takes in memory. Its size is counted in tokens of the first group, whose layers keep them all."""

    page_size: int
    bytes_per_token: int
    """Of the first group."""
    sliding: SlidingPlan | None

    @property
    def groups(self) -> int:
        return 2 if self.sliding else 1

    def group_of(self, need: AttentionNeed) -> int:
        return 1 if self.sliding and need.window else 0

    def sliding_tokens(self, tokens: int) -> int:
        if not self.sliding:
            return 0
        share = int(tokens * self.sliding.ratio) // self.page_size * self.page_size
        return min(tokens, max(share, self.sliding.min_tokens))

    def group_pages(self, pages: int) -> tuple[int, ...]:
        return (pages, self.sliding_tokens(pages * self.page_size) // self.page_size)[: self.groups]

    def size(self, tokens: int) -> int:
        sliding = self.sliding_tokens(tokens) * self.sliding.bytes_per_token if self.sliding else 0
        return tokens * self.bytes_per_token + sliding

    def tokens_within(self, size: float) -> int:
        """In whole pages, and few enough for int32 slots."""
        pools = range(self.page_size, 2**31 - self.page_size, self.page_size)
        return bisect_right(pools, size, key=self.size) * self.page_size


class KVPlan(KVCost, frozen=True, kw_only=True):
    dtype: str
    layout: str
    """The target's. A draft of another kind of attention has its own."""
    factories: dict[str, str]
    """By layout."""
    tokens: int
    """An estimate on a GPU, where free memory is measured after loading."""
    min_tokens: int
    """What one full-length sequence takes. With less, start-up fails."""
    max_tokens: int
    """The pool is never larger, however much memory is free."""


class MemoryPlan(Struct, frozen=True, kw_only=True):
    """Bytes on one device."""

    total: int
    weights: int
    reserve: int
    """For activations, graphs, workspaces and the sampler."""
