"""Gathered attention, in which each query reads only its top-k slots: the interface, and the Triton launcher."""

import math
from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from core.api import E4M3, AttentionNeed, BuildContext
from core.api.kernels.attention import merge
from core.api.kernels.launch import ceil_div, launches_early, multiprocessors
from core_attn_nsa.indexer import Picks
from core_attn_nsa.kernels.gathered import attend
from core_attn_nsa.pools import Pools
from core_attn_nsa.scratch import Scratch
from core_attn_nsa.tiling import power_of_two, pressure

_MOST_SPLITS = 32
_SHARED_HEADS = 32


class Gathered(ABC):
    """The interface of kernels that attend to a list of KV cache slots for each query."""

    bytes_per_token: int
    """The maximum memory per query that `run` allocates or takes from the scratch buffer."""
    held_bytes = 0
    """The memory that the kernel keeps for itself, which is subtracted from the scratch buffer's size."""
    most_tokens = 2**16
    """The maximum number of queries in one call of `run`."""

    @abstractmethod
    def run(
        self, queries: Tensor, pools: Pools, w_k: Tensor, w_v: Tensor, picks: Picks, scratch: Scratch, out: Tensor
    ) -> None:
        """Attend each query to its slots in `picks`, and write `[tokens, heads, value_dim]` to `out`."""


class TritonGathered(Gathered):
    """Gathered attention in Triton. With few queries, it uses split-KV over each query's slots to fill the GPU."""

    def __init__(self, need: AttentionNeed, context: BuildContext) -> None:
        self._latent_dim, self._plain = need.latent_dim, need.head_dim - need.rope_dim
        self._programs = multiprocessors(context.device)
        self.bytes_per_token = need.heads * (2 * need.latent_dim * context.dtype.itemsize + 4)
        # Dequantizing an FP8 cache takes registers, and only Hopper has the shared memory for 64 keys.
        most_heads = 16 if pressure(need) > 1 else 32 if need.kv_dtype == E4M3 else 64
        heads = min(max(power_of_two(need.heads), 16), most_heads)
        keys = 16 if pressure(need) > 1 else 64 if need.device == "sm90" else 32
        self._head_blocks = ceil_div(need.heads, heads)
        self._most_splits = min(ceil_div(need.index_topk, keys), _MOST_SPLITS)
        self._can_share = heads < _SHARED_HEADS <= most_heads
        common: dict[str, Any] = {
            "scale": need.scale * math.log2(math.e),
            "HEADS": need.heads,
            "PLAIN": self._plain,
            "TOPK": need.index_topk,
            "BLOCK_KEYS": keys,
            "num_warps": 8 if heads > 16 or need.kv_dtype == E4M3 else 4,
            "num_stages": 2,
            "launch_pdl": launches_early(),
        }
        self._alone = common | {"SHARED": False, "BLOCK_HEADS": heads}
        self._shared = common | {"SHARED": True, "BLOCK_HEADS": _SHARED_HEADS}

    def run(
        self, queries: Tensor, pools: Pools, w_k: Tensor, w_v: Tensor, picks: Picks, scratch: Scratch, out: Tensor
    ) -> None:
        tokens, heads, _ = queries.shape
        programs = tokens * self._head_blocks
        # If all programs fit on the GPU at once, sharing latent reads saves less than a second launch costs.
        chain = picks.chain if self._can_share and programs > self._programs else 1
        shared_programs = tokens // chain * ceil_div(chain * heads, _SHARED_HEADS)
        splits = min(max(self._programs // (shared_programs if chain > 1 else programs), 1), self._most_splits)
        absorbed = scratch.take(queries.dtype, heads, tokens, self._latent_dim)
        torch.bmm(queries[..., : self._plain].transpose(0, 1), w_k, out=absorbed)
        if splits == 1:
            parts, log_totals = scratch.take(queries.dtype, *absorbed.shape), scratch.take(torch.float32, heads, tokens)
        else:  # These are small: at most one block of heads per SM.
            parts = queries.new_empty((heads, tokens, splits, self._latent_dim))
            log_totals = queries.new_empty((heads, tokens, splits), dtype=torch.float32)
        tensors = pools.latents.values, pools.latents.scales, pools.rotary.values, picks.slots, picks.counts
        arguments = absorbed, queries, *tensors, parts, log_totals, queries.stride(0), chain
        attend[programs, splits](*arguments, **pools.row_shape, **self._alone)
        if chain > 1:
            attend[shared_programs, splits](*arguments, **pools.row_shape, **self._shared)
        if splits > 1:
            merge[(heads * tokens,)](
                parts, log_totals, absorbed, splits, self._latent_dim, _MOST_SPLITS, launch_pdl=launches_early()
            )
        torch.bmm(parts if splits == 1 else absorbed, w_v.mT, out=out.transpose(0, 1))
