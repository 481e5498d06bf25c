"""The reference sparse MLA kernel, in plain float32 PyTorch."""

from collections.abc import Callable
from functools import cache as once
from itertools import pairwise

import torch
from torch import Tensor

from core.api import AttentionBatch, HostBatch, IndexQueries, IndexRope
from core_attn_nsa.cache import SparseCache
from core_attn_nsa.kernel import Kernel
from core_attn_nsa.pools import Pool, Pools
from core_attn_nsa.rope import rotate_index

_BLOCK_ELEMENTS = 2**22
_MOST_QUERIES = 128
_MASKED = -(2**63)


class TorchSparseMLA(Kernel):
    """Sparse MLA for any device. It works on blocks of queries and keys, so long sequences need little memory."""

    def plan(self, batch: HostBatch) -> None:
        """Do nothing: `run` copies the batch's metadata back from the device."""

    def run_sharing(
        self,
        queries: Tensor,
        index: Callable[[], IndexQueries] | None,
        cache: SparseCache,
        w_k: Tensor,
        w_v: Tensor,
        batch: AttentionBatch,
        out: Tensor,
        picks: Tensor | None,
    ) -> None:
        need, index, matrices = self.need, once(index) if index else None, (w_k.float(), w_v.float())
        gathered = need.index_topk * max(need.latent_dim + need.rope_dim, need.heads)
        at_once = min(max(_BLOCK_ELEMENTS // gathered, 1), _MOST_QUERIES)
        sequences = zip(batch.rows.tolist(), batch.lengths.tolist(), pairwise(batch.query_starts.tolist()), strict=True)
        for sequence, (row, length, (start, stop)) in enumerate(sequences):
            positions = torch.arange(length, device=queries.device)
            slots = batch.page_table[row, positions // need.page_size] * need.page_size + positions % need.page_size
            for first in range(start, stop, at_once):
                tokens = slice(first, min(first + at_once, stop))
                visible = positions <= positions[first - stop :][:at_once, None]
                if batch.tree is not None:
                    span = min(batch.tree.shape[2], length)
                    visible[:, -span:] &= batch.tree[sequence, first - start :][:at_once, -span:]
                kept = None if picks is None else picks[tokens, : need.index_topk]
                if (seen := length - stop + tokens.stop) <= need.index_topk:
                    chosen = positions[None, :seen]
                elif index:
                    keys = cache.pools.index_keys
                    chosen = _pick(index()[tokens], keys, slots[:seen], visible, need.index_topk, need.index_rope)
                    if kept is not None:
                        kept.copy_(chosen)
                else:
                    assert kept is not None
                    chosen = kept.long()
                picked = visible.gather(1, chosen.expand(len(visible), -1))
                out[tokens] = self._attend(queries[tokens].float(), cache.pools, slots[chosen], picked, *matrices)

    def _attend(self, queries: Tensor, pools: Pools, slots: Tensor, picked: Tensor, w_k: Tensor, w_v: Tensor) -> Tensor:
        plain, rotary = queries[..., : -self.need.rope_dim], queries[..., -self.need.rope_dim :]
        latents = pools.latents.read(slots)
        scores = torch.einsum("thd,hdl->thl", plain, w_k) @ latents.mT + rotary @ pools.rotary.read(slots).mT
        probs = (scores * self.need.scale).masked_fill(~picked[:, None], -torch.inf).softmax(dim=-1)
        return torch.einsum("thl,hdl->thd", probs @ latents, w_v)


def _pick(index: IndexQueries, keys: Pool, slots: Tensor, visible: Tensor, topk: int, style: IndexRope) -> Tensor:
    """Return each query's top-k positions. If it sees fewer than k, masked positions fill the rest."""
    queries = rotate_index(index.queries.float(), index.cos_sin[index.positions][:, None], style)
    weights = index.weights.float()[:, None]
    at_once = max(_BLOCK_ELEMENTS // max(weights.numel(), queries.shape[2]), 1)
    best = picks = slots.new_empty((len(queries), 0), dtype=torch.int64)
    for positions in torch.arange(len(slots), device=slots.device).split(at_once):
        scores = (weights @ (queries @ keys.read(slots[positions]).T).relu_())[:, 0]
        ranks = torch.cat([best, _ranks(scores, positions).masked_fill_(~visible[:, positions], _MASKED)], dim=1)
        best, kept = ranks.topk(min(topk, ranks.shape[1]), sorted=False)
        picks = torch.cat([picks, positions.expand_as(scores)], dim=1).gather(1, kept)
    return picks


def _ranks(scores: Tensor, positions: Tensor) -> Tensor:
    """Map scores to integers with the same order. The earlier position wins a tie, so chunking cannot change top-k."""
    bits = scores.view(torch.int32).long()
    return (torch.where(bits < 0, -(2**31) - bits, bits) << 32) - positions
