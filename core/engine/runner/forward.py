"""The device's half of a step: tensor code that reads nothing back, so that a graph can capture it.

The device keeps each request's length, page table and last token. A decode step is told only its rows.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from core.api import AttentionBatch
from core.engine.runner.piecewise import PiecewiseGraphs
from core.engine.runner.sequences import Caches, DeviceSequences
from core.engine.sampling.sampler import Sampler
from core.layers.batch import LanguageModel, Replacements, Span


@dataclass(frozen=True, slots=True)
class PrefillInputs:
    tokens: Tensor
    positions: Tensor
    slots: Tensor
    """`[groups, tokens]`"""
    rows: Tensor
    lengths: Tensor
    query_starts: Tensor
    sampled_indices: Tensor
    """Of the whole step's tokens, those that a token is sampled after; with their rows and lengths."""
    sampled_rows: Tensor
    sampled_lengths: Tensor
    dp_max_tokens: int
    replacements: Replacements | None

    def sequences(self, page_table: Tensor) -> AttentionBatch:
        return AttentionBatch(page_table, self.rows, self.lengths, self.query_starts)


@dataclass(frozen=True, slots=True)
class Forwarded:
    hidden_states: Tensor
    aux_hidden_states: Tensor
    logits: Tensor
    tokens: Tensor
    """The last two are of the sampled rows only."""


@dataclass(frozen=True, slots=True)
class Forward:
    model: LanguageModel
    caches: Caches
    aux_hidden_state_layers: tuple[int, ...]
    state: DeviceSequences
    sampler: Sampler
    piecewise: PiecewiseGraphs

    def __call__(self, decode_rows: Tensor, prefill: PrefillInputs | None) -> Forwarded:
        decoded, state = len(decode_rows), self.state
        inputs, spans = [], []
        if decoded:
            rows, requests = decode_rows, state.requests(decode_rows)
            positions, slots, lengths = state.locate(requests, range(1))
            inputs.append((requests.last_tokens, positions, slots))
            sequences = AttentionBatch(state.page_table, rows, lengths, state.counting[: decoded + 1])
            spans.append(Span("decode", slice(0, decoded), sequences))
        if prefill:
            inputs.append((prefill.tokens, prefill.positions, prefill.slots))
            own = slice(decoded, decoded + len(prefill.tokens))
            spans.append(Span("prefill", own, prefill.sequences(state.page_table)))
        joined = (torch.cat(parts, dim=-1) for parts in zip(*inputs, strict=True))
        tokens, positions, slots = inputs[0] if len(inputs) == 1 else joined

        batch = state.batch(positions, slots, spans, self.caches, prefill.dp_max_tokens if prefill else 0)
        if prefill and prefill.replacements:
            batch = replace(batch, replacements=prefill.replacements)
        if prefill and not prefill.replacements and len(tokens) <= self.piecewise.largest:
            hidden_states, aux_hidden_states = self.piecewise.run(tokens, slots, batch)
        else:
            hidden_states, aux_hidden_states = self.model(tokens, batch, self.aux_hidden_state_layers)
        sampled = hidden_states
        if prefill:
            sampled = hidden_states.index_select(0, prefill.sampled_indices)
            rows = prefill.sampled_rows
            lengths = torch.cat([lengths, prefill.sampled_lengths]) if decoded else prefill.sampled_lengths
        if not len(sampled):
            return Forwarded(hidden_states, aux_hidden_states, sampled, rows)
        logits = self.model.logits(sampled)
        tokens = self.sampler.sample(logits, rows, lengths)
        state.advance(rows, lengths, tokens)
        return Forwarded(hidden_states, aux_hidden_states, logits, tokens)
