"""Launches masked attention. It does the dense form's work, but that is less than gathering's for a short prompt."""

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


@dataclass(frozen=True, slots=True)
class Tiles:
    starts: Tensor
    """The bounds of runs of one sequence's tokens."""
    key_starts: Tensor
    """Where each run's sequence begins in `slots`."""
    slots: Tensor


class Masked:
    def __init__(self, need: AttentionNeed, context: BuildContext) -> None:
        plain, squeeze = need.head_dim - need.rope_dim, pressure(need)
        width = need.latent_dim + need.rope_dim + need.heads * (plain + need.value_dim)
        self.bytes_per_key = width * context.dtype.itemsize
        self.tile = 128 // squeeze
        self._attend: dict[str, Any] = {
            "scale": need.scale * math.log2(math.e),
            "PLAIN": plain,
            "ROPE": need.rope_dim,
            "VALUE": need.value_dim,
            "TOPK": need.index_topk,
            "BLOCK_QUERIES": self.tile,
            "BLOCK_KEYS": KEY_BLOCK if squeeze == 1 else KEY_BLOCK // 2,
            "num_warps": 8 if squeeze == 1 else 4,
            "num_stages": 3 if squeeze <= 2 else 2,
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
        """`lengths` is by token."""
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
