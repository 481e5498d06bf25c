"""Calls each attention backend's `plan` with the host's view of a step, before the device runs that step."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from core.api import AttentionNeed, HostBatch, Phase, Role
from core.engine.step import Ints
from core.plan import Binding, Plan


class AttentionPlanner:
    """Keeps a host copy of the page tables, and passes each step's metadata to the attention kernels."""

    def __init__(self, plan: Plan, kernels: Mapping[Binding, Any]) -> None:
        self.page_tables: Ints = np.zeros((plan.kv.groups, plan.max_sequences + 1, plan.pages_per_sequence), np.int32)
        """The host's copy of the device's page tables, `[KV groups, request indices, pages]`."""
        self._kernels = [
            (each, kernel, self.page_tables[plan.kv.group_of(each.need)])
            for each, kernel in kernels.items()
            if isinstance(each.need, AttentionNeed)
        ]

    def prefill(self, rows: Ints, lengths: Ints, query_starts: Ints, lookahead: Ints | None = None) -> None:
        """Have the prefill kernels prepare for a step's prompt chunks."""
        self._plan("prefill", None, rows, lengths, query_starts, captured=False, lookahead=lookahead)

    def uniform(
        self, phase: Phase, rows: Ints, lengths: Ints, queries: int, captured: bool, role: Role | None = None
    ) -> None:
        """Have a phase's kernels prepare for a batch in which every sequence has `queries` queries.

        If `role` is None, the kernels of both the target and the draft model prepare.
        """
        query_starts = np.arange(0, (len(rows) + 1) * queries, queries, dtype=np.int32)
        self._plan(phase, role, rows, lengths, query_starts, captured)

    def _plan(
        self,
        phase: Phase,
        role: Role | None,
        rows: Ints,
        lengths: Ints,
        query_starts: Ints,
        captured: bool,
        lookahead: Ints | None = None,
    ) -> None:
        tokens = max(int(query_starts[-1]), 1)
        for binding, kernel, page_table in self._kernels:
            low, high = binding.tokens
            if binding.phase == phase and role in (None, binding.role) and low <= tokens <= high:
                kernel.plan(HostBatch(page_table, rows, lengths, query_starts, captured, lookahead))
