"""The two caches of the `compressed` layout, with their writes in plain PyTorch.

All that they hold is in tensors of `[pages, rows in a page, width]`, so copying a page of each copies its whole state.
"""

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from core.api import (
    AttentionNeed,
    BuildContext,
    CompressedBatch,
    CompressedTransform,
    Compressor,
    EntryCache,
    KVBuffer,
    WindowCache,
    torch_dtype,
)
from core_attn_dsv4.addressing import angles_at, rotate, sequences_of, slots_of


class Window(WindowCache):
    """One layer's recent tokens."""

    def __init__(self, need: AttentionNeed, context: BuildContext, pages: int) -> None:
        self.need = need
        self.keys = _pool(pages, need.page_size, need.head_dim, need.kv_dtype, context)
        """Each token's key, which is also its value, after its norm and RoPE."""
        self.tails = _pool(pages, need.page_size, need.tail_dim, need.dtype, context)
        """Each token's compressor inputs, without the position bias."""

    def write(
        self, kv: Tensor, tails: Tensor | None, positions: Tensor, slots: Tensor, transform: CompressedTransform
    ) -> None:
        normed = rms_norm(kv.float(), kv.shape[1:], transform.norm_weight, transform.norm_eps)
        _store(self.keys, slots, rotate(normed, transform.cos_sin[positions]))
        if tails is not None:
            _store(self.tails, slots, tails)

    def move(self, sources: Tensor, destinations: Tensor) -> None:
        _move([self.keys, self.tails], sources, destinations)

    def buffers(self) -> list[KVBuffer]:
        return [KVBuffer("keys", self.keys), KVBuffer("tails", self.tails)]


class Entries(EntryCache[Window]):
    """One layer's compressed entries. An entry's row is the slot of its last token, divided by `tokens_per_slot`."""

    def __init__(self, need: AttentionNeed, context: BuildContext, pages: int) -> None:
        self.need, rows = need, need.page_size // need.tokens_per_slot
        self.keys = _pool(pages, rows, need.head_dim, need.kv_dtype, context)
        self.index_keys = _pool(pages, rows, need.index_dim, need.kv_dtype, context)

    def rows_of(self, numbers: Tensor, pages: Tensor) -> Tensor:
        """Return the rows of a sequence's entries with these numbers, given its row of the page table."""
        last_tokens = (numbers + 1) * self.need.compress_ratio - 1
        return slots_of(last_tokens, pages, self.need.page_size) // self.need.tokens_per_slot

    def compress(self, window: Window, batch: CompressedBatch, tokens: int, transform: CompressedTransform) -> None:
        need, ratio, device = self.need, self.need.compress_ratio, self.keys.device
        for each in sequences_of(batch):
            if not len(numbers := torch.arange(each.first // ratio, each.length // ratio, device=device)):
                continue
            positions = (numbers[:, None] + 1) * ratio + torch.arange(-need.pooled_tokens, 0, device=device)
            tails = window.tails.flatten(0, 1)[slots_of(positions.clamp(min=0), each.window_pages, need.page_size)]
            rows, angles = self.rows_of(numbers, each.entry_pages), angles_at(transform.cos_sin, numbers * ratio)
            parts = tails.float().tensor_split([need.tail_dim - 4 * need.index_dim], dim=2)
            compressors = transform.compressor, transform.index_compressor
            for pool, inputs, compressor in zip((self.keys, self.index_keys), parts, compressors, strict=True):
                if compressor:
                    _store(pool, rows, rotate(_compress(inputs, positions, compressor), angles))

    def move(self, sources: Tensor, destinations: Tensor) -> None:
        step = self.need.tokens_per_slot
        _move([self.keys, self.index_keys], sources // step, destinations // step)

    def buffers(self) -> list[KVBuffer]:
        return [KVBuffer("keys", self.keys), KVBuffer("index_keys", self.index_keys)]


def _compress(inputs: Tensor, positions: Tensor, compressor: Compressor) -> Tensor:
    """Pool and normalize `inputs`, `[entries, pooled tokens, values + gates]`. A negative position has no token."""
    ratio, (values, gates) = len(compressor.bias), inputs.chunk(2, dim=2)
    gates = (gates + compressor.bias[positions % ratio]).masked_fill(positions[:, :, None] < 0, -torch.inf)
    if (dim := len(compressor.norm_weight)) < values.shape[2]:
        values, gates = (torch.cat([each[:, :ratio, :dim], each[:, ratio:, dim:]], dim=1) for each in (values, gates))
    return rms_norm((gates.softmax(dim=1) * values).sum(dim=1), [dim], compressor.norm_weight, compressor.norm_eps)


def _pool(pages: int, rows: int, width: int, dtype: str, context: BuildContext) -> Tensor:
    return torch.zeros((pages, rows, width), dtype=torch_dtype(dtype), device=context.device)


def _store(pool: Tensor, rows: Tensor, values: Tensor) -> None:
    limit = torch.finfo(pool.dtype).max if pool.itemsize == 1 else torch.inf  # A larger value would be NaN in e4m3.
    pool.flatten(0, 1)[rows] = values.clamp(-limit, limit).to(pool.dtype)


def _move(pools: list[Tensor], sources: Tensor, destinations: Tensor) -> None:
    for rows in (each.flatten(0, 1).view(torch.uint8) for each in pools if each.numel()):
        rows[destinations] = rows[sources]
