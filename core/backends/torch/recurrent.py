"""The reference kernel for Gated DeltaNet and Mamba-2: one sequence and one token at a time, in float32."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from core.api import RecurrentBatch, RecurrentInputs, RecurrentKernel, RecurrentState, RecurrentWeights


@dataclass(frozen=True, slots=True)
class _Sequence:
    """One sequence of a batch, on the host."""

    slot: int
    source: int
    start: int
    """The position of its first token."""
    snapshots: list[tuple[int, int]]
    """The length and the slot of each snapshot."""


def _sequences(batch: RecurrentBatch[Tensor]) -> Iterator[_Sequence]:
    sources = (batch.slots if batch.sources is None else batch.sources).tolist()
    for index, (slot, start) in enumerate(zip(batch.slots.tolist(), batch.prefix_lengths.tolist(), strict=True)):
        snapshots = []
        if batch.snapshot_lengths is not None and batch.snapshot_slots is not None:
            snapshots = torch.stack([batch.snapshot_lengths[index], batch.snapshot_slots[index]], dim=1).tolist()
        yield _Sequence(slot, sources[index], start, snapshots)


class TorchRecurrent(RecurrentKernel[RecurrentWeights]):
    """Serves every phase of both variants. It reads the batch on the host, so no CUDA graph can capture it."""

    def prepare(self, weights: RecurrentWeights) -> RecurrentWeights:
        return weights

    def run(
        self,
        weights: RecurrentWeights,
        inputs: RecurrentInputs,
        state: RecurrentState,
        batch: RecurrentBatch[Tensor],
        out: Tensor,
    ) -> None:
        gates = torch.stack([inputs.dt, inputs.dt if inputs.beta is None else inputs.beta], dim=1).float()
        for sequence, own in self._pieces(batch):
            slot = sequence.slot
            history = self._after_window(state, sequence, inputs.conv_input[own])
            y, ssm = self._scan(weights, state, sequence, history, gates[own])
            out[own] = self._gated_norm(weights, y, inputs.z[own].float())
            self._store_conv(state, slot, history, sequence.start + len(y))
            if self.need.phase == "verify":
                state.draft_gates[slot, : len(y)] = gates[own]
            else:
                state.ssm[slot] = ssm

    def commit(
        self, layers: Sequence[tuple[RecurrentWeights, RecurrentState]], batch: RecurrentBatch[Tensor], accepted: Tensor
    ) -> None:
        for sequence, count in zip(_sequences(batch), accepted.tolist(), strict=True):
            for weights, state in layers if count else ():
                conv_input = state.conv[sequence.slot, self._ring_rows(sequence.start, sequence.start + count)]
                gates = state.draft_gates[sequence.slot, :count]
                history = self._after_window(state, sequence, conv_input)
                _, state.ssm[sequence.slot] = self._scan(weights, state, sequence, history, gates)

    def _pieces(self, batch: RecurrentBatch[Tensor]) -> Iterator[tuple[_Sequence, slice]]:
        """Yield each sequence with its tokens. To be batch-invariant, yield each token as decode would see it."""
        for sequence, (first, stop) in zip(_sequences(batch), pairwise(batch.query_starts.tolist()), strict=True):
            if not self.need.batch_invariant:
                yield sequence, slice(first, stop)
                continue
            for token in range(first, stop):
                yield sequence, slice(token, token + 1)
                sequence = replace(sequence, source=sequence.slot, start=sequence.start + 1)

    def _after_window(self, state: RecurrentState, sequence: _Sequence, conv_input: Tensor) -> Tensor:
        """Return the convolution's inputs, preceded by the earlier ones that the state holds."""
        start, before = sequence.start, self.need.conv_width - 1
        window = state.conv[sequence.source, self._ring_rows(start - before, start)]
        window[: max(before - start, 0)] = 0
        return torch.cat([window, conv_input])

    def _scan(
        self, weights: RecurrentWeights, state: RecurrentState, sequence: _Sequence, history: Tensor, gates: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Run one sequence's tokens and take its snapshots. Returns `y` as `[tokens, heads, value_dim]`, and `S`."""
        start, before = sequence.start, self.need.conv_width - 1
        queries, keys, values = self._convolve(weights, history.float())
        steps = softplus(gates[:, 0] + weights.dt_bias)
        decays = torch.exp(-steps * weights.a_log.exp())
        is_delta = self.need.variant == "gated_delta"
        strengths = gates[:, 1].sigmoid() if is_delta else steps

        ssm = state.ssm[sequence.source].to(torch.float32, copy=True)
        if not start:
            ssm.zero_()
        y = torch.empty_like(values)
        tokens = zip(queries, keys, values, decays[..., None, None], strengths[..., None, None], strict=True)
        for index, (query, key, value, decay, strength) in enumerate(tokens):
            ssm *= decay
            ssm.addcmul_(strength * (value - ssm @ key if is_delta else value), key.mT)
            y[index] = ssm @ query
            for length, slot in sequence.snapshots:
                if length == start + index + 1:
                    state.ssm[slot] = ssm
                    self._store_conv(state, slot, history[: before + index + 1], length)
        if weights.skip is not None:
            y += weights.skip[:, None, None] * values
        return y[..., 0], ssm

    def _convolve(self, weights: RecurrentWeights, history: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return every head's queries, keys and values as column vectors, `[tokens, heads, size, 1]`."""
        need = self.need
        count = len(history) - need.conv_width + 1
        mixed = history.new_zeros(count, need.channels)
        for offset, column in enumerate(weights.conv.T):
            mixed.addcmul_(history[offset : offset + count], column)
        mixed = silu(mixed if weights.conv_bias is None else mixed + weights.conv_bias)
        key_width, value_width = need.key_heads * need.key_dim, need.heads * need.value_dim
        if need.variant == "gated_delta":
            queries, keys, values = mixed.split([key_width, key_width, value_width], dim=1)
        else:
            values, keys, queries = mixed.split([value_width, key_width, key_width], dim=1)
        queries, keys = (
            each.unflatten(1, (need.key_heads, -1, 1)).repeat_interleave(need.group_size, dim=1)
            for each in (queries, keys)
        )
        if need.variant == "gated_delta":
            queries, keys = (each * (each.square().sum(2, keepdim=True) + 1e-6).rsqrt() for each in (queries, keys))
            queries = queries * need.key_dim**-0.5
        return queries, keys, values.unflatten(1, (need.heads, -1, 1))

    def _gated_norm(self, weights: RecurrentWeights, y: Tensor, z: Tensor) -> Tensor:
        need = self.need
        gate = silu(z) if need.output_gate == "silu" else z.sigmoid()
        if need.variant == "gated_delta":
            return torch.rms_norm(y, (need.value_dim,), weights.norm, need.norm_eps).flatten(1) * gate
        groups = (y.flatten(1) * gate).unflatten(1, (need.key_heads, -1))
        return torch.rms_norm(groups, groups.shape[2:], None, need.norm_eps).flatten(1) * weights.norm

    def _store_conv(self, state: RecurrentState, slot: int, conv_input: Tensor, stop: int) -> None:
        """Store as many as fit of the convolution's inputs, which end before position `stop`."""
        kept = conv_input[-self.need.ring_size :]
        state.conv[slot, self._ring_rows(stop - len(kept), stop)] = kept

    def _ring_rows(self, start: int, stop: int) -> list[int]:
        return [position % self.need.ring_size for position in range(start, stop)]
