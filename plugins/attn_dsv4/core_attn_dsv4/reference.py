"""Compressed attention in plain PyTorch, for a CPU. It works through blocks of queries, to bound its memory."""

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from core.api import CompressedBatch, CompressedKernel, CompressedQueries, CompressedTransform, HostBatch
from core_attn_dsv4.addressing import Sequence, angles_at, rotate, sequences_of, slots_of
from core_attn_dsv4.cache import Entries, Window

_VALUES_AT_ONCE = 2**24


class TorchCompressed(CompressedKernel[Window, Entries]):
    """The `dsv4_torch` backend's kernel. Each query gathers the keys that it sees, and attends to them in float32."""

    def plan(self, batch: HostBatch) -> None:
        """Do nothing, since `run` reads the exact lengths from the device."""

    def run(
        self,
        queries: CompressedQueries,
        window: Window,
        entries: Entries | None,
        transform: CompressedTransform,
        batch: CompressedBatch,
        out: Tensor,
    ) -> None:
        need = self.need
        for each in sequences_of(batch):
            count = each.length // need.compress_ratio if entries else 0
            attended = need.window + min(count, need.index_topk or count)
            per_query = attended * (need.head_dim + need.heads) + count * need.index_heads
            block = max(_VALUES_AT_ONCE // per_query, 1)
            for first in range(each.first, each.length, block):
                positions = torch.arange(first, min(first + block, each.length), device=out.device)
                tokens = positions + (each.start - each.first)
                angles = angles_at(transform.cos_sin, positions)[:, None]
                keys, seen = self._window_keys(window, each, positions)
                if entries and count:
                    rows, visible = self._entry_rows(entries, each, positions, queries, tokens, angles)
                    keys = torch.cat([keys, entries.keys.flatten(0, 1)[rows].float()], dim=1)
                    seen = torch.cat([seen, visible], dim=1)
                q = rotate(rms_norm(queries.heads[tokens].float(), [need.head_dim], eps=transform.norm_eps), angles)
                logits = (q @ keys.mT * need.scale).masked_fill(~seen[:, None], -torch.inf)
                log_total = logits.logsumexp(dim=2).logaddexp(transform.sinks)
                attention = (logits - log_total[:, :, None]).exp() @ keys
                out[tokens] = rotate(attention, angles, inverse=True).to(out.dtype)

    def _window_keys(self, window: Window, sequence: Sequence, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Return each query's window as `[queries, keys, head_dim]`, and which of those keys exist."""
        earlier = positions[:, None] - torch.arange(min(self.need.window, sequence.length), device=positions.device)
        slots = slots_of(earlier.clamp(min=0), sequence.window_pages, self.need.page_size)
        return window.keys.flatten(0, 1)[slots].float(), earlier >= 0

    def _entry_rows(
        self,
        entries: Entries,
        sequence: Sequence,
        positions: Tensor,
        queries: CompressedQueries,
        tokens: Tensor,
        angles: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """Return the rows of the entries that each query may attend to, and which of those it sees."""
        need = self.need
        numbers = torch.arange(sequence.length // need.compress_ratio, device=positions.device)
        rows = entries.rows_of(numbers, sequence.entry_pages)
        visible = numbers < (positions[:, None] + 1) // need.compress_ratio
        if queries.index_heads is None or queries.index_weights is None or len(numbers) <= need.index_topk:
            return rows.expand_as(visible), visible
        keys = entries.index_keys.flatten(0, 1)[rows].float()
        by_head = (rotate(queries.index_heads[tokens].float(), angles) @ keys.T).relu()
        scores = (queries.index_weights[tokens, None].float() @ by_head)[:, 0].masked_fill(~visible, -torch.inf)
        picks = scores.argsort(dim=1, descending=True, stable=True)[:, : need.index_topk]
        return rows[picks], visible.gather(1, picks)
