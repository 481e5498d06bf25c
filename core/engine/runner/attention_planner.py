"""Gives attention backends the host's view of a step, before the device runs it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from core.api import AttentionNeed, HostBatch, Phase, Role
from core.engine.step import Ints
from core.plan import Binding, Plan


class AttentionPlanner:
    def __init__(self, plan: Plan, kernels: Mapping[Binding, Any]) -> None:
        self.page_tables: Ints = np.zeros((plan.kv.groups, plan.max_sequences + 1, plan.pages_per_sequence), np.int32)
        """The host's copy of the device's."""
        self._kernels = [
            (each.role, each.phase, kernel, self.page_tables[plan.kv.group_of(each.need)])
            for each, kernel in kernels.items()
            if isinstance(each.need, AttentionNeed)
        ]

    def prefill(self, rows: Ints, lengths: Ints, query_starts: Ints) -> None:
        self._plan("prefill", None, rows, lengths, query_starts, captured=False)

    def uniform(
        self, phase: Phase, rows: Ints, lengths: Ints, queries: int, captured: bool, role: Role | None = None
    ) -> None:
        """Every sequence has this many queries. Without a role, both models' backends plan."""
        query_starts = np.arange(0, (len(rows) + 1) * queries, queries, dtype=np.int32)
        self._plan(phase, role, rows, lengths, query_starts, captured)

    def _plan(
        self, phase: Phase, role: Role | None, rows: Ints, lengths: Ints, query_starts: Ints, captured: bool
    ) -> None:
        for kernel_role, kernel_phase, kernel, page_table in self._kernels:
            if kernel_phase == phase and role in (None, kernel_role):
                kernel.plan(HostBatch(page_table, rows, lengths, query_starts, captured))
