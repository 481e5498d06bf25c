"""The launcher of masked attention, which computes dense expanded MLA and masks out the keys outside the top k.

For a short prompt this is less work than gathering each query's top-k latents.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from core.api import AttentionNeed, BuildContext
from core_attn_nsa.kernels.masked import attend, line_up
from core_attn_nsa.pools import Pools
from core_attn_nsa.scratch import Scratch
from core_attn_nsa.tiling import KEY_BLOCK, pressure

_LINED_UP_AT_ONCE = 16
_USUAL_WIDTH = 192 + 128
"""The size of a key and a value in DeepSeek V3.2, for which the tiles are sized. GLM-5's take 512."""


@dataclass(frozen=True, slots=True)
class Tiles:
    """The query tiles of a masked pass, and the keys that they attend to."""

    starts: Tensor
    """The boundaries of the query tiles. The tokens of a tile belong to one sequence."""
    key_starts: Tensor
    """For each tile, the index in `slots` at which its sequence's keys start."""
    slots: Tensor
    """The KV cache slot of every key, with each sequence padded to whole blocks."""


class Masked:
    """Masked attention in Triton, for prefill."""

    def __init__(self, need: AttentionNeed, context: BuildContext) -> None:
        plain, shrink = need.head_dim - need.rope_dim, pressure(need)
        width = need.latent_dim + need.rope_dim + need.heads * (plain + need.value_dim)
        self.bytes_per_key = width * context.dtype.itemsize
        is_wide = need.head_dim + need.value_dim > _USUAL_WIDTH
        if is_wide and shrink > 1:  # Otherwise it is enough to halve the block of keys.
            shrink *= 2
        self.tile = 128 // shrink
        self._attend: dict[str, Any] = {
            "scale": need.scale * math.log2(math.e),
            "PLAIN": plain,
            "TAIL": plain - (1 << plain.bit_length() - 1),
            "ROPE": need.rope_dim,
            "VALUE": need.value_dim,
            "TOPK": need.index_topk,
            "BLOCK_QUERIES": self.tile,
            "BLOCK_KEYS": KEY_BLOCK if shrink == 1 and not is_wide else KEY_BLOCK // 2,
            "num_warps": 8 if shrink == 1 else 4,
            "num_stages": 3 if shrink <= 2 else 2 if shrink <= 4 else 1,
        }

    def run(
        self,
        queries: Tensor,
        pools: Pools,
        w_k: Tensor,
        w_v: Tensor,
        lengths: Tensor,
        tiles: Tiles,
        mask: Tensor,
        scratch: Scratch,
        out: Tensor,
    ) -> None:
        """Expand the latents and attend under the indexer's `mask`. `lengths` has the KV length that each token
        sees.
        """
        heads, keys, shape = queries.shape[1], tiles.slots.shape[0], pools.row_shape
        latents, rotary = (scratch.take(queries.dtype, keys, shape[part]) for part in ("LATENT", "ROPE"))
        cached = pools.latents.values, pools.latents.scales, pools.rotary.values
        line_up[(keys // _LINED_UP_AT_ONCE,)](
            *cached, tiles.slots, latents, rotary, **shape, BLOCK_KEYS=_LINED_UP_AT_ONCE
        )
        plain, values = (
            torch.bmm(latents.expand(heads, -1, -1), w.mT, out=scratch.take(queries.dtype, heads, keys, w.shape[1]))
            for w in (w_k, w_v)
        )
        attend[heads, tiles.key_starts.shape[0]](
            queries,
            plain,
            rotary,
            values,
            mask,
            out,
            lengths,
            tiles.starts,
            tiles.key_starts,
            queries.stride(0),
            out.stride(0),
            mask.stride(0),
            keys,
            **self._attend,
        )
