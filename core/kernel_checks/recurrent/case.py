"""The numerical check of recurrent kernels: their outputs, and the states and snapshots that they leave behind."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import accumulate
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from core.api import SNAPSHOT_INTERVAL, ActivationQuant, RecurrentBatch, RecurrentInputs, RecurrentKernel
from core.kernel_checks.causes import blaming
from core.kernel_checks.graphs import capture
from core.kernel_checks.guards import guarded
from core.kernel_checks.recurrent.layer import RandomLayer, StateSequence
from core.kernel_checks.updates import STALE, update_in_place


class RecurrentCase:
    """One step of random sequences in shuffled slots, on a recurrent kernel of any phase. A case is checked once.

    `shapes` has a `(token count, length with those tokens)` pair for each sequence. The options are:

    - `snapshots`: sequences take snapshots, and in prefill every other one starts from a snapshot of its own;
    - `padding`: this many of the last sequences are a graph's padding rows, in slot 0;
    - `layers`: this many layers, with different weights, share the kernel and the batch;
    - `large_steps`: some values of `dt` are so large that careless exponentials overflow;
    - `seed`: that of the first layer's weights and inputs.
    """

    def __init__(
        self,
        kernel: RecurrentKernel[Any],
        shapes: Sequence[tuple[int, int]],
        *,
        snapshots: bool = False,
        padding: int = 0,
        layers: int = 1,
        large_steps: bool = False,
        seed: int = 0,
    ) -> None:
        self._kernel, self._phase, self._device = kernel, kernel.need.phase, kernel.context.device
        self._sequences, slots = _sequences(shapes, self._phase, snapshots and self._phase != "decode", padding)
        self._layers = [
            RandomLayer(kernel.need, kernel.context, self._sequences, slots, seed + layer, large_steps)
            for layer in range(layers)
        ]
        self._prepared = [kernel.prepare(each.weights) for each in self._layers]
        self._host = _host_batch(self._sequences)
        arrays = {name: getattr(self._host, name) for name in self._host.__dataclass_fields__}
        tensors: dict[str, Any] = {
            n: a if a is None else torch.tensor(a, device=self._device) for n, a in arrays.items()
        }
        self._batch: RecurrentBatch[Tensor] = RecurrentBatch(**tensors)
        self._run_batch = self._batch
        if self._phase == "verify":
            self._run_batch = replace(self._batch, snapshot_lengths=None, snapshot_slots=None)
        self._accepted = torch.zeros_like(self._batch.slots)
        self._read_only = [each for each in tensors.values() if each is not None]
        self._read_only += [self._accepted, *(each.projected for each in self._layers)]

    def plan(self) -> None:
        """Call the kernel's `plan`, if its phase has one."""
        if self._phase == "prefill":
            self._kernel.plan(self._host)

    def new_outs(self) -> list[Tensor]:
        """Return an output tensor for each layer, filled with NaN so that unwritten elements fail the check."""
        return [each.inputs.z.new_full(each.inputs.z.shape, torch.nan) for each in self._layers]

    def run(self, outs: list[Tensor]) -> list[Tensor]:
        """Call the kernel's `run`, but not its `plan`, for each layer. Returns `outs`."""
        for layer, weights, out in zip(self._layers, self._prepared, outs, strict=True):
            self._kernel.run(weights, layer.inputs, layer.state, self._run_batch, out)
        return outs

    def check(
        self, activation_quant: ActivationQuant = "none", replay: bool = False, accepted: Sequence[int] | None = None
    ) -> None:
        """Run the kernel, and raise `AssertionError` if an output or a state differs from the reference.

        A verify kernel then commits `accepted` tokens of each sequence, by default every count in turn. With `replay`,
        the kernel is captured on padding, as the engine does, and then replayed on this case.
        """
        self.plan()
        verifies = self._phase == "verify"
        if replay:
            with self._as_padding():
                outs, run = capture(lambda: self.run(self.new_outs()), self._device)
                commit = capture(self._commit, self._device)[1] if verifies else self._commit
            run()
        else:
            with guarded(self._read_only, "its inputs"):
                outs, commit = self.run(self.new_outs()), self._commit
        for layer, out in zip(self._layers, outs, strict=True):
            layer.check_output(out, activation_quant)
        counts = [each.count for each in self._sequences]
        if not verifies:
            self._check_states(counts, activation_quant, None)
            return
        self._check_states([0] * len(counts), activation_quant, "verify changed a state before its commit")
        accepted = accepted or [(count - index) % (count + 1) for index, count in enumerate(counts)]
        commit()  # Nothing is accepted yet, which must leave the tokens to be committed later.
        self._accepted.copy_(torch.tensor(accepted))
        with guarded(self._read_only, "its inputs"):
            commit()
        self._check_states(accepted, activation_quant, "its commit is wrong")

    def check_update(self, fresh: Self, activation_quant: ActivationQuant = "none") -> None:
        """Check this case, and then `fresh` with its prepared weights copied over this one's."""
        self.check(activation_quant)
        update_in_place(self._prepared, fresh._prepared, spared=[each.weights for each in fresh._layers])
        fresh._prepared = self._prepared
        with blaming(STALE):
            fresh.check(activation_quant)

    @property
    def query_starts(self) -> list[int]:
        """Where each sequence's tokens begin, and where the last one's end."""
        return [0, *accumulate(each.count for each in self._sequences)]

    def advance(self) -> Tensor:
        """Take every sequence's state past all its tokens, and return the first layer's output. Checks nothing."""
        self.plan()
        out = self.run(self.new_outs())[0]
        if self._phase == "verify":
            self._accepted.copy_(self._batch.query_starts.diff())
            self._commit()
        return out

    def advance_part(self, sequence: int, first: int, stop: int) -> Tensor:
        """Prefill these of one sequence's tokens alone, in the first layer, whose state must have reached `first`."""
        own, layer, start = self._sequences[sequence], self._layers[0], self.query_starts[sequence]
        host = _host_batch([StateSequence(stop - first, own.prefix + first, own.slot, own.slot)])
        arrays = host.slots, host.prefix_lengths, host.query_starts
        slots, prefix_lengths, query_starts = (torch.tensor(each, device=self._device) for each in arrays)
        tokens, whole = slice(start + first, start + stop), layer.inputs
        beta = None if whole.beta is None else whole.beta[tokens]
        inputs = RecurrentInputs(whole.conv_input[tokens], whole.z[tokens], whole.dt[tokens], beta)
        out = inputs.z.new_full(inputs.z.shape, torch.nan)
        self._kernel.plan(host)
        self._kernel.run(
            self._prepared[0], inputs, layer.state, RecurrentBatch(slots, prefix_lengths, query_starts), out
        )
        return out

    def ssm(self, sequence: int) -> Tensor:
        """Return a sequence's present state in the first layer."""
        return self._layers[0].state.ssm[self._sequences[sequence].slot]

    def _commit(self) -> None:
        layers = [(weights, layer.state) for weights, layer in zip(self._prepared, self._layers, strict=True)]
        self._kernel.commit(layers, self._batch, self._accepted)

    def _check_states(self, counts: Sequence[int], activation_quant: ActivationQuant, cause: str | None) -> None:
        try:
            for layer in self._layers:
                layer.check_states(counts, activation_quant)
        except AssertionError as error:
            if cause:
                error.add_note(cause)
            raise

    @contextmanager
    def _as_padding(self) -> Iterator[None]:
        """Temporarily make every sequence a padding row."""
        buffers = [self._batch.slots, self._batch.prefix_lengths]
        saved = [each.clone() for each in buffers]
        for each in buffers:
            each.zero_()
        yield
        for buffer, values in zip(buffers, saved, strict=True):
            buffer.copy_(values)


def _sequences(
    shapes: Sequence[tuple[int, int]], phase: str, snapshots: bool, padding: int
) -> tuple[list[StateSequence], int]:
    """Give the sequences their slots, in random order. Also returns the number of slots, one of which stays unused."""
    taken = [_snapshot_counts(count, index, phase) if snapshots else [] for index, (count, _) in enumerate(shapes)]
    has_source = [
        snapshots and phase == "prefill" and n < length and i % 2 == 1 for i, (n, length) in enumerate(shapes)
    ]
    slots = 2 + len(shapes) + sum(has_source) + sum(map(len, taken))
    free, sequences = random.Random(0).sample(range(1, slots), slots - 1), []
    for index, (count, length) in enumerate(shapes):
        if index >= len(shapes) - padding:
            sequences.append(StateSequence(count, length - count, 0, 0))
            continue
        slot = free.pop()
        source = free.pop() if has_source[index] else slot
        sequences.append(
            StateSequence(count, length - count, slot, source, tuple((n, free.pop()) for n in taken[index]))
        )
    return sequences, slots


def _snapshot_counts(count: int, index: int, phase: str) -> list[int]:
    """Return how many of a sequence's tokens each of its snapshots follows. Some are out of this step's reach."""
    if phase == "verify":
        return [1 + index // 2 % count]
    between_chunks = range(SNAPSHOT_INTERVAL, count, SNAPSHOT_INTERVAL)
    return [*sorted({*between_chunks[:1], *between_chunks[-1:]}), *[[count], [], [count + 1]][index % 3]]


def _host_batch(sequences: Sequence[StateSequence]) -> RecurrentBatch[Any]:
    def ints(values: Any) -> Any:
        return np.array(list(values), dtype=np.int32)

    slots, sources = ints(each.slot for each in sequences), ints(each.source for each in sequences)
    starts = ints(accumulate((each.count for each in sequences), initial=0))
    batch = RecurrentBatch(slots, ints(each.prefix for each in sequences), starts)
    if most := max(len(each.snapshots) for each in sequences):
        table = np.zeros((2, len(sequences), most), np.int32)
        for index, each in enumerate(sequences):
            for number, (count, slot) in enumerate(each.snapshots):
                table[:, index, number] = each.prefix + count, slot
        batch = replace(batch, snapshot_lengths=table[0], snapshot_slots=table[1])
    return batch if (sources == slots).all() else replace(batch, sources=sources)
