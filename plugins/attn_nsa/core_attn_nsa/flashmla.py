"""Adapters for FlashMLA's two sparse kernels, as sgl_kernel ships them. Both need heads padded to a multiple of 64."""

import torch
from sgl_kernel import flash_mla
from torch import Tensor

from core.api import AttentionNeed, BuildContext
from core_attn_nsa.absorbed import Absorbed
from core_attn_nsa.indexer import Picks
from core_attn_nsa.pools import Pools


class FlashMLASparse(Absorbed):
    """The `flashmla_sparse` kernel, which reads a BF16 cache."""

    def __init__(self, need: AttentionNeed, context: BuildContext) -> None:
        super().__init__(need, context, 64 if need.heads <= 64 and need.device == "sm90" else 128)

    def attend(self, absorbed: Tensor, pools: Pools, picks: Picks) -> Tensor:
        attended: Tensor = flash_mla.flash_mla_sparse_fwd(
            q=absorbed,
            kv=pools.rows.view(absorbed.dtype).view(-1, 1, absorbed.shape[2]),
            indices=picks.slots[:, None],
            sm_scale=self.need.scale,
            d_v=self.need.latent_dim,
        )[0]
        return attended


class FlashMLAKV(Absorbed):
    """The `flashmla_kv` kernel, which reads the packed FP8 cache. Each query is passed as a separate sequence."""

    most_tokens = 2048  # The library's schedule for a batch must fit in one block's shared memory.

    def __init__(self, need: AttentionNeed, context: BuildContext) -> None:
        super().__init__(need, context, 64 if need.heads <= 64 else 128)

    def attend(self, absorbed: Tensor, pools: Pools, picks: Picks) -> Tensor:
        tokens, heads, _ = absorbed.shape
        # The schedule is computed by a GPU kernel, so a CUDA graph captures it too.
        schedule, splits = flash_mla.get_mla_metadata(
            cache_seqlens=picks.counts,
            num_q_tokens_per_head_k=heads,
            num_heads_k=1,
            num_heads_q=heads,
            is_fp8_kvcache=True,
            topk=self.need.index_topk,
        )
        attended: Tensor = flash_mla.flash_mla_with_kvcache(
            q=absorbed[:, None],
            k_cache=pools.rows.view(torch.float8_e4m3fn)[:, :, None],
            block_table=picks.slots.new_empty((tokens, 0)),  # It is not read, but must be given.
            cache_seqlens=picks.counts,
            head_dim_v=self.need.latent_dim,
            tile_scheduler_metadata=schedule,
            num_splits=splits,
            softmax_scale=self.need.scale,
            causal=False,
            is_fp8_kvcache=True,
            indices=picks.slots[:, None],
        )[0]
        return attended[:, 0]
