"""The adapter between sparse attention and the absorbed-MLA kernels of FlashMLA and TensorRT-LLM."""

from abc import abstractmethod

import torch
from torch import Tensor

from core.api import AttentionNeed, BuildContext
from core_attn_nsa.gathered import Gathered
from core_attn_nsa.indexer import Picks
from core_attn_nsa.pools import Pools
from core_attn_nsa.scratch import Scratch


class Absorbed(Gathered):
    """The base of library kernels that take absorbed queries. It runs the `w_k` GEMM before and the `w_v` GEMM
    after.
    """

    def __init__(self, need: AttentionNeed, context: BuildContext, padded_heads: int) -> None:
        self.need, self._padded_heads = need, padded_heads
        # This covers the queries, the output, and the library's float32 accumulators and softmax statistics.
        self.bytes_per_token = padded_heads * ((4 * need.latent_dim + need.rope_dim) * context.dtype.itemsize + 16)

    @abstractmethod
    def attend(self, absorbed: Tensor, pools: Pools, picks: Picks) -> Tensor:
        """Attend to the selected slots: `[tokens, padded_heads, latent_dim + rope_dim]` in, `[..., latent_dim]` out."""

    def run(
        self, queries: Tensor, pools: Pools, w_k: Tensor, w_v: Tensor, picks: Picks, scratch: Scratch, out: Tensor
    ) -> None:
        (tokens, heads, _), latent, rope = queries.shape, self.need.latent_dim, self.need.rope_dim
        absorbed = scratch.take(queries.dtype, tokens, self._padded_heads, latent + rope)
        torch.bmm(queries[..., :-rope].transpose(0, 1), w_k, out=absorbed[:, :heads, :latent].transpose(0, 1))
        absorbed[:, :heads, latent:] = queries[..., -rope:]
        absorbed[:, heads:].zero_()
        attended = self.attend(absorbed, pools, picks)
        torch.bmm(attended[:, :heads].transpose(0, 1), w_v.mT, out=out.transpose(0, 1))
