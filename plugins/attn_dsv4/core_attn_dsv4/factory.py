"""The factory of the `compressed` layout, which chooses between its PyTorch and its Triton writes."""

from core.api import CPU, E4M3, GPUS_WITHOUT_FP8, AttentionNeed, BuildContext, KVCache
from core_attn_dsv4.cache import Entries, Window


def make_cache(need: AttentionNeed, context: BuildContext, pages: int) -> KVCache:
    """Make a layer's window cache, or for a need without a window, its entry cache.

    The writes are in Triton wherever the `dsv4` backend can run, since PyTorch's could not be captured with it.
    """
    tileable = need.head_dim.bit_count() == 1 and need.index_dim.bit_count() <= 1
    if need.device == CPU or not tileable or (need.kv_dtype == E4M3 and need.device in GPUS_WITHOUT_FP8):
        return (Window if need.window else Entries)(need, context, pages)

    from core_attn_dsv4.fused_cache import FusedEntries, FusedWindow  # A host without a GPU may lack Triton.

    return (FusedWindow if need.window else FusedEntries)(need, context, pages)
