"""The sizes of the `compressed` KV layout, whose tensors are in `cache.py`. This module imports no torch."""

from core.api import AttentionNeed, dtype_bytes

NAME = "compressed"


def bytes_per_token(need: AttentionNeed) -> int:
    """Return one token's size in one layer's window cache, or for a need without a window, in its entry cache.

    Tails keep the activations' dtype even in an FP8 cache, because gates go through an exponential.
    """
    if need.window:
        return need.head_dim * dtype_bytes(need.kv_dtype) + need.tail_dim * dtype_bytes(need.dtype)
    return -(-(need.head_dim + need.index_dim) * dtype_bytes(need.kv_dtype) // need.tokens_per_slot)
