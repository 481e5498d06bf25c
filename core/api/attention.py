"""The interfaces of attention kernels and KV caches.

Position `p` of the request with index `r` is cached in page `page_table[r, p // page_size]`, at offset `p % page_size`.
Its *slot* is `page * page_size + offset`. Page 0 is the null page, which padding tokens read and write. With a sliding
window, page table entries for pages that no query can see are stale, and may name any page.

A step's keys and values are written to the cache before the attention kernel runs, so a layer that shares another
layer's KV cache needs no special handling.

Positions, slots, lengths and page tables are never written by the GPU kernel launched just before a backend's. A kernel
that uses programmatic dependent launch (PDL) may therefore read them before it waits.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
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
    """Attention metadata for the sequences in one phase of a step, as tensors on the device (int32, except `tree`)."""

    page_table: Tensor
    """The page table of all requests, `[requests, pages]`. Index it with `rows` to get this batch's sequences."""
    rows: Tensor
    """The request index of each sequence, which is its row in `page_table`."""
    lengths: Tensor
    """The KV length of each sequence, including this step's tokens."""
    query_starts: Tensor
    """Cumulative query lengths (`cu_seqlens_q`), `[sequences + 1]`.

    Sequence `i` owns the queries from `query_starts[i]` to `query_starts[i + 1]`, which are its last positions. In the
    `verify` phase all sequences have the same number of queries, but that number may differ between calls.
    """
    tree: Tensor | None = None
    """The tree attention mask, a contiguous bool `[sequences, queries, span]`, or None for causal attention.

    The mask says which of the sequence's last `span` positions each query sees. A query sees every position before
    those, and none after its own. Only a kernel whose need has `mask="tree"` gets a mask, and not in every call.
    """
    lookahead: Tensor | None = None
    """How many positions after its own each query also sees, `[queries]`, or None if no query sees any.

    They are all among the same sequence's queries, and a window does not limit them. A kernel whose need is not
    `bidirectional` ignores this field.
    """


@dataclass(frozen=True, slots=True)
class HostBatch:
    """The CPU copy of an `AttentionBatch`, as NumPy arrays, which core passes to `PlannedKernel.plan`.

    Core overwrites the arrays after `plan` returns, so copy anything that you keep.
    """

    page_table: NDArray[np.int32]
    """The page table of all requests, `[requests, pages]`. Index it with `rows` to get this batch's sequences."""
    rows: NDArray[np.int32]
    """The request index of each sequence, which is its row in `page_table`."""
    lengths: NDArray[np.int32]
    """The KV length of each sequence, including this step's tokens.

    The lengths are exact, unless the offer has `graph="device_lengths"`: then they are upper bounds. With speculative
    decoding, such a kernel is planned once for several calls of `run`, with the largest query count of any of them.
    """
    query_starts: NDArray[np.int32]
    """Cumulative query lengths: sequence `i` owns the queries from `query_starts[i]` to `query_starts[i + 1]`."""
    captured: bool
    """Whether the step runs in a CUDA graph. If so, `run` must always use the same buffers for each batch size."""
    lookahead: NDArray[np.int32] | None = None
    """How many positions after its own each query also sees. See `AttentionBatch.lookahead`."""


@dataclass(frozen=True, slots=True)
class KVScales:
    """A layer's calibrated scales for an FP8 cache, which holds each key and value divided by its scale."""

    keys: float = 1.0
    """The checkpoint's `k_scale`."""
    values: float = 1.0
    """The checkpoint's `v_scale`."""

    def divide(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Return keys and values as the cache is to hold them. A scale of 1 costs nothing."""
        return keys if self.keys == 1 else keys / self.keys, values if self.values == 1 else values / self.values


@dataclass(frozen=True, slots=True)
class LayerParameters:
    """What a GQA kernel needs of one layer, since it serves many. Core passes these to `AttentionKernel.run_with`."""

    sinks: Tensor | None = None
    """Each head's sink, float32 `[heads]`: a logit that joins every softmax as it is, and whose value is zero."""
    kv_scales: KVScales = KVScales()
    """The factors that restore the cached keys and values."""


@dataclass(frozen=True, slots=True)
class QKTransform:
    """The transform applied to each query and key head before attention: an optional RMSNorm (QK norm), then RoPE."""

    cos_sin: Tensor
    """The RoPE table, float32 `[positions, head_dim]`: cosines, then sines.

    The rotation is NeoX-style: element `i` pairs with element `i + head_dim / 2`. If the need's `rope` is `partial`,
    read `rotary_dim` for `head_dim` here: the rest of the head gets the norm, but no rotation.
    """
    norm_weights: tuple[Tensor, Tensor] | None
    """The RMSNorm weights for queries and for keys, or None for no norm. They may be float32 when the heads are not."""
    norm_eps: float
    """The epsilon of the RMSNorm."""
    norms_values: bool = False
    """Whether value heads also get an RMSNorm, which has no weights. True only if `norm_weights` is set."""
    kv_scales: KVScales = KVScales()
    """What `GQACache.write` divides keys and values by, last of all. Core sets it, if the need is `kv_scaled`."""

    def apply(self, heads: Tensor, positions: Tensor, kv_heads: int) -> tuple[Tensor, Tensor, Tensor]:
        """Transform `[tokens, query + key + value heads, head_dim]` in place, in plain PyTorch.

        Returns the queries, keys and values, as views of `heads`. With 0 `kv_heads`, it holds only queries. It does not
        apply the KV scales.
        """
        from torch import cat
        from torch.nn.functional import rms_norm

        _, count, dim = heads.shape
        q, k, v = heads.split([count - 2 * kv_heads, kv_heads, kv_heads], dim=1)
        if self.norm_weights:
            for part, weight in zip((q, k), self.norm_weights, strict=True):
                part.copy_(rms_norm(part.to(weight.dtype), [dim], weight, self.norm_eps))
        if self.norms_values:
            v.copy_(rms_norm(v, [dim], eps=self.norm_eps))
        cos, sin = self.cos_sin.index_select(0, positions)[:, None].chunk(2, dim=-1)
        rotated = heads[:, : count - kv_heads, : self.cos_sin.shape[1]]
        first, second = rotated.chunk(2, dim=-1)
        rotated.copy_(cat([first * cos - second * sin, second * cos + first * sin], dim=-1))
        return q, k, v


@dataclass(frozen=True, slots=True)
class LatentTransform:
    """The transform that MLA applies before attention: an RMSNorm of the KV latent, and RoPE on the rotary parts."""

    cos_sin: Tensor
    """The RoPE table, float32 `[positions, rope_dim]`: cosines, then sines.

    The rotation is interleaved (GPT-J style): element `2 i` pairs with element `2 i + 1`.
    """
    norm_weight: Tensor
    """The weight of the latent's RMSNorm, `[latent_dim]`."""
    norm_eps: float
    """The epsilon of the latent's RMSNorm."""


@dataclass(frozen=True, slots=True)
class KVBuffer:
    """One of the tensors in which a cache keeps its pages, for copying them to host memory or to another worker."""

    name: str
    """The buffer's name, which is unique within its cache."""
    tensor: Tensor
    """A contiguous view of the cache's own memory, `[pages, ...]`, in any dtype. It may have no elements."""
    head_axis: int | None = None
    """The axis of `tensor` along which TP ranks divide the KV heads, or None if every rank holds the same values."""


class KVCache(ABC):
    """One layer's KV cache. The factory of a `KVLayout` creates it, and its subclass defines the memory layout.

    An FP8 (e4m3) cache stores values saturated at ±448, and without a scale unless the need is `kv_scaled`.
    """

    @abstractmethod
    def move(self, sources: Tensor, destinations: Tensor) -> None:
        """Copy the contents of the slots `sources` to the slots `destinations`, both int64.

        The two may overlap, so read every source before writing. After verifying a tree of draft tokens, core calls
        this to make the accepted tokens contiguous.
        """

    def buffers(self) -> Sequence[KVBuffer]:
        """Return the tensors that hold the pages. Implement this if the layout declares `has_buffers`.

        Copying row `p` of each to row `q` of another cache for the same need must make its page `q` equal to page `p`.
        """
        raise NotImplementedError(f"{type(self).__name__} has no buffers method, which has_buffers requires")


class GQACache(KVCache):
    """The KV cache interface for multi-head and grouped-query attention (`variant="gqa"`)."""

    @abstractmethod
    def write(self, qkv: Tensor, positions: Tensor, slots: Tensor, transform: QKTransform) -> Tensor:
        """Apply QK norm and RoPE to the fused QKV projection, and store the keys and values in `slots`.

        `qkv` is `[tokens, q + k + v]`, and may be overwritten. With partial RoPE, it may have any stride between
        tokens. Returns the transformed queries, `[tokens, heads, head_dim]`, which may be a view of `qkv`.

        Use `positions` only as rows of `transform.cos_sin`. Under M-RoPE they are not positions in the sequence, and
        the table may differ from one step to the next.
        """

    @abstractmethod
    def transform_queries(self, queries: Tensor, positions: Tensor, transform: QKTransform) -> Tensor:
        """Apply QK norm and RoPE to queries alone, `[tokens, q]`, and return them as `[tokens, heads, head_dim]`.

        A later layer that shares this KV cache calls this instead of `write`, because it has no keys or values.
        """

    def write_kv(self, kv: Tensor, positions: Tensor, slots: Tensor, transform: QKTransform, q_width: int) -> None:
        """Like `write`, for keys and values that have no queries, as a block draft's context has none.

        `kv` is `[tokens, k + v]` with any stride between tokens, and may be overwritten. The default calls `write` with
        `q_width` features of zeros as the queries.
        """
        from torch.nn.functional import pad

        self.write(pad(kv, (q_width, 0)), positions, slots, transform)

    def store(self, keys: Tensor, values: Tensor, slots: Tensor) -> None:
        """Store keys and values in `slots` as they are. Implement this if the layout offers `rope="none"`.

        Both are `[tokens, kv_heads, head_dim]`, and must not be modified. Each may have any stride between tokens and
        between heads.
        """
        raise NotImplementedError(f"{type(self).__name__} has no store method, which rope='none' requires")


class MLACache(KVCache):
    """The KV cache interface for multi-head latent attention (`variant="mla"`)."""

    @abstractmethod
    def write(
        self, queries: Tensor, latents: Tensor, positions: Tensor, slots: Tensor, transform: LatentTransform
    ) -> None:
        """Apply `transform` to `latents` and store them in `slots`, and apply RoPE to `queries` in place.

        `latents` is `[tokens, latent_dim + rope_dim]`, and `queries` is `[tokens, heads, head_dim]`.
        """


class PagedKVCache(GQACache):
    """The cache of the built-in `PAGED` layout, as attention kernels see it: separate key and value tensors."""

    keys: Tensor
    """The cached keys, a contiguous `[pages, page_size, kv_heads, head_dim]`."""
    values: Tensor
    """The cached values, a contiguous `[pages, page_size, kv_heads, head_dim]`."""


class LatentKVCache(MLACache):
    """The cache of the built-in `LATENT` layout, as MLA kernels see it: one compressed KV vector per token."""

    latents: Tensor
    """A contiguous `[pages, page_size, latent_dim + rope_dim]`: each token's KV latent, then its rotary key."""


Cache = TypeVar("Cache", bound=KVCache)
"""The type of `KVCache` that an attention kernel reads."""


class PlannedKernel(ABC):
    """The base class of all attention kernels: `plan` runs once per step on the host, then `run` once per layer.

    One instance serves one phase of every layer that has the same need.
    """

    def __init__(self, need: AttentionNeed, context: BuildContext) -> None:
        self.need = need
        """The attention shape, phase and cache format that this kernel was built for."""
        self.context = context
        """The device, dtype and batch limits that this kernel was built for."""

    @abstractmethod
    def plan(self, batch: HostBatch) -> None:
        """Prepare a step's attention metadata on the host.

        Core calls this once for all layers, outside any CUDA graph. It must not synchronize with the GPU.
        """


class AttentionKernel(PlannedKernel, Generic[Cache]):
    """The kernel that a backend implements for multi-head and grouped-query attention (`variant="gqa"`)."""

    @abstractmethod
    def run(self, queries: Tensor, cache: Cache, batch: AttentionBatch, out: Tensor) -> None:
        """Compute one layer's causal attention over `cache`, and write the result to `out`.

        `queries` and `out` are both `[tokens, heads, head_dim]`. `queries` may have any stride between tokens.
        """

    def run_with(
        self, queries: Tensor, cache: Cache, batch: AttentionBatch, out: Tensor, layer: LayerParameters
    ) -> None:
        """Like `run`, with the layer's sinks and KV scales. Implement this if you offer `sinks` or `kv_scaled`."""
        raise NotImplementedError(f"{type(self).__name__} has no run_with method, which sinks and KV scales require")


class MLAKernel(PlannedKernel, Generic[Cache]):
    """The kernel that a backend implements for multi-head latent attention (`variant="mla"`)."""

    @abstractmethod
    def run(self, queries: Tensor, cache: Cache, w_k: Tensor, w_v: Tensor, batch: AttentionBatch, out: Tensor) -> None:
        """Compute one layer's causal attention over a latent cache, and write the result to `out`.

        The backend may absorb the up-projections `w_k` and `w_v` into the queries and the output, or use them to expand
        the latents into keys and values.

        - `queries`: `[tokens, heads, head_dim]`, with the rotary part last. It may have any stride between tokens.
        - `w_k`: `[heads, head_dim - rope_dim, latent_dim]`. It may have any stride between heads.
        - `w_v`: `[heads, value_dim, latent_dim]`. It may have any stride between heads.
        - `out`: `[tokens, heads, value_dim]`.
        """
