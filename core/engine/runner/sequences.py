"""Each request's state on the device. The lengths here are exact, while the host learns them a step late."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from core.api import AttentionBatch, BuildContext, DecodeBatch, Phase, RecurrentBatch
from core.layers.batch import Batch, Span, StepRope
from core.ops import Ops
from core.plan import Plan

Caches = Sequence[Mapping[str, Any]]
"""One model's caches by site, for each cache group that it has: full attention, sliding window, recurrent state."""


class DeviceSequences:
    """The page tables, state slots, lengths and last tokens that the device keeps, by request index."""

    def __init__(self, plan: Plan, context: BuildContext, ops: Ops) -> None:
        rows = plan.max_sequences + 1
        self.last_position = plan.context_length - 1
        self._ops = ops
        self._page_size = plan.kv.page_size
        shape = plan.kv.groups, rows, plan.pages_per_sequence
        self.page_tables = torch.zeros(shape, dtype=torch.int32, device=context.device)
        self.page_table = self.page_tables[0]
        """The page table of the first KV group, whose layers keep every token."""
        self.state_slots = self.page_table.new_zeros(rows) if plan.kv.state else None
        """Each request's slot of recurrent state, if the model has any. Padding has the scratch slot."""
        self.rope_offsets = self.page_table.new_zeros(rows) if plan.mrope else None
        """Under M-RoPE, what each request's images add to the RoPE positions of the tokens that it generates."""
        self._progress = self.page_table.new_zeros((2, rows))
        self.arange = torch.arange(max(rows, plan.step_width), dtype=torch.int32, device=context.device)
        """The numbers 0, 1, 2 and so on, to be sliced where a step would otherwise call `torch.arange`."""

    def requests(self, rows: Tensor) -> DecodeBatch:
        """Look up the current length and last token of each request index."""
        return DecodeBatch(rows, *self._progress.index_select(1, rows).unbind())

    def locate(self, requests: DecodeBatch, ahead: range, rope_offsets: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """Locate new tokens at the offsets `ahead`, counted from each request's length.

        Returns their RoPE positions, their KV slots as `[KV groups, tokens]`, and the requests' lengths with them.
        """
        rows, starts = requests.rows, requests.lengths
        return self._ops.locate(
            self.page_tables, self._page_size, rows, starts, ahead, self.last_position, rope_offsets
        )

    def span(self, phase: Phase, tokens: slice, sequences: AttentionBatch, requests: DecodeBatch | None) -> Span:
        """Build a decode or verify span. `requests` is None for a draft model, which has no recurrent layers."""
        if self.state_slots is None or requests is None:
            return Span(phase, tokens, sequences)
        slots = self.state_slots.index_select(0, requests.rows)
        return Span(phase, tokens, sequences, RecurrentBatch(slots, requests.lengths, sequences.query_starts))

    def batch(
        self,
        positions: Tensor,
        slots: Tensor,
        spans: list[Span],
        caches: Caches,
        dp_max_tokens: int = 0,
        rope: StepRope | None = None,
    ) -> Batch:
        """Build the model's `Batch`. `spans` are the first cache group's, and the others' are derived from them."""
        others = []
        for group, own in enumerate(caches[1:], 1):
            if group < len(slots):
                table = self.page_tables[group]
                paged = [
                    replace(span, sequences=replace(span.sequences, page_table=table), full_page_table=self.page_table)
                    for span in spans
                ]
                others.append(Batch(positions, slots[group], paged, own, dp_max_tokens, rope=rope))
            else:  # Recurrent state has no page table.
                others.append(Batch(positions, slots[0], spans, own, dp_max_tokens))
        return Batch(positions, slots[0], spans, caches[0], dp_max_tokens, others, rope=rope)

    def advance(self, rows: Tensor, lengths: Tensor, last_tokens: Tensor) -> None:
        """Store the requests' new lengths and last tokens."""
        self._ops.advance(self._progress, rows, lengths, last_tokens)
