"""One random recurrent layer for a test case: its weights, inputs and states, and what a kernel must make of them."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import accumulate

import torch
from torch import Tensor

from core.api import (
    ActivationQuant,
    BuildContext,
    RecurrentInputs,
    RecurrentNeed,
    RecurrentState,
    RecurrentWeights,
    torch_dtype,
)
from core.kernel_checks.compare import assert_close
from core.kernel_checks.guards import Guards, StrayWrite
from core.kernel_checks.recurrent.formulas import Expected, Recurrence

_LARGE_STEP = 100.0
"""A value of `dt` whose exponential overflows float32, as do the inverses of the decays after it."""
_LARGE_STEP_PERIOD = 29


@dataclass(frozen=True, slots=True)
class StateSequence:
    """One sequence of a case, and the slots that it uses."""

    count: int
    prefix: int
    slot: int
    """The sequence's own slot, or 0 for a padding row."""
    source: int
    snapshots: tuple[tuple[int, int], ...] = ()
    """For each snapshot, how many of the sequence's tokens it follows, and its slot."""


class RandomLayer:
    """A layer whose slots hold NaN wherever a kernel must not read. Its heads decay slowly, so a lost state shows."""

    def __init__(
        self,
        need: RecurrentNeed,
        context: BuildContext,
        sequences: Sequence[StateSequence],
        slots: int,
        seed: int,
        large_steps: bool,
    ) -> None:
        self._need, self._context, self._sequences = need, context, sequences
        self._generator = torch.Generator(context.device).manual_seed(seed)
        self._starts = [0, *accumulate(each.count for each in sequences)]
        self.weights = self._random_weights()
        self._formula = Recurrence(need, self.weights)
        # The inputs are strided, as views of a fused projection are.
        widths = [need.heads * need.value_dim, need.channels, need.heads, need.heads]
        self.projected = self._noise(self._starts[-1], sum(widths)).to(context.dtype)
        z, conv_input, dt, beta = self.projected.split(widths, dim=1)
        if large_steps:
            dt[1::_LARGE_STEP_PERIOD] = _LARGE_STEP
        self.inputs = RecurrentInputs(conv_input, z, dt, beta if need.variant == "gated_delta" else None)
        with Guards() as self._guards:
            tensors = {
                name: torch.empty((slots, *shape), dtype=torch_dtype(dtype), device=context.device)
                for name, (shape, dtype) in need.state_tensors.items()
            }
        self.state = RecurrentState(**tensors)
        for tensor in tensors.values():
            tensor[0] = 0
        self._initial = {each.source: self._random_state(each) for each in sequences if each.slot}

    def check_output(self, out: Tensor, activation_quant: ActivationQuant) -> None:
        """Compare a kernel's output with the formula's. If a known mistake explains a difference, name it."""
        self._guards.check()
        own = [(index, out[self._tokens(index)]) for index, each in enumerate(self._sequences) if each.slot]
        if not all(out[self._tokens(i)].isfinite().all() for i, each in enumerate(self._sequences) if not each.slot):
            raise AssertionError("the outputs of padding rows, in slot 0, are not finite")

        def compare(change: Callable[[Tensor], Tensor]) -> None:
            results = [self._run(index, len(actual), change) for index, actual in own]
            expected, usual = torch.cat([each.out for each in results]), torch.cat([each.usual for each in results])
            self._assert_close(torch.cat([actual for _, actual in own]), expected, activation_quant, usual)

        try:
            compare(lambda ssm: ssm)
        except AssertionError as error:
            mistakes: dict[str, Callable[[Tensor], Tensor]] = {
                "it loses the state: its result is that of a zero `ssm`": torch.zeros_like,
                "it reads `ssm` transposed, not as [value_dim, key_dim]": lambda ssm: ssm.view(ssm.mT.shape).mT,
            }
            for cause, change in mistakes.items():
                with suppress(AssertionError):
                    compare(change)
                    error.add_note(cause)
            young = self._need.conv_width - 1
            with_nan = [self._sequences[index] for index, actual in own if actual.isnan().any()]
            if with_nan and all(each.prefix < young for each in with_nan):
                error.add_note("it reads what a slot held before: positions before 0, and a new `ssm`, count as zeros")
            raise

    def check_states(self, counts: Sequence[int], activation_quant: ActivationQuant) -> None:
        """Check that each sequence's slot and snapshots are `counts` tokens on, and that no other slot has changed."""
        self._guards.check()
        unused = set(range(1, len(self.state.ssm)))
        for index, (each, count) in enumerate(zip(self._sequences, counts, strict=True)):
            if not each.slot:
                continue
            expected = [("state", count, each.slot)]
            expected += [("snapshot", after, slot) for after, slot in each.snapshots if 0 < after <= count]
            expected += [("source", 0, each.source)] * (each.source != each.slot and each.prefix > 0)
            for noun, after, slot in expected:
                unused.discard(slot)
                if each.prefix + after:
                    self._check_slot(noun, index, after, slot, activation_quant)
        if not all(tensor[sorted(unused)].isnan().all() for tensor in (self.state.conv, self.state.ssm) if unused):
            raise StrayWrite("it wrote to a slot that is no sequence's, or to a snapshot that no token reached")

    def _check_slot(self, noun: str, index: int, count: int, slot: int, activation_quant: ActivationQuant) -> None:
        sequence, ssm = self._sequences[index], self.state.ssm[slot]
        subject = f"the {noun} of sequence {index}, after {count} of its {sequence.count} tokens,"

        def holds(expected: Tensor) -> bool:
            with suppress(AssertionError):
                self._assert_close(ssm[None], expected.reshape(ssm.shape)[None], activation_quant)
                return True
            return False

        if not holds(expected := self._run(index, count).ssm):
            near = (n for n in range(sequence.count + 1) if n in (0, count - 1, count + 1, sequence.count))
            if holds(expected.mT):
                raise AssertionError(f"{subject} has `ssm` transposed, not as [value_dim, key_dim]")
            if (other := next((n for n in near if holds(self._run(index, n).ssm)), None)) is not None:
                raise AssertionError(f"{subject} has the `ssm` that belongs after {other}")
            raise AssertionError(f"{subject} has an `ssm` that differs from the reference")
        history = torch.cat([self._initial[sequence.source][0], self.inputs.conv_input[self._tokens(index, count)]])
        rows = self._window_rows(sequence.prefix + count)
        if not torch.equal(self.state.conv[slot, rows], history[len(history) - len(rows) :]):
            raise AssertionError(f"{subject} lacks the latest inputs in `conv`, at rows position % ring_size")

    def _run(self, index: int, count: int, change: Callable[[Tensor], Tensor] = lambda ssm: ssm) -> Expected:
        """Apply the formulas to a sequence's first `count` tokens, starting from its state after `change`."""
        window, ssm = self._initial[self._sequences[index].source]
        own, inputs = self._tokens(index, count), self.inputs
        if not count:
            return Expected(inputs.z[own], inputs.z[own, 0], ssm)
        inputs = replace(inputs, conv_input=inputs.conv_input[own], z=inputs.z[own], dt=inputs.dt[own])
        return self._formula(
            window, change(ssm), replace(inputs, beta=None if inputs.beta is None else inputs.beta[own])
        )

    def _assert_close(
        self, actual: Tensor, expected: Tensor, activation_quant: ActivationQuant, usual: Tensor | None = None
    ) -> None:
        """Compare at the precision of the activations or of the stored state, whichever is lower."""
        coarsest = max(self._context.dtype, self.state.ssm.dtype, key=lambda dtype: torch.finfo(dtype).eps)
        assert_close(actual.to(coarsest), expected, activation_quant, usual)

    def _tokens(self, index: int, count: int | None = None) -> slice:
        start = self._starts[index]
        return slice(start, self._starts[index + 1] if count is None else start + count)

    def _window_rows(self, length: int) -> list[int]:
        """Return the rows of `conv` that a state of this length holds, the oldest first."""
        need = self._need
        return [position % need.ring_size for position in range(max(length - need.conv_width + 1, 0), length)]

    def _random_state(self, sequence: StateSequence) -> tuple[Tensor, Tensor]:
        """Fill a sequence's source slot, and return its convolution window and `ssm` as the formula takes them."""
        need, state = self._need, self.state
        window = state.conv.new_zeros(need.conv_width - 1, need.channels)
        if not sequence.prefix:
            return window, torch.zeros_like(state.ssm[0])
        rows = self._window_rows(sequence.prefix)
        window[len(window) - len(rows) :] = self._noise(len(rows), need.channels)
        ssm = (self._noise(*state.ssm.shape[1:]) / 2).to(state.ssm.dtype)
        state.conv[sequence.source, rows], state.ssm[sequence.source] = window[len(window) - len(rows) :], ssm
        return window, ssm

    def _random_weights(self) -> RecurrentWeights:
        need, is_mamba = self._need, self._need.variant == "mamba2"
        a_log = torch.linspace(-5, 0, need.heads, device=self._context.device)
        return RecurrentWeights(
            conv=self._noise(need.channels, need.conv_width) * need.conv_width**-0.5,
            conv_bias=self._noise(need.channels) / 2 if need.conv_bias else None,
            a_log=a_log[self._noise(need.heads).argsort()],
            dt_bias=self._noise(need.heads) / 2 - 0.5,
            skip=1 + self._noise(need.heads).abs() if is_mamba else None,
            norm=1 + self._noise(need.value_dim * (need.heads if is_mamba else 1)) / 4,
        )

    def _noise(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, device=self._context.device)
