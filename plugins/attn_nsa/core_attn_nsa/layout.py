"""The byte layout of one token in the `sparse_latent` KV cache. This module imports no torch.

A token's row holds its KV latent and then its rotary key. In an FP8 cache the row is packed as FlashMLA reads it: the
e4m3 latent, a float32 scale for each group of 128 values, and the unquantized rotary key. That is 656 bytes for
DeepSeek. The index key is stored in a separate tensor, with one scale per token if it is FP8. A layer
that reuses another's picks has an `index_dim` of 0, and stores neither.
"""

from core.api import E4M3, AttentionNeed, dtype_bytes

NAME = "sparse_latent"
GROUP = 128
"""The number of latent values that share a scale in an FP8 cache."""


def rotary_offset(need: AttentionNeed) -> int:
    """Return the byte offset of the rotary key in a row. FP8 scales are padded to keep vectorized loads aligned."""
    if need.kv_dtype == E4M3:
        return need.latent_dim + 16 * -(-need.latent_dim // (4 * GROUP))
    return need.latent_dim * dtype_bytes(need.kv_dtype)


def unrounded_dtype(need: AttentionNeed) -> str:
    """Return the dtype of the cached values that are not quantized to FP8."""
    return need.dtype if need.kv_dtype == E4M3 else need.kv_dtype


def row_bytes(need: AttentionNeed) -> int:
    """Return the size of one token's row: its latent, any scales, and its rotary key."""
    return rotary_offset(need) + need.rope_dim * dtype_bytes(unrounded_dtype(need))


def bytes_per_token(need: AttentionNeed) -> int:
    """Return one token's total size in one layer: its row, its index key, and the key's scale in an FP8 cache."""
    key_scale = 4 if need.kv_dtype == E4M3 and need.index_dim else 0
    return row_bytes(need) + need.index_dim * dtype_bytes(need.kv_dtype) + key_scale
