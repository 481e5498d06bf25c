"""Runs a few tokens past each request's current length, as both drafting and verification do."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from core.api import AttentionBatch, DecodeBatch, Phase, PrefillBatch, Role
from core.api.aliases import former_keywords
from core.api.models import BlockDraftNetwork, DraftNetwork
from core.engine.runner.attention_planner import AttentionPlanner
from core.engine.runner.sequences import Caches, DeviceSequences
from core.layers.batch import Batch, Span


@dataclass(frozen=True, slots=True)
class Extender:
    """Builds the batches that extend requests by a few tokens, for either the target or the draft model."""

    role: Role
    caches: Caches
    state: DeviceSequences
    planner: AttentionPlanner | None
    """Set only if an attention backend needs exact lengths. The host then waits for them before every pass."""
    has_decode: bool = False
    """Whether the model has decode kernels. If not, its verify kernels run single tokens too."""

    def batch(self, requests: DecodeBatch, count: int, offset: int, tree: Tensor | None) -> Batch:
        """Build a batch of `count` tokens a request, from `offset` past its length. `tree` is a tree attention mask."""
        rows, state = requests.rows, self.state
        rope_offsets = state.rope_offsets if self.role == "target" else None
        positions, slots, lengths = state.locate(requests, range(offset, offset + count), rope_offsets)
        if tree is not None:  # A tree node's position follows from its depth, not from its KV slot.
            depths = tree.sum(dim=-1, dtype=torch.int32) - 1
            starts = requests.lengths if rope_offsets is None else requests.lengths + rope_offsets.index_select(0, rows)
            positions = (starts[:, None] + depths).flatten().clamp(max=state.last_position)
        phase: Phase = "decode" if count == 1 and self.has_decode else "verify"
        if self.planner:
            self.planner.uniform(phase, rows.cpu().numpy(), lengths.cpu().numpy(), count, False, self.role)
        sequences = AttentionBatch(state.page_table, rows, lengths, state.arange[: len(rows) + 1] * count, tree)
        span = state.span(phase, slice(None), sequences, requests if self.role == "target" else None)
        return state.batch(positions, slots, [span], self.caches)

    def prefill_batch(self, chunks: PrefillBatch) -> Batch:
        """Build the draft's batch for the prompt chunks that the target has just run."""
        spans = [Span("prefill", slice(None), chunks.sequences)]
        # A worker that builds its own `PrefillBatch` may know only the first KV group.
        slots = chunks.slots[None] if chunks.group_slots is None else chunks.group_slots
        return self.state.batch(chunks.positions, slots, spans, self.caches[: len(slots)], chunks.dp_max_tokens)


class Draft:
    """The `DraftModel` that a speculative worker is given: the draft's network together with its KV caches."""

    def __init__(self, network: DraftNetwork, width: int, extender: Extender) -> None:
        self.width = width
        self.stays_at_end = False
        """Set while a draft that reads the target's KV proposes. No draft token is cached there, so each of its steps
        runs at the last cached position.
        """
        self._network = network
        self._extender = extender

    @former_keywords(features="hidden_states")
    def project(self, hidden_states: Tensor) -> Tensor:
        return self._network.project(hidden_states.flatten(0, -2)).view(*hidden_states.shape[:-1], -1)

    @former_keywords(features="hidden_states")
    def prefill(self, chunks: PrefillBatch, hidden_states: Tensor) -> Tensor:
        return self._network(chunks.following, hidden_states, self._extender.prefill_batch(chunks))

    @former_keywords(features="hidden_states")
    def extend(
        self, requests: DecodeBatch, tokens: Tensor, hidden_states: Tensor, offset: int, tree: Tensor | None = None
    ) -> Tensor:
        if self.stays_at_end:
            requests, offset = replace(requests, lengths=(requests.lengths - 1).clamp_(min=0)), 0
        batch = self._extender.batch(requests, tokens.shape[1], offset, tree)
        return self._network(tokens.flatten(), hidden_states.flatten(0, 1), batch).view(*tokens.shape, -1)

    @former_keywords(features="hidden_states")
    def logits(self, hidden_states: Tensor) -> Tensor:
        return self._network.logits(hidden_states.flatten(0, -2)).view(*hidden_states.shape[:-1], -1)

    def target_tokens(self, tokens: Tensor) -> Tensor:
        return self._network.target_tokens(tokens).int()


class BlockDraft:
    """The `BlockDraftModel` that a speculative worker is given: the draft's network together with its KV caches."""

    def __init__(self, network: BlockDraftNetwork, extender: Extender) -> None:
        self.mask_token = network.mask_token
        self._network = network
        self._extender = extender

    def prefill_context(self, chunks: PrefillBatch) -> None:
        self._network.write_context(chunks.hidden_states, self._extender.prefill_batch(chunks))

    def extend_context(self, requests: DecodeBatch, hidden_states: Tensor) -> None:
        state = self._extender.state
        positions, slots, _ = state.locate(requests, range(hidden_states.shape[1]), None)
        batch = state.batch(positions, slots, [], self._extender.caches)  # No attention runs, so there is no span.
        self._network.write_context(hidden_states.flatten(0, 1), batch)

    def run_block(self, requests: DecodeBatch, tokens: Tensor) -> Tensor:
        batch = self._extender.batch(requests, tokens.shape[1], 0, None)
        return self._network(tokens.flatten(), batch).view(*tokens.shape, -1)

    def logits(self, hidden_states: Tensor) -> Tensor:
        rows = hidden_states.flatten(0, -2).contiguous()
        return self._network.logits(rows).view(*hidden_states.shape[:-1], -1)
