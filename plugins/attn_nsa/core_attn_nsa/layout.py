"""The sizes of a cached token.

Its row is the latent and then the rotary key. In an e4m3 cache the row is packed as FlashMLA reads it: the latent's
codes, a float32 scale for each group of them, and the rotary key unrounded. That is 656 bytes for DeepSeek.
The index key lies in a pool of its own, with one scale if it is e4m3.
"""

from core.api import E4M3, AttentionNeed, dtype_bytes

NAME = "sparse_latent"
GROUP = 128


def rotary_offset(need: AttentionNeed) -> int:
    """In bytes. The scales are padded so that vector loads stay aligned."""
    if need.kv_dtype == E4M3:
        return need.latent_dim + 16 * -(-need.latent_dim // (4 * GROUP))
    return need.latent_dim * dtype_bytes(need.kv_dtype)


def unrounded_dtype(need: AttentionNeed) -> str:
    """Of whatever is not kept in e4m3."""
    return need.dtype if need.kv_dtype == E4M3 else need.kv_dtype


def row_bytes(need: AttentionNeed) -> int:
    return rotary_offset(need) + need.rope_dim * dtype_bytes(unrounded_dtype(need))


def bytes_per_token(need: AttentionNeed) -> int:
    return row_bytes(need) + need.index_dim * dtype_bytes(need.kv_dtype) + 4 * (need.kv_dtype == E4M3)
