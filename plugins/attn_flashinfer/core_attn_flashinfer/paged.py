from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

import flashinfer
import numpy as np
import torch
from torch import Tensor

from core.api import AttentionBatch, AttentionKernel, AttentionNeed, BuildContext, HostBatch, PagedKVCache
from core_attn_flashinfer import FLOAT_WORKSPACE_BYTES


def make_kernel(need: AttentionNeed, context: BuildContext) -> AttentionKernel[PagedKVCache]:
    return Prefill(need, context) if need.phase == "prefill" else Decode(need, context)


@dataclass(frozen=True, slots=True)
class PageLists:
    """A batch's page table in FlashInfer's compressed-row form."""

    indptr: Tensor
    indices: Tensor
    last_page_len: Tensor


def page_lists(batch: HostBatch, page_size: int, device: torch.device) -> PageLists:
    """`plan` reads `indptr` and `last_page_len` on the host, and would wait for the GPU if they were there."""
    counts = -(-batch.lengths // page_size)
    widest = counts.max()
    indices = batch.page_table[batch.rows, :widest][np.arange(widest) < counts[:, None]]
    return PageLists(
        indptr=_staged(np.append(0, counts.cumsum()), device),
        indices=_staged(indices, device).to(device, non_blocking=True),
        last_page_len=_staged(batch.lengths - (counts - 1) * page_size, device),
    )


def _staged(array: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.tensor(array, dtype=torch.int32)
    return tensor.pin_memory() if device.type == "cuda" else tensor


class _Paged(AttentionKernel[PagedKVCache]):
    _wrapper: Any

    def __init__(self, need: AttentionNeed, context: BuildContext) -> None:
        super().__init__(need, context)
        self._workspace = torch.empty(FLOAT_WORKSPACE_BYTES, dtype=torch.uint8, device=context.device)
        self._uploaded = torch.cuda.Event()
        self._shape = {
            "num_qo_heads": need.heads,
            "num_kv_heads": need.kv_heads,
            "page_size": need.page_size,
            "sm_scale": need.scale,
            "window_left": need.window - 1,
            "q_data_type": context.dtype,
            "kv_data_type": context.dtype,
        }

    def plan(self, batch: HostBatch) -> None:
        pages = page_lists(batch, self.need.page_size, self.context.device)
        # A wrapper stages every plan in one pinned buffer. The last copy out of it was queued ahead of the
        # running step, so this wait is over at once.
        self._uploaded.synchronize()
        self._plan(batch, pages)
        self._uploaded.record()

    def run(self, queries: Tensor, cache: PagedKVCache, batch: AttentionBatch, out: Tensor) -> None:
        self._wrapper.run(q=queries, paged_kv_cache=(cache.keys, cache.values), out=out)

    @abstractmethod
    def _plan(self, batch: HostBatch, pages: PageLists) -> None: ...


class Prefill(_Paged):
    def __init__(self, need: AttentionNeed, context: BuildContext) -> None:
        super().__init__(need, context)
        self._wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(
            float_workspace_buffer=self._workspace,
            kv_layout="NHD",
            backend=context.options["flashinfer_prefill_kernel"],
        )

    def _plan(self, batch: HostBatch, pages: PageLists) -> None:
        self._wrapper.plan(
            qo_indptr=_staged(batch.query_starts, self.context.device),
            paged_kv_indptr=pages.indptr,
            paged_kv_indices=pages.indices,
            paged_kv_last_page_len=pages.last_page_len,
            seq_lens=_staged(batch.lengths, self.context.device),
            head_dim_qk=self.need.head_dim,
            causal=True,
            **self._shape,
        )


class Decode(_Paged):
    """On tensor cores, which take any group size and share their compiled module with fa2 prefill."""

    def __init__(self, need: AttentionNeed, context: BuildContext) -> None:
        super().__init__(need, context)
        self._wrapper = self._eager = self._make_wrapper()
        self._captured: dict[int, Any] = {}
        most = context.max_sequences
        lengths = most + 1, most * -(-context.context_length // need.page_size), most
        # Only one graph runs at a time, so they all share these.
        self._buffers = PageLists(*(torch.zeros(n, dtype=torch.int32, device=context.device) for n in lengths))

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
            float_workspace_buffer=self._workspace, kv_layout="NHD", use_tensor_cores=True, **graph_arguments
        )
