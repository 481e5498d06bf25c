"""The MLA kernels of the `flashinfer` backend."""

from typing import Any

import flashinfer
import numpy as np
import torch
from torch import Tensor

from core.api import AttentionBatch, AttentionNeed, BuildContext, HostBatch, LatentKVCache, MLAKernel
from core_attn_flashinfer import MLA_WORKSPACE_BYTES
from core_attn_flashinfer.latent import LatentPrefill, heads_that_fit, multiply_heads
from core_attn_flashinfer.staging import PlanGuard, graph_buffers, page_lists, staged, wrapper_backend


def make_kernel(need: AttentionNeed, context: BuildContext) -> MLAKernel[LatentKVCache]:
    return Decode(need, context) if need.phase == "decode" else Prefill(need, context)


class _Absorbed:
    """Absorbed MLA on one `BatchMLAPagedAttentionWrapper`, with the `w_k` GEMM before it and the `w_v` GEMM after."""

    def __init__(self, need: AttentionNeed, context: BuildContext, workspace: Tensor, **arguments: Any) -> None:
        self._need, self._context, self._guard = need, context, PlanGuard()
        self._wrapper = flashinfer.BatchMLAPagedAttentionWrapper(float_workspace_buffer=workspace, **arguments)

    def plan(self, batch: HostBatch, heads: int) -> None:
        need, device = self._need, self._context.device
        pages = page_lists(batch, need.page_size, device)
        with self._guard:
            self._wrapper.plan(
                qo_indptr=staged(batch.query_starts, device),
                kv_indptr=pages.indptr,
                kv_indices=pages.indices,
                kv_len_arr=staged(batch.lengths, device),
                num_heads=heads,
                head_dim_ckv=need.latent_dim,
                head_dim_kpe=need.rope_dim,
                page_size=need.page_size,
                causal=need.phase != "decode",
                sm_scale=need.scale,
                q_data_type=self._context.dtype,
                kv_data_type=self._context.dtype,
            )

    def run(self, queries: Tensor, cache: Tensor, w_k: Tensor, w_v: Tensor, scratch: Tensor, out: Tensor) -> None:
        """Run absorbed attention into `out`, using `scratch`, `[2, tokens, heads, latent_dim]`, for the
        intermediates.
        """
        need = self._need
        absorbed, attended = scratch.unbind()
        plain, rotary = queries.split([need.head_dim - need.rope_dim, need.rope_dim], dim=2)
        latents, rotary_keys = cache.split([need.latent_dim, need.rope_dim], dim=2)
        multiply_heads(plain, w_k, absorbed)
        self._wrapper.run(q_nope=absorbed, q_pe=rotary, ckv_cache=latents, kpe_cache=rotary_keys, out=attended)
        multiply_heads(attended, w_v.mT, out)


class Prefill(LatentPrefill):
    """FlashInfer MLA for prefill and verify: the ragged wrapper when expanded, and the MLA wrapper when absorbed."""

    def __init__(self, need: AttentionNeed, context: BuildContext) -> None:
        super().__init__(need, context)
        workspace = torch.empty(MLA_WORKSPACE_BYTES, dtype=torch.uint8, device=context.device)
        backend = wrapper_backend(need, context.options["flashinfer_prefill_kernel"])
        self._absorbed = _Absorbed(need, context, workspace, backend=backend)
        self._ragged = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(
            float_workspace_buffer=workspace, kv_layout="NHD", backend=backend
        )
        self._guard = PlanGuard()
        # Plan both forms now: a wrapper compiles in its first `plan`, which can take minutes, and the warm-up may never
        # use the absorbed form.
        one = np.ones(1, np.int32)
        token = HostBatch(np.zeros((1, 1), np.int32), one - 1, one, np.arange(2, dtype=np.int32), captured=False)
        self._plan_expanded(token, need.heads)
        self._plan_absorbed(token)

    def _plan_expanded(self, batch: HostBatch, heads: int) -> None:
        with self._guard:
            self._ragged.plan(
                qo_indptr=staged(batch.query_starts, self.context.device),
                kv_indptr=staged(np.append(0, batch.lengths.cumsum()), self.context.device),
                num_qo_heads=heads,
                num_kv_heads=heads,
                head_dim_qk=self.need.head_dim,
                head_dim_vo=self.need.value_dim,
                causal=True,
                sm_scale=self.need.scale,
                q_data_type=self.context.dtype,
            )

    def _attend_expanded(
        self, queries: Tensor, keys: Tensor, values: Tensor, batch: AttentionBatch, out: Tensor
    ) -> None:
        self._ragged.run(q=queries, k=keys, v=values, out=out)

    def _plan_absorbed(self, batch: HostBatch) -> None:
        # Limiting the heads also keeps the plan within the wrapper's 16,384 tiles, a limit that it does not check.
        tokens, width = int(batch.query_starts[-1]), self.need.latent_dim
        heads = heads_that_fit(self.need.heads, len(self._scratch) // (2 * tokens * width))
        self._buffers = self._carve((2, tokens, heads, width))
        self._absorbed.plan(batch, heads)

    def _run_absorbed(
        self, queries: Tensor, cache: Tensor, w_k: Tensor, w_v: Tensor, batch: AttentionBatch, out: Tensor
    ) -> None:
        (scratch,) = self._buffers
        step = scratch.shape[2]
        for first in range(0, self.need.heads, step):
            heads = slice(first, first + step)
            self._absorbed.run(queries[:, heads], cache, w_k[heads], w_v[heads], scratch, out[:, heads])


class Decode(MLAKernel[LatentKVCache]):
    """FlashInfer MLA for decode, always absorbed. Each captured batch size has its own wrapper."""

    def __init__(self, need: AttentionNeed, context: BuildContext) -> None:
        super().__init__(need, context)
        self._workspace = torch.empty(MLA_WORKSPACE_BYTES, dtype=torch.uint8, device=context.device)
        self._planned = self._eager = _Absorbed(need, context, self._workspace, backend=wrapper_backend(need))
        self._captured: dict[int, _Absorbed] = {}
        self._buffers = graph_buffers(context, need.page_size)

    def plan(self, batch: HostBatch) -> None:
        size = len(batch.rows)
        if not size:
            return
        if batch.captured and size not in self._captured:
            self._captured[size] = _Absorbed(
                self.need,
                self.context,
                self._workspace,
                backend=wrapper_backend(self.need),
                use_cuda_graph=True,
                qo_indptr=torch.empty_like(self._buffers.indptr[: size + 1]),
                kv_indptr=self._buffers.indptr[: size + 1],
                kv_indices=self._buffers.indices,
                kv_len_arr=self._buffers.last_page_len[:size],
            )
        self._planned = self._captured[size] if batch.captured else self._eager
        self._planned.plan(batch, self.need.heads)

    def run(
        self, queries: Tensor, cache: LatentKVCache, w_k: Tensor, w_v: Tensor, batch: AttentionBatch, out: Tensor
    ) -> None:
        tokens, heads, _ = queries.shape
        if tokens:
            scratch = queries.new_empty((2, tokens, heads, self.need.latent_dim))
            self._planned.run(queries, cache.latents, w_k, w_v, scratch, out)
