"""Corrects the estimate of a kernel by what `core tune` measured for the same backend and shape."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

from core.api import LinearNeed, MoENeed
from core.planning.estimate.duration import Duration
from core.planning.estimate.efficiencies import SUSTAINED_IF_TIMED
from core.planning.estimate.kernels import Call, Kernel
from core.planning.inputs.machine.hardware import Device
from core.planning.inputs.timings import TIMED_CONTEXT, Timing


@dataclass(frozen=True, slots=True)
class TimedOn:
    """The timings of one tuning table, and the card on which they were taken."""

    card: Device
    timings: Sequence[Timing]


@dataclass(frozen=True, slots=True)
class Correction:
    """A kernel's measured time over its estimated time, by token count.

    Unlike the times, these ratios carry over to other context lengths, and to other cards of an architecture.
    """

    tokens: Sequence[int]
    ratios: Sequence[float]

    def at(self, tokens: float) -> float:
        above = bisect_left(self.tokens, tokens)
        if above in (0, len(self.tokens)):
            return self.ratios[max(above - 1, 0)]
        low, high = self.tokens[above - 1 : above + 1]
        share = math.log(tokens / low) / math.log(high / low)
        return (1 - share) * self.ratios[above - 1] + share * self.ratios[above]


def find_correction(kernel: Kernel, backend: str, width: int, tables: Sequence[TimedOn]) -> Correction | None:
    """Return the correction from the first table that timed this kernel. `width` is a request's tokens in a verify."""
    shape = Timing.of(backend, kernel.need, {}).shape
    for table in tables:
        for each in table.timings:
            if each.backend == backend and each.microseconds and each.shape == shape:
                counts = sorted(each.microseconds)
                estimates = {n: kernel.time(_timed_call(kernel, n, width), table.card) for n in counts}
                return Correction(counts, [_ratio(each.microseconds[n] / 1e6, estimates[n]) for n in counts])
    return None


def _ratio(timed: float, estimate: Duration) -> float:
    """Return what to multiply an estimate by, given the seconds that its kernel took alone."""
    throttled = estimate.arithmetic / estimate.seconds * (1 / SUSTAINED_IF_TIMED - 1)
    return timed * (1 + throttled) / estimate.seconds


def _timed_call(kernel: Kernel, tokens: int, width: int) -> Call:
    """Describe the step that `core tune` times for a token count."""
    if isinstance(kernel.need, LinearNeed | MoENeed) or kernel.need.phase == "prefill":
        return Call(tokens, 1, 0, tokens)
    return Call(tokens, tokens / (width if kernel.need.phase == "verify" else 1), TIMED_CONTEXT, TIMED_CONTEXT)
