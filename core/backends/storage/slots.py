"""Helpers that both built-in KV layouts use to write and move cache slots."""

import torch
from torch import Tensor

from core.api import E4M3, GPUS_WITHOUT_FP8, AttentionNeed, BuildContext


def fuses_write(need: AttentionNeed, context: BuildContext) -> bool:
    """Return whether to write the cache with the fused Triton kernel. It cannot write e4m3 on GPUs without FP8."""
    return context.fused_ops and not (need.kv_dtype == E4M3 and need.device in GPUS_WITHOUT_FP8)


def store(pool: Tensor, slots: Tensor, values: Tensor) -> None:
    """Write `values` to `slots` of a `[pages, page_size, ...]` tensor, saturating them if it is FP8."""
    if pool.dtype == torch.float8_e4m3fn:
        limit = torch.finfo(pool.dtype).max  # Casting a larger value to e4m3 gives NaN.
        values = values.clamp(-limit, limit)
    pool.flatten(0, 1)[slots] = values.to(pool.dtype)


def move(pool: Tensor, sources: Tensor, destinations: Tensor) -> None:
    """Copy slots within a `[pages, page_size, ...]` tensor. `sources` and `destinations` may overlap."""
    slots = pool.flatten(0, 1).view(torch.uint8)  # `index_copy_` does not take e4m3.
    slots.index_copy_(0, destinations, slots.index_select(0, sources))
