"""The interfaces of DeepSeek-V4's attention, which spans a sliding window and compressed entries of earlier tokens.

One vector of `head_dim` values is both the key and the value of all heads. RoPE turns adjacent pairs of a vector's
*last* `rope_dim` values, and is undone on the output, at the query's position. One softmax covers:

- the last `window` tokens;
- with a `compress_ratio`, an *entry* for each group of that many tokens that is complete at the query's position;
- the head's sink, a logit that has no value.

With an indexer, a query sees only the `index_topk` entries that score highest, and among equal scores the earlier. An
entry's score is the sum over the indexer's heads of `weight * relu(query . key)`. Its index key comes from a second
compressor.

A layer has two caches. Its `WindowCache` belongs to the sliding-window cache group, and keeps each token's key together
with its compressor inputs, so a group's unfinished tail is ordinary paged state: whatever restores the window restores
it too. Its `EntryCache` belongs to the full cache group. An entry lies in the page of its group's *last* token, so that
a page depends on no later token, and it is overwritten whenever that position is computed again.
"""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, TypeVar

from core.api.attention import AttentionBatch, KVCache, PlannedKernel

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, slots=True)
class Compressor:
    """The weights that turn a group of tokens into one vector: `rms_norm(sum(softmax(gates + bias) * values))`.

    The softmax runs over the tokens, for each channel. The result is rotated at the group's first position.

    In a layer with an indexer, groups overlap. Each token's values and gates are then twice as wide as the result,
    which pools the first halves of the previous group's tokens and the second halves of its own.
    """

    bias: Tensor
    """What each position in a group adds to its gates, a contiguous float32 `[compress_ratio, width of the gates]`."""
    norm_weight: Tensor
    """The weight of the result's RMSNorm, in float32."""
    norm_eps: float
    """The epsilon of the result's RMSNorm."""


@dataclass(frozen=True, slots=True)
class CompressedTransform:
    """All the weights of a compressed attention layer but its projections."""

    cos_sin: Tensor
    """The RoPE table, float32 `[positions, rope_dim]`: cosines, then sines.

    Draft tokens may lie past its end. Rotate those by its last row.
    """
    norm_weight: Tensor
    """The weight of the RMSNorm of each token's key, float32 `[head_dim]`."""
    norm_eps: float
    """The epsilon of that RMSNorm, and of the one without weights that each query head gets."""
    sinks: Tensor
    """Each head's sink logit, float32 `[heads]`. The softmax scale does not apply to it."""
    compressor: Compressor | None = None
    """Makes the entries, if the layer has a `compress_ratio`."""
    index_compressor: Compressor | None = None
    """Makes the entries' index keys, if the layer has an indexer."""


@dataclass(frozen=True, slots=True)
class CompressedBatch:
    """The sequences in one phase of a step, with the page tables of both of a layer's caches."""

    sequences: AttentionBatch
    """The sequences, with the `WindowCache`'s page table, which is valid as far back as `AttentionNeed.retention`."""
    entry_table: Tensor
    """The `EntryCache`'s page table, which has the same shape and strides."""


@dataclass(frozen=True, slots=True)
class CompressedQueries:
    """A step's queries as they leave their projections, before any norm or RoPE. They must not be modified.

    Each tensor may have any stride between tokens.
    """

    heads: Tensor
    """The attention's queries, `[tokens, heads, head_dim]`."""
    index_heads: Tensor | None = None
    """The indexer's queries, `[tokens, index_heads, index_dim]`. They get RoPE, but no norm."""
    index_weights: Tensor | None = None
    """The weight of each indexer head in a score, `[tokens, index_heads]`. Weights may be negative."""


class WindowCache(KVCache):
    """The cache of a compressed layer's recent tokens. A layout's factory makes it for a need that has a `window`."""

    @abstractmethod
    def write(
        self, kv: Tensor, tails: Tensor | None, positions: Tensor, slots: Tensor, transform: CompressedTransform
    ) -> None:
        """Store `kv`, `[tokens, head_dim]`, in `slots` after its norm and RoPE, and store `tails` as they are.

        `tails` is `[tokens, tail_dim]`: the compressor's values and gates, then those of the indexer's compressor. It
        is None without a `compress_ratio`. Both may have any stride between tokens, and must not be modified.
        """


Window = TypeVar("Window", bound=WindowCache)
"""The type of `WindowCache` that a kernel or an `EntryCache` reads."""


class EntryCache(KVCache, Generic[Window]):
    """The cache of a layer's entries and index keys. A layout's factory makes it for `AttentionNeed.of_entries`.

    `move` takes the slots of tokens, as for any cache, but only ever whole pages of them.
    """

    @abstractmethod
    def compress(self, window: Window, batch: CompressedBatch, tokens: int, transform: CompressedTransform) -> None:
        """Store the entry of each group that one of the batch's `tokens` queries completes, from the window's tails.

        It may be captured in a CUDA graph whenever the attention kernel may.
        """


Entries = TypeVar("Entries")
"""The type of `EntryCache` that a kernel reads."""


class CompressedKernel(PlannedKernel, Generic[Window, Entries]):
    """The kernel that a backend implements for `variant="compressed"`, including the indexer's top-k.

    The `HostBatch` that `plan` gets has the page table of the `WindowCache`.
    """

    @abstractmethod
    def run(
        self,
        queries: CompressedQueries,
        window: Window,
        entries: Entries | None,
        transform: CompressedTransform,
        batch: CompressedBatch,
        out: Tensor,
    ) -> None:
        """Compute one layer's attention, and write it to `out`, a contiguous `[tokens, heads, head_dim]`.

        Both caches already hold this step's tokens. `entries` is None without a `compress_ratio`.
        """
