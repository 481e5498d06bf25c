"""MLA prefill logic shared by both backends: the up-projections, and the choice of the absorbed or expanded form.

Expanding costs an up-projection for every key, and absorbing costs one for every query. But absorbed attention works on
vectors about three times as wide, so it is cheaper only when a few queries follow a long prefix.
"""

import math
from abc import abstractmethod

import numpy as np
import torch
from torch import Tensor

from core.api import AttentionBatch, AttentionNeed, BuildContext, HostBatch, LatentKVCache, MLAKernel, torch_dtype
from core_attn_flashinfer import SCRATCH_BYTES
from core_attn_flashinfer.staging import uploaded

# The expanded kernels have no split-KV, so they need this many (query, head) pairs to fill a GPU.
_BUSY_PAIRS = 128 * 128


def multiply_heads(x: Tensor, matrices: Tensor, out: Tensor) -> None:
    """Multiply `[tokens, heads, a]` by `[heads, a, b]` into `out`, `[tokens, heads, b]`, without copying operands."""
    torch.bmm(x.transpose(0, 1), matrices, out=out.transpose(0, 1))


def heads_that_fit(heads: int, room: int) -> int:
    """Return the largest divisor of `heads` that is at most `room`, or 0. A divisor lets one plan serve every round."""
    return next((count for count in range(min(heads, room), 0, -1) if heads % count == 0), 0)


def heads_to_expand(need: AttentionNeed, batch: HostBatch, elements: int) -> int:
    """Return how many heads to expand at a time in a scratch buffer of `elements`, or 0 to use the absorbed form."""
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
    """The base of MLA prefill kernels. It runs each step in the cheaper form, within a fixed scratch buffer.

    Subclasses supply the attention kernel for each form.
    """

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
        """Return consecutive views of the scratch buffer with these shapes."""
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
        # The kernels need a contiguous output.
        result = torch.empty_like(out[:, :step], memory_format=torch.contiguous_format)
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
    """Return the KV cache slot of every token in the batch, sequence by sequence."""
    offsets = np.arange(page_size, dtype=np.int32)
    return np.concatenate(
        [
            (batch.page_table[row, : -(-length // page_size), None] * page_size + offsets).ravel()[:length]
            for row, length in zip(batch.rows.tolist(), batch.lengths.tolist(), strict=True)
        ]
    )
