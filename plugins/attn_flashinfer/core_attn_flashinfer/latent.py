"""The products around an MLA kernel, and the choice between its two forms.

Expanding costs a product for every key, and absorbing one for every query, but absorbed attention works on rows
about three times as wide. So it pays only when a few queries follow a long prefix.
"""

import math
from abc import abstractmethod

import numpy as np
import torch
from torch import Tensor

from core.api import AttentionBatch, AttentionNeed, BuildContext, HostBatch, LatentKVCache, MLAKernel, torch_dtype
from core_attn_flashinfer import SCRATCH_BYTES
from core_attn_flashinfer.staging import uploaded

# The expanded kernels do not split keys, so they need this many (query, head) pairs to fill a GPU.
_BUSY_PAIRS = 128 * 128


def multiply_heads(x: Tensor, matrices: Tensor, out: Tensor) -> None:
    """`[tokens, heads, a]` by `[heads, a, b]` into `[tokens, heads, b]`. cuBLAS takes the strides as they are."""
    torch.bmm(x.transpose(0, 1), matrices, out=out.transpose(0, 1))


def heads_that_fit(heads: int, room: int) -> int:
    """The largest divisor within `room`, so that one plan serves every round; 0 if there is none."""
    return next((count for count in range(min(heads, room), 0, -1) if heads % count == 0), 0)


def heads_to_expand(need: AttentionNeed, batch: HostBatch, elements: int) -> int:
    """How many at a time, in scratch memory of that size; 0 if this step is better absorbed."""
    queries, lengths = np.diff(batch.query_starts), batch.lengths.astype(np.float64)
    tokens, keys = int(queries.sum()), int(lengths.sum())
    head_width, cached_width = need.head_dim + need.value_dim, need.latent_dim + need.rope_dim
    heads = heads_that_fit(need.heads, (elements // keys - cached_width) // head_width)
    if not heads:
        return 0
    scores = queries @ (lengths - queries / 2)
    idling = max(1, _BUSY_PAIRS / (tokens * heads)) if heads < need.heads else 1
    expanding = (keys - tokens) * need.latent_dim * (head_width - need.rope_dim)
    return heads if expanding + idling * scores * head_width < scores * (cached_width + need.latent_dim) else 0


class LatentPrefill(MLAKernel[LatentKVCache]):
    """Takes each step in the cheaper form, within a fixed scratch memory. Subclasses supply the attention."""

    def __init__(self, need: AttentionNeed, context: BuildContext) -> None:
        super().__init__(need, context)
        self._scratch = torch.empty(SCRATCH_BYTES // context.dtype.itemsize, dtype=context.dtype, device=context.device)
        self._heads_expanded = 0
        self._slots = torch.empty(0)
        self._buffers: list[Tensor] = []

    def plan(self, batch: HostBatch) -> None:
        if not len(batch.rows):
            return
        need = self.need
        self._heads_expanded = heads = heads_to_expand(need, batch, len(self._scratch))
        if not heads:
            self._plan_absorbed(batch)
            return
        self._slots = uploaded(_slots(batch, need.page_size), self.context.device)
        keys = len(self._slots)
        self._buffers = self._carve(
            (keys, need.latent_dim + need.rope_dim), (keys, heads, need.head_dim), (keys, heads, need.value_dim)
        )
        self._plan_expanded(batch, heads)

    def run(
        self, queries: Tensor, cache: LatentKVCache, w_k: Tensor, w_v: Tensor, batch: AttentionBatch, out: Tensor
    ) -> None:
        if queries.shape[0]:
            run = self._run_expanded if self._heads_expanded else self._run_absorbed
            run(queries, cache.latents, w_k, w_v, batch, out)

    def _carve(self, *shapes: tuple[int, ...]) -> list[Tensor]:
        sizes = [math.prod(shape) for shape in shapes]
        parts = self._scratch[: sum(sizes)].split(sizes)
        return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]

    def _run_expanded(
        self, queries: Tensor, cache: Tensor, w_k: Tensor, w_v: Tensor, batch: AttentionBatch, out: Tensor
    ) -> None:
        need, step = self.need, self._heads_expanded
        cached, keys, values = self._buffers
        if torch_dtype(need.kv_dtype) == cached.dtype:
            torch.index_select(cache.flatten(0, 1), 0, self._slots, out=cached)
        else:
            cached.copy_(cache.flatten(0, 1).index_select(0, self._slots))
        latents, rotary = cached[:, None].expand(-1, step, -1).split([need.latent_dim, need.rope_dim], dim=2)
        plain_keys, rotary_keys = keys.split([need.head_dim - need.rope_dim, need.rope_dim], dim=2)
        rotary_keys.copy_(rotary)

        def attend(queries: Tensor, w_k: Tensor, w_v: Tensor, out: Tensor) -> None:
            multiply_heads(latents, w_k.mT, plain_keys)
            multiply_heads(latents, w_v.mT, values)
            self._attend_expanded(queries, keys, values, batch, out)

        if step == need.heads:
            attend(queries, w_k, w_v, out)
            return
        result = torch.empty_like(out[:, :step], memory_format=torch.contiguous_format)  # The kernels assume it.
        for first in range(0, need.heads, step):
            heads = slice(first, first + step)
            attend(queries[:, heads], w_k[heads], w_v[heads], result)
            out[:, heads] = result

    @abstractmethod
    def _plan_expanded(self, batch: HostBatch, heads: int) -> None: ...

    @abstractmethod
    def _attend_expanded(
        self, queries: Tensor, keys: Tensor, values: Tensor, batch: AttentionBatch, out: Tensor
    ) -> None: ...

    @abstractmethod
    def _plan_absorbed(self, batch: HostBatch) -> None: ...

    @abstractmethod
    def _run_absorbed(
        self, queries: Tensor, cache: Tensor, w_k: Tensor, w_v: Tensor, batch: AttentionBatch, out: Tensor
    ) -> None: ...


def _slots(batch: HostBatch, page_size: int) -> np.ndarray:
    """Of every cached token, sequence by sequence."""
    offsets = np.arange(page_size, dtype=np.int32)
    return np.concatenate(
        [
            (batch.page_table[row, : -(-length // page_size), None] * page_size + offsets).ravel()[:length]
            for row, length in zip(batch.rows.tolist(), batch.lengths.tolist(), strict=True)
        ]
    )
