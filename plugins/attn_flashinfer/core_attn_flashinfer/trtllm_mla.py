"""MLA on TensorRT-LLM's generated kernels, which FlashInfer ships as cubins for sm100 and sm103."""

import flashinfer
import numpy as np
import torch
from torch import Tensor

from core.api import E4M3, AttentionBatch, AttentionNeed, BuildContext, HostBatch, LatentKVCache, MLAKernel
from core_attn_flashinfer import MLA_WORKSPACE_BYTES
from core_attn_flashinfer.latent import LatentPrefill, multiply_heads
from core_attn_flashinfer.staging import in_whole_tiles, uploaded

_MOST_SEQUENCES = 8192
"""The maximum number of sequences in one call, which is what the launcher sizes its counters for."""


def make_kernel(need: AttentionNeed, context: BuildContext) -> MLAKernel[LatentKVCache]:
    return Prefill(need, context) if need.phase == "prefill" else Decode(need, context)


class _Absorbed:
    """Absorbed MLA on the TensorRT-LLM decode kernel, with the `w_k` GEMM before it and the `w_v` GEMM after.

    In `run`, the queries are divided equally among the rows of `table`, and are the last positions of their sequences.
    """

    def __init__(self, need: AttentionNeed, context: BuildContext) -> None:
        self._need = need
        # The kernels keep counters here, which must start at zero.
        self.workspace = torch.zeros(MLA_WORKSPACE_BYTES, dtype=torch.uint8, device=context.device)

    def shapes(self, tokens: int) -> list[tuple[int, ...]]:
        """Return the shapes of the two intermediate buffers that `run` needs for this many tokens."""
        need = self._need
        return [(tokens, need.heads, need.latent_dim + need.rope_dim), (tokens, need.heads, need.latent_dim)]

    def run(
        self,
        queries: Tensor,
        cache: Tensor,
        w_k: Tensor,
        w_v: Tensor,
        table: Tensor,
        lengths: Tensor,
        buffers: list[Tensor],
        out: Tensor,
    ) -> None:
        need, plain = self._need, self._need.head_dim - self._need.rope_dim
        absorbed, attended = buffers
        multiply_heads(queries[..., :plain], w_k, absorbed[..., : need.latent_dim])
        absorbed[..., need.latent_dim :] = queries[..., plain:]
        if need.kv_dtype == E4M3:
            limit = torch.finfo(cache.dtype).max  # Casting a larger value to e4m3 gives NaN.
            absorbed = absorbed.clamp_(-limit, limit).to(cache.dtype)
        table = in_whole_tiles(table, need.page_size)
        flashinfer.mla.trtllm_batch_decode_with_kv_cache_mla(
            query=absorbed.unflatten(0, (len(table), -1)),
            kv_cache=cache,
            workspace_buffer=self.workspace,
            qk_nope_head_dim=plain,
            kv_lora_rank=need.latent_dim,
            qk_rope_head_dim=need.rope_dim,
            block_tables=table,
            seq_lens=lengths,
            # A CUDA graph freezes `max_seq_len`, so pass the table's full capacity.
            max_seq_len=table.shape[1] * need.page_size,
            out=attended.unflatten(0, (len(table), -1)),
            bmm1_scale=need.scale,
            bmm2_scale=1.0,
            backend="trtllm-gen",
            enable_pdl=False,  # An earlier launch in this call writes the table, which PDL could let it read too early.
        )
        multiply_heads(attended, w_v.mT, out)


class Decode(MLAKernel[LatentKVCache]):
    """TensorRT-LLM MLA for decode and chain verify. It reads lengths on the device, so both can use CUDA graphs."""

    def __init__(self, need: AttentionNeed, context: BuildContext) -> None:
        super().__init__(need, context)
        self._absorbed = _Absorbed(need, context)

    def plan(self, batch: HostBatch) -> None:
        """Do nothing: the kernel reads its metadata on the device."""

    def run(
        self, queries: Tensor, cache: LatentKVCache, w_k: Tensor, w_v: Tensor, batch: AttentionBatch, out: Tensor
    ) -> None:
        if tokens := queries.shape[0]:
            table = batch.page_table.index_select(0, batch.rows)
            buffers = [queries.new_empty(shape) for shape in self._absorbed.shapes(tokens)]
            self._absorbed.run(queries, cache.latents, w_k, w_v, table, batch.lengths, buffers, out)


class Prefill(LatentPrefill):
    """TensorRT-LLM MLA for prefill.

    The absorbed form uses the decode kernel, which has no ragged batches, so each query is passed as a separate
    sequence that ends at its position.
    """

    def __init__(self, need: AttentionNeed, context: BuildContext) -> None:
        super().__init__(need, context)
        self._absorbed = _Absorbed(need, context)
        width = need.heads * (2 * need.latent_dim + need.rope_dim)
        self._tokens_at_once = min(len(self._scratch) // width, _MOST_SEQUENCES)
        self._key_starts = self._token_rows = self._token_lengths = torch.empty(0)
        self._most_queries = self._most_keys = 0

    def plan(self, batch: HostBatch) -> None:
        self._most_queries = int(np.diff(batch.query_starts).max(initial=0))
        self._most_keys = int(batch.lengths.max(initial=0))
        super().plan(batch)

    def _plan_expanded(self, batch: HostBatch, heads: int) -> None:
        self._key_starts = uploaded(np.append(0, batch.lengths.cumsum()), self.context.device)

    def _attend_expanded(
        self, queries: Tensor, keys: Tensor, values: Tensor, batch: AttentionBatch, out: Tensor
    ) -> None:
        flashinfer.prefill.trtllm_ragged_attention_deepseek(
            query=queries.contiguous(),  # The launcher reads the strides of keys and values only.
            key=keys,
            value=values,
            workspace_buffer=self._absorbed.workspace,
            seq_lens=batch.lengths,
            max_q_len=self._most_queries,
            max_kv_len=self._most_keys,
            bmm1_scale=self.need.scale,
            bmm2_scale=1.0,
            o_sf_scale=-1.0,
            batch_size=batch.lengths.shape[0],
            window_left=-1,
            cum_seq_lens_q=batch.query_starts,
            cum_seq_lens_kv=self._key_starts,
            enable_pdl=False,
            is_causal=True,
            return_lse=False,
            out=out,
        )

    def _plan_absorbed(self, batch: HostBatch) -> None:
        counts = np.diff(batch.query_starts)
        lengths = np.arange(1, batch.query_starts[-1] + 1) + (batch.lengths - batch.query_starts[1:]).repeat(counts)
        both = uploaded(np.stack([batch.rows.repeat(counts), lengths]), self.context.device)
        self._token_rows, self._token_lengths = both.unbind()

    def _run_absorbed(
        self, queries: Tensor, cache: Tensor, w_k: Tensor, w_v: Tensor, batch: AttentionBatch, out: Tensor
    ) -> None:
        pages = batch.page_table[:, : -(-self._most_keys // self.need.page_size)]
        for first in range(0, queries.shape[0], self._tokens_at_once):
            part = slice(first, first + self._tokens_at_once)
            table = pages.index_select(0, self._token_rows[part])
            buffers = self._carve(*self._absorbed.shapes(table.shape[0]))
            self._absorbed.run(queries[part], cache, w_k, w_v, table, self._token_lengths[part], buffers, out[part])
