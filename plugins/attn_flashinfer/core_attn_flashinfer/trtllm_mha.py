"""Multi-head and grouped-query attention on TensorRT-LLM's generated kernels, for sm100 and sm103."""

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
)
from core_attn_flashinfer import MHA_WORKSPACE_BYTES
from core_attn_flashinfer.staging import in_whole_tiles, uploaded


def make_kernel(need: AttentionNeed, context: BuildContext) -> AttentionKernel[PagedKVCache]:
    return Prefill(need, context) if need.phase == "prefill" else Decode(need, context)


class _Paged(AttentionKernel[PagedKVCache]):
    """The base of both kernels. It prepares the arguments that FlashInfer's prefill and decode functions share."""

    def __init__(self, need: AttentionNeed, context: BuildContext) -> None:
        super().__init__(need, context)
        # The kernels keep counters here, which must start at zero.
        self._workspace = torch.zeros(MHA_WORKSPACE_BYTES, dtype=torch.uint8, device=context.device)

    def run(self, queries: Tensor, cache: PagedKVCache, batch: AttentionBatch, out: Tensor) -> None:
        self.run_with(queries, cache, batch, out, LayerParameters())

    def _arguments(
        self, queries: Tensor, cache: PagedKVCache, batch: AttentionBatch, layer: LayerParameters, pages: int
    ) -> dict[str, Any]:
        """Return the shared arguments, with a page table that has the first `pages` pages of each sequence."""
        need = self.need
        if need.kv_dtype == E4M3:
            limit = torch.finfo(cache.keys.dtype).max  # Casting a larger value to e4m3 gives NaN.
            queries = queries.clamp(-limit, limit).to(cache.keys.dtype)
        return {
            "query": _dense(queries),
            "kv_cache": (_heads_first(cache.keys), _heads_first(cache.values)),
            "kv_layout": "HND",
            "workspace_buffer": self._workspace,
            "block_tables": in_whole_tiles(batch.page_table[:, :pages].index_select(0, batch.rows), need.page_size),
            "seq_lens": batch.lengths,
            "bmm1_scale": need.scale * layer.kv_scales.keys,
            "bmm2_scale": layer.kv_scales.values,
            "sinks": layer.sinks,
            "window_left": need.window - 1,
            # The launch just before this one writes the page table, which PDL would let the kernel read too early.
            "enable_pdl": False,
        }


class Prefill(_Paged):
    """TensorRT-LLM attention for prefill, with or without a cached prefix."""

    def __init__(self, need: AttentionNeed, context: BuildContext) -> None:
        super().__init__(need, context)
        self._key_starts = torch.empty(0)
        self._most_queries = self._most_keys = 0

    def plan(self, batch: HostBatch) -> None:
        self._most_queries = int(np.diff(batch.query_starts).max(initial=0))
        self._most_keys = int(batch.lengths.max(initial=0))
        self._key_starts = uploaded(np.append(0, batch.lengths.cumsum()), self.context.device)

    def run_with(
        self, queries: Tensor, cache: PagedKVCache, batch: AttentionBatch, out: Tensor, layer: LayerParameters
    ) -> None:
        if queries.shape[0]:
            flashinfer.prefill.trtllm_batch_context_with_kv_cache(
                **self._arguments(queries, cache, batch, layer, -(-self._most_keys // self.need.page_size)),
                max_q_len=self._most_queries,
                max_kv_len=self._most_keys,
                batch_size=batch.rows.shape[0],
                cum_seq_lens_q=batch.query_starts,
                cum_seq_lens_kv=self._key_starts,
                out=out,
            )


class Decode(_Paged):
    """TensorRT-LLM attention for decode and chain verify. It reads lengths on the device, so both use CUDA graphs."""

    def plan(self, batch: HostBatch) -> None:
        """Do nothing: the kernel reads its metadata on the device."""

    def run_with(
        self, queries: Tensor, cache: PagedKVCache, batch: AttentionBatch, out: Tensor, layer: LayerParameters
    ) -> None:
        if not queries.shape[0]:
            return
        count, pages = queries.shape[0] // batch.rows.shape[0], batch.page_table.shape[1]
        # Given only a count that does not fill their tiles, some kernels misplace every sequence after the first:
        # https://github.com/flashinfer-ai/flashinfer/pull/4059
        ragged = {"q_len_per_req": None, "max_q_len": count, "cum_seq_lens_q": batch.query_starts}
        flashinfer.decode.trtllm_batch_decode_with_kv_cache(
            **self._arguments(queries, cache, batch, layer, pages),
            **(ragged if count > 1 else {}),
            # A CUDA graph freezes `max_seq_len`, so pass the table's full capacity.
            max_seq_len=pages * self.need.page_size,
            out=out,
            backend="trtllm-gen",
        )


def _dense(tensor: Tensor) -> Tensor:
    """Return the tensor with row-major strides, even along axes of size 1, which `contiguous` leaves as they are.

    Any other stride on such an axis can reach the launcher as 1, and it then fails to build its TMA descriptor:
    https://github.com/flashinfer-ai/flashinfer/issues/2232
    """
    return tensor.contiguous().view(-1).view(tensor.shape)


def _heads_first(cache: Tensor) -> Tensor:
    """Return keys or values as `[pages, kv_heads, page_size, head_dim]`, without copying them."""
    transposed = cache.transpose(1, 2)
    return _dense(transposed) if cache.shape[2] == 1 else transposed
