"""The checks that a case of a recurrent backend runs."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from core.api import SNAPSHOT_INTERVAL, RecurrentKernel
from core.kernel_checks import RecurrentCase
from core.kernel_checks.causes import blaming, bucket_counts, check_each_count
from core.kernel_checks.invariance import check_recurrent_invariance
from core.testing.conformance.cases.design import Case
from core.testing.conformance.checks.building import (
    Check,
    Shapes,
    is_thorough,
    is_updatable,
    make_kernel,
    make_prefill_kernel,
    replay_name,
)

# The lengths before a step: none, shorter than a convolution's window, and at every row of a small ring.
_PREFIXES = (38, 0, 1, 2, 131, 64, 9)


def recurrent_checks(case: Case) -> Iterator[Check]:
    """Yield the checks of a recurrent case. Each comes before the others that the same fault would fail."""
    trials = _Trials(make_kernel(case), case)
    yield from trials.small_batches()
    if is_thorough(case):
        yield "two layers on one kernel", partial(trials.compare, "layers share something", trials.pair, layers=2)
        cause = "it is wrong only for large values of dt, whose exponentials overflow"
        yield "large steps", partial(trials.compare, cause, trials.pair, large_steps=True)
        if is_updatable(case):
            yield "weights updated in place", trials.update
    if case.has_large_batches:
        yield from trials.large_batches()
    if case.values["batch_invariant"]:
        yield "batch invariance", trials.same_bits


class _Trials:
    """The batches that one recurrent kernel is tried on."""

    def __init__(self, kernel: RecurrentKernel[Any], case: Case) -> None:
        self._kernel, self._case, self._phase = kernel, case, kernel.need.phase
        self._few = few = {"prefill": 3, "decode": 1, "verify": kernel.need.draft_tokens}[self._phase]
        chunk = SNAPSHOT_INTERVAL
        self._mixed = _shapes([chunk + 1, 7, 1, 1, chunk] if self._phase == "prefill" else [few] * 5)
        self.pair = self._mixed[:2]

    def check(
        self, shapes: Shapes, replay: bool = False, accepted: Sequence[int] | None = None, **options: Any
    ) -> None:
        layer = RecurrentCase(self._kernel, shapes, **options)
        layer.check(self._case.design.offer.activation_quant, replay, accepted)

    def compare(self, cause: str, shapes: Shapes, **options: Any) -> None:
        """Check these shapes with these options, and blame the cause if the kernel passes without the options."""
        with blaming(cause, control=partial(self.check, shapes)):
            self.check(shapes, **options)

    def small_batches(self) -> Iterator[Check]:
        few, machine = self._few, self._case.design.machine
        _, large = machine.batch_sizes
        yield "a new sequence in a used slot", partial(self.check, [(few, few)])
        yield "a sequence that continues", partial(self.check, _shapes([few]))
        yield "mixed lengths in shuffled slots", partial(self.check, self._mixed)
        if self._phase == "prefill":
            # The second has one token after a prefix hit, so most of its new window comes from its source.
            shapes = [(2 * SNAPSHOT_INTERVAL + 5, 171), (1, 39), (SNAPSHOT_INTERVAL + 2,) * 2, (9, 57)]
            cause = "it is wrong only with snapshots and sources"
            yield "snapshots", partial(self.compare, cause, shapes, snapshots=True)
            if machine.has_gpu:  # Elsewhere, only the cases with large batches have time for long sequences.
                yield f"{large:,} tokens", partial(self.check, _shapes([large]))
            return
        if self._phase == "verify":
            counts = bucket_counts(few) if few > len(_PREFIXES) else range(1, few + 1)
            accepted = [0, *counts, few]
            shapes = _shapes([few] * len(accepted))
            yield "every accepted count", partial(self.check, shapes, accepted=accepted)
            cause = "its commit is wrong only with snapshots"
            yield "snapshots", partial(self.compare, cause, shapes, snapshots=True, accepted=accepted[::-1])
            yield "fewer tokens than draft_tokens", partial(self.check, _shapes([max(few - 1, 1)] * 2))
        yield "padding rows", partial(self.compare, "it is wrong only with rows in slot 0", self._mixed, padding=2)
        if replay := replay_name(self._case):
            yield replay, partial(self.check, self._mixed, replay=True, padding=1)

    def update(self) -> None:
        held, fresh = (RecurrentCase(self._kernel, self.pair, seed=seed) for seed in range(2))
        held.check_update(fresh, self._case.design.offer.activation_quant)

    def same_bits(self) -> None:
        self._case.design.machine.require_own_rounding()
        check_recurrent_invariance(self._kernel, make_prefill_kernel(self._case), self._mixed)

    def large_batches(self) -> Iterator[Check]:
        tokens, sequences = self._case.design.machine.largest_batch

        def of_sequences(count: int) -> None:
            self.check(_shapes([self._few] * count))

        def of_tokens(count: int) -> None:
            self.check(_shapes([count]), snapshots=True)

        yield (
            "every bucket of batch sizes",
            partial(check_each_count, bucket_counts(sequences), "sequences", of_sequences),
        )
        if self._phase == "prefill":
            yield "every bucket of token counts", partial(check_each_count, bucket_counts(tokens), "tokens", of_tokens)


def _shapes(counts: Sequence[int]) -> Shapes:
    return [(count, _PREFIXES[index % len(_PREFIXES)] + count) for index, count in enumerate(counts)]
