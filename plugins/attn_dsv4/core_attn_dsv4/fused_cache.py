"""The caches of `cache.py` with their writes in Triton: one launch each, and no sync with the host."""

from torch import Tensor
from triton import next_power_of_2

from core.api import CompressedBatch, CompressedTransform
from core.api.kernels.launch import launches_early
from core_attn_dsv4.cache import Entries, Window
from core_attn_dsv4.kernels.common import batch_arguments
from core_attn_dsv4.kernels.write import compress, write

_POOLED_AT_ONCE = 32


class FusedWindow(Window):
    """A window cache whose norm, RoPE and stores are one kernel."""

    def write(
        self, kv: Tensor, tails: Tensor | None, positions: Tensor, slots: Tensor, transform: CompressedTransform
    ) -> None:
        need = self.need
        write[(len(kv),)](
            kv, tails, positions, slots, transform.cos_sin, transform.norm_weight, self.keys,
            None if tails is None else self.tails, kv.stride(0), 0 if tails is None else tails.stride(0),
            transform.norm_eps, DIM=need.head_dim, ROPE=need.rope_dim, TAIL=need.tail_dim,
            TAIL_BLOCK=next_power_of_2(need.tail_dim), launch_pdl=launches_early(),
        )  # fmt: skip


class FusedEntries(Entries):
    """An entry cache that runs both of its compressors in one kernel."""

    def compress(self, window: Window, batch: CompressedBatch, tokens: int, transform: CompressedTransform) -> None:
        need, main, index = self.need, transform.compressor, transform.index_compressor
        assert main is not None
        indexing = (self.index_keys, index.bias, index.norm_weight, index.norm_eps) if index else (None,) * 4
        compress[tokens, 2 if index else 1](
            *batch_arguments(batch), batch.sequences.page_table, batch.entry_table, window.tails,
            transform.cos_sin, len(transform.cos_sin), self.keys, main.bias, main.norm_weight, main.norm_eps, *indexing,
            DIM=need.head_dim, INDEX_DIM=need.index_dim, ROPE=need.rope_dim, TAIL=need.tail_dim,
            RATIO=need.compress_ratio, POOLED=need.pooled_tokens, PAGE_SIZE=need.page_size,
            TOKENS_PER_SLOT=need.tokens_per_slot, BLOCK=min(next_power_of_2(need.pooled_tokens), _POOLED_AT_ONCE),
            num_warps=8 if need.pooled_tokens > 8 else 4, launch_pdl=launches_early(),
        )  # fmt: skip
