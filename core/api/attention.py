"""The interfaces of attention backends and KV caches.

A sequence's position `p` is cached in page `page_table[row, p // page_size]`, at offset `p % page_size`;
that page times the page size, plus the offset, is its *slot*. Page 0 is the null page, which padding reads
and writes. A step's keys and values are in the cache before any backend runs, so a layer that reads another's
cache is like any other. Under a window, entries for pages that no query sees are stale, and may name any page.

Positions, slots, lengths and page tables are never written by the kernel just before a backend's, so a kernel under
programmatic dependent launch may read them before it waits.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, TypeVar

from core.api.context import BuildContext
from core.api.needs import AttentionNeed

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from torch import Tensor


@dataclass(frozen=True, slots=True)
class AttentionBatch:
    """The sequences of one phase of a step, as int32 tensors on the device."""

    page_table: Tensor
    """`[requests, pages]`, of every request; `rows` picks this batch's."""
    rows: Tensor
    lengths: Tensor
    """Of each sequence in the cache, this step's tokens included."""
    query_starts: Tensor
    """Sequence `i` has the queries from `query_starts[i]` to `query_starts[i + 1]`: its last positions.

    In the `verify` phase all sequences have equally many, though not as many in every call.
    """
    tree: Tensor | None = None
    """Only under `mask="tree"`, and not in every call: bool `[sequences, queries, span]`, contiguous.

    It says which of its sequence's last `span` positions a query sees; it sees all before those, and none after
    its own. None is causal.
    """


@dataclass(frozen=True, slots=True)
class HostBatch:
    """The host's view of an `AttentionBatch`. The arrays change after `plan` returns: copy what you keep."""

    page_table: NDArray[np.int32]
    rows: NDArray[np.int32]
    lengths: NDArray[np.int32]
    """Exact, unless the backend offers `device_lengths`: then they are upper bounds.

    Under speculation, such a backend is planned once for several runs, with the most queries of any.
    """
    query_starts: NDArray[np.int32]
    captured: bool
    """The step belongs to a CUDA graph: for each batch size, `run` must always use the same buffers."""


@dataclass(frozen=True, slots=True)
class QKTransform:
    """What is done to each query and key head before attention: an optional RMS norm, then rotation."""

    cos_sin: Tensor
    """Float32 `[positions, head_dim]`: cosines, then sines. Element `i` pairs with `i + head_dim / 2`."""
    norm_weights: tuple[Tensor, Tensor] | None
    """For queries and for keys. They may be float32 when the heads are not."""
    norm_eps: float
    norms_values: bool = False
    """Value heads are normed too, without weights. Only with `norm_weights`."""


@dataclass(frozen=True, slots=True)
class LatentTransform:
    """What MLA does before attention: an RMS norm of the latent, and rotation of the rotary parts."""

    cos_sin: Tensor
    """Float32 `[positions, rope_dim]`: cosines, then sines. Element `2 i` pairs with `2 i + 1`."""
    norm_weight: Tensor
    norm_eps: float


class KVCache(ABC):
    """One layer's storage, in some layout. An e4m3 cache holds values unscaled, saturated at 448."""

    @abstractmethod
    def move(self, sources: Tensor, destinations: Tensor) -> None:
        """Copy all that these int64 slots hold, reading before writing. It closes the gaps that a tree leaves."""


class GQACache(KVCache):
    @abstractmethod
    def write(self, qkv: Tensor, positions: Tensor, slots: Tensor, transform: QKTransform) -> Tensor:
        """Transform the joined projections `[tokens, q + k + v]`, and store the keys and values.

        Returns the queries, `[tokens, heads, head_dim]`. They may be a view of `qkv`, which is overwritten.
        """

    @abstractmethod
    def transform_queries(self, queries: Tensor, positions: Tensor, transform: QKTransform) -> Tensor:
        """As `write`, for a later layer that reads this cache and so has only `[tokens, q]`."""


class MLACache(KVCache):
    @abstractmethod
    def write(
        self, queries: Tensor, latents: Tensor, positions: Tensor, slots: Tensor, transform: LatentTransform
    ) -> None:
        """Transform and store `[tokens, latent_dim + rope_dim]`; rotate `[tokens, heads, head_dim]` in place."""


class PagedKVCache(GQACache):
    """Keys and values apart, each a contiguous `[pages, page_size, kv_heads, head_dim]`."""

    keys: Tensor
    values: Tensor


class LatentKVCache(MLACache):
    """A contiguous `[pages, page_size, latent_dim + rope_dim]`: the latent, then the rotary key."""

    latents: Tensor


Cache = TypeVar("Cache", bound=KVCache)


class PlannedKernel(ABC):
    """One instance serves one phase of every layer with the same need."""

    def __init__(self, need: AttentionNeed, context: BuildContext) -> None:
        self.need = need
        self.context = context

    @abstractmethod
    def plan(self, batch: HostBatch) -> None:
        """Do a step's host work, once for all layers and outside any graph, without waiting for the GPU."""


class AttentionKernel(PlannedKernel, Generic[Cache]):
    @abstractmethod
    def run(self, queries: Tensor, cache: Cache, batch: AttentionBatch, out: Tensor) -> None:
        """Attend causally. Both tensors are `[tokens, heads, head_dim]`; `queries` may be strided by token."""


class MLAKernel(PlannedKernel, Generic[Cache]):
    @abstractmethod
    def run(self, queries: Tensor, cache: Cache, w_k: Tensor, w_v: Tensor, batch: AttentionBatch, out: Tensor) -> None:
        """Attend over a latent cache, by absorbing or by expanding, as the backend prefers.

        `queries` is `[tokens, heads, head_dim]` with its rotary part last, `w_k` is
        `[heads, head_dim - rope_dim, latent_dim]`, `w_v` is `[heads, value_dim, latent_dim]`, and `out` is
        `[tokens, heads, value_dim]`. `queries` may be strided by token, and the two matrices by head.
        """
