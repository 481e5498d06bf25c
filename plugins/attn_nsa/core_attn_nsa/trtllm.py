"""TensorRT-LLM's generated sparse kernel, which FlashInfer ships as cubins for sm100 and sm103."""

import flashinfer
import torch
from torch import Tensor

from core.api import AttentionNeed, BuildContext
from core_attn_nsa.absorbed import Absorbed
from core_attn_nsa.indexer import Picks
from core_attn_nsa.pools import Pools


class TrtllmSparse(Absorbed):
    """The `trtllm` kernel. Each query is passed as a separate sequence, with its top-k slots as its page table."""

    held_bytes = 128 * 2**20
    most_tokens = 8192  # The launcher sizes its counters for this many sequences.

    def __init__(self, need: AttentionNeed, context: BuildContext) -> None:
        super().__init__(need, context, need.heads)
        # The kernels keep counters here, which must start at zero.
        self._workspace = torch.zeros(self.held_bytes, dtype=torch.uint8, device=context.device)

    def attend(self, absorbed: Tensor, pools: Pools, picks: Picks) -> Tensor:
        need = self.need
        attended = absorbed.new_empty((*absorbed.shape[:2], need.latent_dim))
        flashinfer.mla.trtllm_batch_decode_with_kv_cache_mla(
            query=absorbed[:, None],
            kv_cache=pools.rows.view(absorbed.dtype),
            workspace_buffer=self._workspace,
            qk_nope_head_dim=need.head_dim - need.rope_dim,
            kv_lora_rank=need.latent_dim,
            qk_rope_head_dim=need.rope_dim,
            block_tables=picks.slots[:, None],
            seq_lens=picks.counts,
            max_seq_len=need.index_topk,
            sparse_mla_top_k=need.index_topk,
            out=attended[:, None],
            bmm1_scale=need.scale,
            bmm2_scale=1.0,
            backend="trtllm-gen",
            enable_pdl=False,  # An earlier launch in this call writes the table, which PDL could let it read too early.
        )
        return attended
