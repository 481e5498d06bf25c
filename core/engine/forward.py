"""The device's half of a step: tensor code that reads nothing back, so that a graph can capture it.

The device keeps each request's length, page table and last token. A decode step is told only its rows.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from core.api import AttentionBatch, BuildContext, KVCache
from core.engine.sampler import Sampler
from core.engine.step import NULL_ROW
from core.layers.batch import Batch, LanguageModel, Span
from core.plan import Plan


@dataclass(frozen=True, slots=True)
class PrefillInputs:
    tokens: Tensor
    positions: Tensor
    slots: Tensor
    rows: Tensor
    lengths: Tensor
    query_starts: Tensor
    sampled_indices: Tensor
    """Of the whole step's tokens, those that a token is sampled after; with their rows and lengths."""
    sampled_rows: Tensor
    sampled_lengths: Tensor


@dataclass(frozen=True, slots=True)
class Forwarded:
    hidden_states: Tensor
    logits: Tensor
    tokens: Tensor
    """The last two are of the sampled rows only."""


class Forward:
    def __init__(
        self, plan: Plan, context: BuildContext, model: LanguageModel, sampler: Sampler, caches: Mapping[str, KVCache]
    ) -> None:
        rows = plan.max_sequences + 1
        self._model = model
        self._sampler = sampler
        self._caches = caches
        self._page_size = plan.kv.page_size
        self.page_table = torch.zeros((rows, plan.pages_per_sequence), dtype=torch.int32, device=context.device)
        self._lengths = self.page_table.new_zeros(rows)
        self._last_tokens = self.page_table.new_zeros(rows)
        self._one_query_each = torch.arange(rows, dtype=torch.int32, device=context.device)

    def __call__(self, decode_rows: Tensor, prefill: PrefillInputs | None) -> Forwarded:
        decoded = len(decode_rows)
        inputs, spans = [], []
        if decoded:
            positions = self._lengths.index_select(0, decode_rows)
            entries = torch.add(positions // self._page_size, decode_rows, alpha=self.page_table.shape[1])
            pages = self.page_table.view(-1).index_select(0, entries)
            slots = torch.add(positions % self._page_size, pages, alpha=self._page_size)
            inputs.append((self._last_tokens.index_select(0, decode_rows), positions, slots))
            rows, lengths = decode_rows, positions + 1
            sequences = AttentionBatch(self.page_table, rows, lengths, self._one_query_each[: decoded + 1])
            spans.append(Span("decode", slice(0, decoded), sequences))
        if prefill:
            inputs.append((prefill.tokens, prefill.positions, prefill.slots))
            sequences = AttentionBatch(self.page_table, prefill.rows, prefill.lengths, prefill.query_starts)
            spans.append(Span("prefill", slice(decoded, None), sequences))
        tokens, positions, slots = inputs[0] if len(inputs) == 1 else map(torch.cat, zip(*inputs, strict=True))

        sampled = hidden_states = self._model.hidden_states(tokens, Batch(positions, slots, spans, self._caches))
        if prefill:
            sampled = hidden_states.index_select(0, prefill.sampled_indices)
            rows = prefill.sampled_rows
            lengths = torch.cat([lengths, prefill.sampled_lengths]) if decoded else prefill.sampled_lengths
        if not len(sampled):
            return Forwarded(hidden_states, sampled, rows)
        logits = self._model.logits(sampled)
        tokens = self._sampler.sample(logits, rows, lengths)
        indices = rows.long()
        self._last_tokens.index_copy_(0, indices, tokens)
        self._lengths.index_copy_(0, indices, lengths)
        self._lengths[NULL_ROW].zero_()
        return Forwarded(hidden_states, logits, tokens)
