"""The device's half of a step: tensor code that never syncs with the host, so that a CUDA graph can capture it.

The device keeps each request's length, page table and last token, so a decode step needs only request indices.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from core.api import AttentionBatch, Phase, RecurrentBatch
from core.engine.runner.media import StepMedia
from core.engine.runner.piecewise import PiecewiseGraphs
from core.engine.runner.sequences import Caches, DeviceSequences
from core.engine.sampling.sampler import Sampler
from core.layers.batch import Batch, Span
from core.layers.model import LanguageModel


@dataclass(frozen=True, slots=True)
class PrefillInputs:
    """A step's prompt chunks, laid end to end and uploaded to the device."""

    tokens: Tensor
    positions: Tensor
    rope_positions: Tensor
    """The positions as the target model's RoPE counts them, which differs after an image under M-RoPE."""
    slots: Tensor
    """The KV cache slot of each token, `[KV groups, tokens]`."""
    rows: Tensor
    """The request index of each chunk."""
    lengths: Tensor
    query_starts: Tensor
    sampled_indices: Tensor
    """The indices, among all the step's tokens, of those after which a token is sampled."""
    sampled_rows: Tensor
    """The request index for each of `sampled_indices`."""
    sampled_lengths: Tensor
    """The length of each prompt that ends in this step."""
    needs_every_token: bool
    """Whether the pass must compute the final hidden states of every token, and not only of the sampled ones."""
    dp_max_tokens: int
    media: StepMedia | None
    recurrent: RecurrentBatch[Tensor] | None
    lookahead: Tensor | None = None

    def sequences(self, page_table: Tensor) -> AttentionBatch:
        return AttentionBatch(page_table, self.rows, self.lengths, self.query_starts, lookahead=self.lookahead)


@dataclass(frozen=True, slots=True)
class ForwardOutput:
    """The results of one forward pass."""

    hidden_states: Tensor
    """The final hidden states. Without `PrefillInputs.needs_every_token`, they may be only the sampled tokens'."""
    aux_hidden_states: Tensor
    """The hidden states that a draft model reads."""
    logits: Tensor
    tokens: Tensor
    """The sampled tokens. Unlike the hidden states, these and `logits` have one entry for each sampled request."""


@dataclass(frozen=True, slots=True)
class Forward:
    """One forward pass of the target model over a mixed batch, followed by sampling."""

    model: LanguageModel
    caches: Caches
    aux_hidden_state_layers: tuple[int, ...]
    state: DeviceSequences
    sampler: Sampler
    piecewise: PiecewiseGraphs
    decode_phase: Phase
    """The phase whose kernels run the decoding requests. Under speculation the target has only verify kernels."""

    def __call__(self, decode_rows: Tensor, prefill: PrefillInputs | None) -> ForwardOutput:
        """Run the decoding requests and the prompt chunks together, sample, and advance the device's state."""
        decoded, state = len(decode_rows), self.state
        inputs, spans = [], []
        if decoded:
            rows, requests = decode_rows, state.requests(decode_rows)
            positions, slots, lengths = state.locate(requests, range(1), state.rope_offsets)
            inputs.append((requests.last_tokens, positions, slots))
            sequences = AttentionBatch(state.page_table, rows, lengths, state.arange[: decoded + 1])
            spans.append(state.span(self.decode_phase, slice(0, decoded), sequences, requests))
        if prefill:
            inputs.append((prefill.tokens, prefill.rope_positions, prefill.slots))
            own = slice(decoded, decoded + len(prefill.tokens))
            spans.append(Span("prefill", own, prefill.sequences(state.page_table), prefill.recurrent))
        joined = (torch.cat(parts, dim=-1) for parts in zip(*inputs, strict=True))
        tokens, positions, slots = inputs[0] if len(inputs) == 1 else joined

        media = prefill.media if prefill else None
        rope = media.rope(positions) if media and media.rope else None
        batch = state.batch(positions, slots, spans, self.caches, prefill.dp_max_tokens if prefill else 0, rope)
        if media:
            batch = replace(batch, replacements=media.replacements)
        hidden_states, aux_hidden_states, sampled = self._run_model(tokens, slots, batch, prefill)
        if prefill:
            rows = prefill.sampled_rows
            lengths = torch.cat([lengths, prefill.sampled_lengths]) if decoded else prefill.sampled_lengths
        if not (len(sampled) and self.model.has_head):
            return ForwardOutput(hidden_states, aux_hidden_states, sampled, rows)
        logits = self.model.logits(sampled)
        tokens = self.sampler.sample(logits, rows, lengths)
        state.advance(rows, lengths, tokens)
        return ForwardOutput(hidden_states, aux_hidden_states, logits, tokens)

    def _run_model(
        self, tokens: Tensor, slots: Tensor, batch: Batch, prefill: PrefillInputs | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the final and the auxiliary hidden states, and the final ones of the tokens that are sampled from."""
        if prefill and not prefill.media and len(tokens) <= self.piecewise.largest:
            hidden_states, aux_hidden_states = self.piecewise.run(tokens, slots, batch)
        elif prefill and not prefill.needs_every_token:
            sampled = self.model.for_tokens(prefill.sampled_indices, tokens, batch)
            return sampled, sampled, sampled
        else:
            hidden_states, aux_hidden_states = self.model(tokens, batch, self.aux_hidden_state_layers)
        sampled = hidden_states.index_select(0, prefill.sampled_indices) if prefill else hidden_states
        return hidden_states, aux_hidden_states, sampled
