"""The multi-head and grouped-query attention kernels of the `flashinfer` backend."""

import math
from abc import abstractmethod
from typing import Any

import flashinfer
import numpy as np
import torch
from torch import Tensor

from core.api import (
    E4M3,
    AttentionBatch,
    AttentionKernel,
    AttentionNeed,
    BuildContext,
    HostBatch,
    LayerParameters,
    PagedKVCache,
    torch_dtype,
)
from core_attn_flashinfer import FLOAT_WORKSPACE_BYTES
from core_attn_flashinfer.staging import (
    PageLists,
    PlanGuard,
    graph_buffers,
    page_lists,
    staged,
    within_window,
    wrapper_backend,
)


def make_kernel(need: AttentionNeed, context: BuildContext) -> AttentionKernel[PagedKVCache]:
    return Decode(need, context) if need.phase == "decode" else Prefill(need, context)


class _Paged(AttentionKernel[PagedKVCache]):
    """The base of both kernels. It converts a batch to FlashInfer's page lists, and runs the planned wrapper."""

    _wrapper: Any

    def __init__(self, need: AttentionNeed, context: BuildContext) -> None:
        super().__init__(need, context)
        self._workspace = torch.empty(FLOAT_WORKSPACE_BYTES, dtype=torch.uint8, device=context.device)
        self._guard = PlanGuard()
        self._shape = {
            "num_qo_heads": need.heads,
            "num_kv_heads": need.kv_heads,
            "page_size": need.page_size,
            "sm_scale": need.scale,
            "window_left": need.window - 1,
            "q_data_type": context.dtype,
            "kv_data_type": torch_dtype(need.kv_dtype),
        }

    def plan(self, batch: HostBatch) -> None:
        if len(batch.rows):
            if self.need.window:
                batch = within_window(batch, self.need.window, self.need.page_size)
            with self._guard:
                self._plan(batch, page_lists(batch, self.need.page_size, self.context.device))

    def run(self, queries: Tensor, cache: PagedKVCache, batch: AttentionBatch, out: Tensor) -> None:
        if queries.shape[0]:
            self._wrapper.run(q=queries, paged_kv_cache=(cache.keys, cache.values), out=out)

    def run_with(
        self, queries: Tensor, cache: PagedKVCache, batch: AttentionBatch, out: Tensor, layer: LayerParameters
    ) -> None:
        if not queries.shape[0]:
            return
        arguments = {"q": queries, "paged_kv_cache": (cache.keys, cache.values), "out": out}
        scales = {"k_scale": layer.kv_scales.keys, "v_scale": layer.kv_scales.values} if self.need.kv_scaled else {}
        if layer.sinks is None:
            self._wrapper.run(**arguments, **scales)
            return
        # The wrappers accept `sinks`, but fa2 and fa3 ignore it. Their log-sum-exp is in base 2.
        _, log_totals = self._wrapper.run(**arguments, **scales, return_lse=True)
        out.mul_(log_totals.mul_(math.log(2)).sub_(layer.sinks).sigmoid_()[..., None])

    @abstractmethod
    def _plan(self, batch: HostBatch, pages: PageLists) -> None: ...


class Prefill(_Paged):
    """FlashInfer GQA attention for the prefill and verify phases."""

    def __init__(self, need: AttentionNeed, context: BuildContext) -> None:
        super().__init__(need, context)
        # fa3 cannot mix 16-bit queries with an 8-bit cache, and has not been tried on heads of 256.
        only_fa2 = need.kv_dtype == E4M3 or need.head_dim == 256
        self._wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(
            float_workspace_buffer=self._workspace,
            kv_layout="NHD",
            backend="fa2" if only_fa2 else wrapper_backend(need, context.options["flashinfer_prefill_kernel"]),
        )

    def _plan(self, batch: HostBatch, pages: PageLists) -> None:
        self._wrapper.plan(
            qo_indptr=staged(batch.query_starts, self.context.device),
            paged_kv_indptr=pages.indptr,
            paged_kv_indices=pages.indices,
            paged_kv_last_page_len=pages.last_page_len,
            seq_lens=staged(batch.lengths, self.context.device),
            # Without this argument, the wrapper loops over a tensor in Python.
            max_token_per_sequence=int(np.diff(batch.query_starts).max()),
            head_dim_qk=self.need.head_dim,
            causal=True,
            **self._shape,
        )


class Decode(_Paged):
    """FlashInfer GQA attention for decode. Each captured batch size has its own wrapper.

    It uses the tensor-core kernels, which accept any group size and share their compiled module with fa2 prefill.
    """

    def __init__(self, need: AttentionNeed, context: BuildContext) -> None:
        super().__init__(need, context)
        self._wrapper = self._eager = self._make_wrapper()
        self._captured: dict[int, Any] = {}
        self._buffers = graph_buffers(context, need.page_size)

    def _plan(self, batch: HostBatch, pages: PageLists) -> None:
        size = len(batch.rows)
        if batch.captured and size not in self._captured:
            self._captured[size] = self._make_wrapper(
                use_cuda_graph=True,
                paged_kv_indptr_buffer=self._buffers.indptr[: size + 1],
                paged_kv_indices_buffer=self._buffers.indices,
                paged_kv_last_page_len_buffer=self._buffers.last_page_len[:size],
            )
        self._wrapper = self._captured[size] if batch.captured else self._eager
        self._wrapper.plan(
            indptr=pages.indptr,
            indices=pages.indices,
            last_page_len=pages.last_page_len,
            head_dim=self.need.head_dim,
            **self._shape,
        )

    def _make_wrapper(self, **graph_arguments: Any) -> Any:
        return flashinfer.BatchDecodeWithPagedKVCacheWrapper(
            float_workspace_buffer=self._workspace,
            kv_layout="NHD",
            use_tensor_cores=True,
            backend="fa2",
            **graph_arguments,
        )
