"""Reference GQA and MLA attention, on `scaled_dot_product_attention`."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from core.api import (
    AttentionBatch,
    AttentionKernel,
    AttentionNeed,
    BuildContext,
    HostBatch,
    LatentKVCache,
    LayerParameters,
    MLAKernel,
    PagedKVCache,
    PlannedKernel,
)


@dataclass(frozen=True, slots=True)
class _Group:
    """Consecutive sequences that are attended in one call, with their keys padded to the longest."""

    sequences: slice
    tokens: slice
    slots: Tensor
    """The KV cache slot of each key, `[sequences, keys]`."""
    visible: Tensor
    """The attention mask, `[sequences, 1, queries, keys]`."""
    sees_all: bool = False
    """Whether the mask hides nothing, as in an encoder. Attention is faster without one."""


def make_kernel(need: AttentionNeed, context: BuildContext) -> "TorchAttention | TorchMLA":
    return (TorchAttention if need.variant == "gqa" else TorchMLA)(need, context)


class _Grouped(PlannedKernel):
    """The base of both kernels. It splits a batch into groups of similar sequences, and gathers their keys.

    To be batch-invariant, it makes each query a group of its own, as if that query alone were being decoded.
    """

    def __init__(self, need: AttentionNeed, context: BuildContext) -> None:
        super().__init__(need, context)
        self._groups: list[_Group] = []

    def plan(self, batch: HostBatch) -> None:
        if self.need.batch_invariant:
            batch = _as_decode(batch)
            self._groups = [self._group(batch, query, query + 1) for query in range(len(batch.rows))]
        else:
            self._groups = [self._group(batch, first, last) for first, last in _similar_runs(batch)]

    def _groups_of(self, batch: AttentionBatch) -> Iterator[_Group]:
        """Yield the planned groups, with the batch's tree mask applied if it has one."""
        for group in self._groups:
            if batch.tree is None:
                yield group
                continue
            tree, keys = batch.tree[group.sequences], torch.arange(group.slots.shape[1], device=group.slots.device)
            nodes = (keys - (batch.lengths[group.sequences, None] - tree.shape[2]))[:, None]
            seen = (nodes < 0) | tree.take_along_dim(nodes.clamp(0, tree.shape[2] - 1), dim=2)
            yield replace(group, visible=group.visible & seen[:, None], sees_all=False)

    def _attend(self, group: _Group, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Attend `[tokens, heads, dim]` queries to keys and values of shape `[sequences, keys, kv_heads, dim]`."""
        if self.need.batch_invariant:
            queries = queries.clone()  # BLAS libraries choose their kernels by alignment too.
        attended = scaled_dot_product_attention(
            queries.reshape(len(keys), -1, *queries.shape[1:]).transpose(1, 2),
            keys.transpose(1, 2),
            values.transpose(1, 2),
            attn_mask=None if group.sees_all else group.visible,
            scale=self.need.scale,
            enable_gqa=True,
        )
        return attended.transpose(1, 2).flatten(0, 1)

    def _gather(self, pool: Tensor, group: _Group) -> Tensor:
        gathered = pool.flatten(0, 1).index_select(0, group.slots.flatten())
        return gathered.view(*group.slots.shape, *pool.shape[2:]).to(self.context.dtype)

    def _group(self, batch: HostBatch, first: int, last: int) -> _Group:
        page_size, lengths = self.need.page_size, batch.lengths[first:last, None]
        tokens = slice(int(batch.query_starts[first]), int(batch.query_starts[last]))
        queries = (tokens.stop - tokens.start) // (last - first)
        oldest = np.maximum(lengths - queries + 1 - self.need.window, 0) if self.need.window else 0 * lengths
        key_positions = oldest + np.arange((lengths - oldest).max())
        # Pad with the sequence's own last key: a NaN from another request would propagate even if masked.
        own = np.minimum(key_positions, lengths - 1)
        slots = batch.page_table[batch.rows[first:last, None], own // page_size] * page_size + own % page_size
        distances = (lengths - queries + np.arange(queries))[:, None, :, None] - key_positions[:, None, None]
        if self.need.mask == "block":
            distances = np.where((key_positions < lengths)[:, None, None], np.abs(distances), -1)
        ahead = np.zeros(tokens.stop - tokens.start, np.int32)
        if self.need.bidirectional and batch.lookahead is not None:
            ahead = batch.lookahead[tokens]
        visible = (distances >= -ahead.reshape(-1, 1, queries, 1)) & (distances < (self.need.window or lengths.max()))
        keys, mask = (torch.from_numpy(each).to(self.context.device, non_blocking=True) for each in (slots, visible))
        return _Group(slice(first, last), tokens, keys, mask, sees_all=bool(visible.all()))


class TorchAttention(_Grouped, AttentionKernel[PagedKVCache]):
    """Reference multi-head and grouped-query attention over the `paged` layout."""

    def run(self, queries: Tensor, cache: PagedKVCache, batch: AttentionBatch, out: Tensor) -> None:
        for group in self._groups_of(batch):
            keys, values = self._gather(cache.keys, group), self._gather(cache.values, group)
            out[group.tokens] = self._attend(group, queries[group.tokens], keys, values)

    def run_with(
        self, queries: Tensor, cache: PagedKVCache, batch: AttentionBatch, out: Tensor, layer: LayerParameters
    ) -> None:
        for group in self._groups_of(batch):
            keys = self._gather(cache.keys, group) * layer.kv_scales.keys
            values = self._gather(cache.values, group) * layer.kv_scales.values
            attend = self._attend if layer.sinks is None else partial(self._attend_with_sinks, layer.sinks)
            out[group.tokens] = attend(group, queries[group.tokens], keys, values)

    def _attend_with_sinks(self, sinks: Tensor, group: _Group, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Attend with one more key, whose value is zero. It alone reads one more dimension, in which the sink is."""
        queries, keys, values = (
            pad(queries.float(), (0, 1)),
            *(pad(x.float(), (0, 1, 0, 0, 0, 1)) for x in (keys, values)),
        )
        queries[..., -1], keys[:, -1, :, -1] = sinks / self.need.scale, 1
        widened = replace(group, visible=pad(group.visible, (0, 1), value=True))
        return self._attend(widened, queries, keys, values)[..., :-1].to(self.context.dtype)


class TorchMLA(_Grouped, MLAKernel[LatentKVCache]):
    """Reference MLA. Prefill expands the latents, as many queries share that cost; other phases absorb the weights."""

    def run(
        self, queries: Tensor, cache: LatentKVCache, w_k: Tensor, w_v: Tensor, batch: AttentionBatch, out: Tensor
    ) -> None:
        attend = self._expanded if self.need.phase == "prefill" and not self.need.batch_invariant else self._absorbed
        for group in self._groups_of(batch):
            out[group.tokens] = attend(group, queries[group.tokens], self._gather(cache.latents, group), w_k, w_v)

    def _expanded(self, group: _Group, queries: Tensor, cached: Tensor, w_k: Tensor, w_v: Tensor) -> Tensor:
        latents, rotary = cached[..., : self.need.latent_dim], cached[..., None, self.need.latent_dim :]
        plain, values = (torch.einsum("skl,hdl->skhd", latents, matrix) for matrix in (w_k, w_v))
        keys = torch.cat([plain, rotary.expand(-1, -1, self.need.heads, -1)], dim=-1)
        return self._attend(group, queries, keys, values)

    def _absorbed(self, group: _Group, queries: Tensor, cached: Tensor, w_k: Tensor, w_v: Tensor) -> Tensor:
        plain, rotary = queries[..., : -self.need.rope_dim], queries[..., -self.need.rope_dim :]
        absorbed = torch.cat([torch.einsum("thd,hdl->thl", plain, w_k), rotary], dim=-1)
        attended = self._attend(group, absorbed, cached[:, :, None], cached[:, :, None])
        return torch.einsum("thl,hdl->thd", attended[..., : self.need.latent_dim], w_v)


def _as_decode(batch: HostBatch) -> HostBatch:
    """Return the batch in which each query is a sequence of its own, which ends at that query."""
    counts, queries = np.diff(batch.query_starts), np.arange(batch.query_starts[-1] + 1, dtype=np.int32)
    lengths = (batch.lengths - batch.query_starts[1:]).repeat(counts) + queries[1:]
    return replace(batch, rows=batch.rows.repeat(counts), lengths=lengths, query_starts=queries)


def _similar_runs(batch: HostBatch) -> Iterator[tuple[int, int]]:
    """Yield `(first, last)` ranges of sequences with equal query counts and KV lengths within a factor of two."""
    queries, lengths = np.diff(batch.query_starts).tolist(), batch.lengths.tolist()
    first = 0
    for last in range(1, len(lengths)):
        run = lengths[first : last + 1]
        if queries[last] != queries[first] or max(run) > 2 * min(run):
            yield first, last
            first = last
    if lengths:
        yield first, len(lengths)
