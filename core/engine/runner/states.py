"""The recurrent layers' state on the device: the slots of running requests, and the snapshots."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from core.api import RecurrentBatch, RecurrentNeed, RecurrentState
from core.engine.runner.buffers import Buffer, state_buffers
from core.engine.runner.sequences import DeviceSequences
from core.engine.step import Ints, StateChanges
from core.engine.transfer import upload_ints
from core.layers.recurrent import Recurrent, commit
from core.plan import Binding, Plan


@dataclass(frozen=True, slots=True)
class _Verified:
    """A verify pass whose accepted tokens are not yet in the states."""

    rows: Ints
    counts: Tensor
    """How many tokens each request keeps. Resampling under a grammar lowers them in place."""
    changes: StateChanges


class RecurrentStates:
    """Owns every recurrent layer's state, and does a step's work on it that lies outside the forward pass."""

    def __init__(
        self,
        plan: Plan,
        layers: Sequence[Recurrent],
        kernels: Mapping[Binding, Any],
        sequences: DeviceSequences,
        slots: int,
    ) -> None:
        """Allocate `slots` slots, not counting the scratch slot."""
        self._layers = layers
        self._sequences = sequences
        self._device = sequences.page_table.device
        self._slots = np.zeros(plan.max_sequences + 1, np.int32)
        """The host's copy of `DeviceSequences.state_slots`."""
        self._verified: _Verified | None = None
        self._prefill_kernels = []
        self._stacks: list[Tensor] = []
        """What a snapshot holds, as `[layers, slots, ...]`, so that one launch copies a slot in all layers."""
        self.by_site: dict[str, RecurrentState] = {}
        self.buffers: list[Buffer] = []
        for binding, kernel in kernels.items():
            if isinstance(need := binding.need, RecurrentNeed) and need.phase == "prefill":
                self._prefill_kernels.append(kernel)
                self._allocate(need, binding.sites, slots + 1)

    def apply(self, changes: StateChanges) -> None:
        """Get the states ready for a step: commit the last one's draft tokens, then assign and copy slots."""
        self.settle()
        if changes.slots:
            self._slots[list(changes.slots)] = list(changes.slots.values())
            assert self._sequences.state_slots is not None
            self._sequences.state_slots.copy_(upload_ints([self._slots], self._device)[0])
        for source, destination in changes.copies:
            for stack in self._stacks:
                stack[:, destination] = stack[:, source]

    def settle(self) -> None:
        """Commit the last step's accepted draft tokens, if that is still to do. Any resampling must have been done."""
        if self._verified:
            self._commit(self._verified)
            self._verified = None

    def note_verified(self, rows: Ints, counts: Tensor, changes: StateChanges) -> None:
        """Remember a verify pass. It is committed when the next step starts, which is after any resampling."""
        if len(rows):
            self._verified = _Verified(rows, counts, changes)

    def prefill(self, rows: Ints, starts: Ints, query_starts: Ints, changes: StateChanges) -> RecurrentBatch[Tensor]:
        """Have the prefill kernels prepare for a step's chunks, and upload their batch."""
        slots, indices = self._slots[rows], rows.tolist()
        sources = np.array([changes.sources.get(each, self._slots[each]) for each in indices], np.int32)
        snapshots = _snapshot_table(indices, changes)
        for kernel in self._prefill_kernels:
            kernel.plan(replace(RecurrentBatch(slots, starts, query_starts, *snapshots), sources=sources))
        *batch, on_device = self._upload([slots, starts, query_starts, *snapshots, sources])
        return replace(RecurrentBatch(*batch), sources=on_device)

    def _commit(self, verified: _Verified) -> None:
        count, snapshots = len(verified.rows), _snapshot_table(verified.rows.tolist(), verified.changes)
        rows, slots, *taken = self._upload([verified.rows, self._slots[verified.rows], *snapshots])
        prefix_lengths = self._sequences.requests(rows).lengths - verified.counts
        batch = RecurrentBatch(slots, prefix_lengths, self._sequences.arange[: count + 1], *taken)
        commit(self._layers, self.by_site, batch, verified.counts)

    def _upload(self, arrays: Sequence[Ints]) -> list[Tensor]:
        uploaded = upload_ints([each.ravel() for each in arrays], self._device)
        return [tensor.view(array.shape) for tensor, array in zip(uploaded, arrays, strict=True)]

    def _allocate(self, need: RecurrentNeed, sites: Sequence[str], slots: int) -> None:
        stacks = {
            name: torch.zeros((len(sites), slots, *shape), dtype=getattr(torch, dtype), device=self._device)
            for name, (shape, dtype) in need.state_tensors.items()
        }
        self._stacks += [stacks["conv"], stacks["ssm"]]
        for layer, site in enumerate(sites):
            self.by_site[site] = RecurrentState(**{name: stack[layer] for name, stack in stacks.items()})
            self.buffers += state_buffers(site, need, self.by_site[site])


def _snapshot_table(rows: list[int], changes: StateChanges) -> list[Ints]:
    """Return these requests' `snapshot_lengths` and `snapshot_slots`, padded with 0, or nothing if they have none."""
    taken = {index: changes.snapshots[each] for index, each in enumerate(rows) if each in changes.snapshots}
    if not taken:
        return []
    table = np.zeros((2, len(rows), max(map(len, taken.values()))), np.int32)
    for index, own in taken.items():
        table[:, index, : len(own)] = np.array(own).T
    return list(table)
