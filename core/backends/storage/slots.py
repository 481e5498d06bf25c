"""What the layouts share about writing to a cache."""

import torch
from torch import Tensor

from core.api import E4M3, GPUS_WITHOUT_FP8, AttentionNeed, BuildContext


def fuses_write(need: AttentionNeed, context: BuildContext) -> bool:
    return context.fused_ops and not (need.kv_dtype == E4M3 and need.device in GPUS_WITHOUT_FP8)


def store(pool: Tensor, slots: Tensor, values: Tensor) -> None:
    if pool.dtype == torch.float8_e4m3fn:
        limit = torch.finfo(pool.dtype).max  # Beyond it, a cast gives NaN.
        values = values.clamp(-limit, limit)
    pool.flatten(0, 1)[slots] = values.to(pool.dtype)


def move(pool: Tensor, sources: Tensor, destinations: Tensor) -> None:
    slots = pool.flatten(0, 1).view(torch.uint8)  # `index_copy_` does not take e4m3.
    slots.index_copy_(0, destinations, slots.index_select(0, sources))
