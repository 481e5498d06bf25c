"""The reference block-sparse attention kernel, in plain float32 PyTorch."""

from itertools import pairwise

import torch
from torch import Tensor

from core.api import AttentionBatch, HostBatch, LayerParameters
from core_minimax_m3.attention.cache import IndexedCache
from core_minimax_m3.attention.kernel import Kernel

_SCORES_AT_ONCE = 2**24


class TorchBlockSparse(Kernel):
    """Block-sparse attention for any device. It computes every score, and masks the blocks that were not picked."""

    def plan(self, batch: HostBatch) -> None:
        """Do nothing: `run` copies the batch's metadata back from the device."""

    def run_with(
        self,
        queries: Tensor,
        index_queries: Tensor,
        cache: IndexedCache,
        batch: AttentionBatch,
        out: Tensor,
        layer: LayerParameters,
    ) -> None:
        need, page_size = self.need, self.need.page_size
        sequences = zip(batch.rows.tolist(), batch.lengths.tolist(), pairwise(batch.query_starts.tolist()), strict=True)
        for row, length, (start, stop) in sequences:
            positions = torch.arange(length, device=queries.device)
            slots = batch.page_table[row, positions // page_size] * page_size + positions % page_size
            keys, values, index_keys = (pool[slots].float() for pool in (cache.keys, cache.values, cache.index_keys))
            keys, values = keys * layer.kv_scales.keys, values * layer.kv_scales.values
            at_once = max(_SCORES_AT_ONCE // (need.heads * length), 1)
            for first in range(start, stop, at_once):
                tokens, own = slice(first, min(first + at_once, stop)), positions[first - stop :][:at_once]
                picked = self._pick(index_queries[tokens].float(), index_keys[:, 0], own)
                visible = picked[..., positions // need.index_block] & (positions <= own[:, None, None])
                grouped = queries[tokens].float().unflatten(1, (need.kv_heads, need.group_size))
                scores = torch.einsum("qhgd,khd->qhgk", grouped, keys) * need.scale
                probs = scores.masked_fill_(~visible[:, :, None], -torch.inf).softmax(dim=-1)
                out[tokens] = torch.einsum("qhgk,khd->qhgd", probs, values).flatten(1, 2)

    def _pick(self, index_queries: Tensor, index_keys: Tensor, positions: Tensor) -> Tensor:
        """Return whether each query picks each block, as `[queries, kv_heads, blocks]`. Later blocks fill up a few."""
        size = self.need.index_block
        scores = torch.nn.functional.pad(index_queries @ index_keys.T, (0, -len(index_keys) % size))
        scores = scores.unflatten(2, (-1, size)).amax(dim=3)
        distances = positions[:, None, None] // size - torch.arange(scores.shape[2], device=scores.device)
        scores.masked_fill_(distances < 0, -torch.inf).masked_fill_(distances == 0, torch.inf)
        best = scores.argsort(dim=2, descending=True, stable=True)[..., : self.need.index_topk // size]
        return torch.zeros_like(scores, dtype=torch.bool).scatter_(2, best, True)
