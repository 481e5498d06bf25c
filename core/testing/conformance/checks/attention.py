"""The checks that a case of an attention backend runs."""

from collections.abc import Iterator
from functools import partial
from typing import Any, cast

from core.api import AttentionNeed
from core.kernel_checks.attention.paged import USUAL, Variation
from core.kernel_checks.attention.pages import SHARED_PREFIX, sharing_shapes
from core.kernel_checks.causes import NotRun, blaming, bucket_counts, check_each_count
from core.kernel_checks.invariance import check_attention_invariance
from core.kernel_checks.sharing import check_host_batch_is_copied, check_one_plan
from core.testing.conformance.cases.design import Case
from core.testing.conformance.cases.machine import CONTEXT_LENGTH
from core.testing.conformance.checks.building import (
    Check,
    Shapes,
    is_thorough,
    is_updatable,
    make_kernel,
    make_prefill_kernel,
    paged_case,
    replay_name,
)
from core.testing.conformance.checks.layouts import FAR_SLOTS, layout_trials

_VERIFIED_TOKENS = 4
_MOST_VERIFIED_TOKENS = 32
_PAST_2048 = 2311


def attention_checks(case: Case) -> Iterator[Check]:
    """Yield the checks of an attention case. Its kernel is None for a layout that no installed kernel can read.

    A report shows a case's first failure, so each check comes before the others that the same fault would fail.
    """
    kernel, need = make_kernel(case), cast(AttentionNeed, case.need)
    trials, layouts = _Trials(kernel, case, need), layout_trials(case, need)
    for layout in layouts:
        yield from layout.alone()
    if kernel is None:
        yield "what the cache holds", _unreadable
        return
    yield from trials.small_batches()
    if is_thorough(case):
        yield from trials.sharing()
        large_logits = Variation(large_logits=True)
        cause = "it is wrong only for large logits, whose exponentials overflow or vanish"
        yield "large logits", partial(trials.compare, cause, trials.pair, large_logits)
        if is_updatable(case) and (need.latent_dim or need.sinks or need.variant == "compressed"):
            yield "weights updated in place", trials.update
    for layout in layouts:
        yield from layout.read_back(kernel, trials.mixed)
    if case.has_large_batches:
        yield from trials.large_batches()
    if need.batch_invariant:
        yield "batch invariance", partial(trials.same_bits, case)


def _unreadable() -> None:
    raise NotRun("no installed backend reads this layout")


class _Trials:
    """The batches that one attention kernel is tried on."""

    def __init__(self, kernel: Any, case: Case, need: AttentionNeed) -> None:
        self._kernel, self._need, self._replay = kernel, need, replay_name(case)
        self._machine, offer = case.design.machine, case.design.offer
        self._activation_quant = offer.activation_quant
        self._slack = 3 if offer.graph == "device_lengths" and need.phase != "prefill" else 0
        # Even under a tree mask, some calls have no tree, and the number of queries varies.
        self._chain = need.without_tree()
        self._few = few = 1 if need.phase == "decode" else _VERIFIED_TOKENS
        # A length past the window and the indexer's top-k. On shorter sequences, a kernel that ignored them would pass.
        reach = min(max(need.window, need.selected_tokens, 64) * 3 // 2 + 38, CONTEXT_LENGTH)
        page = min(need.page_size, 256)
        if need.phase == "prefill":
            self.mixed = [(7, 7), (33, reach), (1, 2 * page), (page + 1, page + 1)]
        else:
            self.mixed = [(few, length) for length in (9, reach, 9 * page, page + 9, 65)]
        self.pair = self.mixed[:2]

    def check(self, shapes: Shapes, variation: Variation = USUAL, replay: bool = False, chain: bool = False) -> None:
        layer = paged_case(self._chain if chain else self._need, self._machine, shapes, variation)
        layer.check(self._kernel, self._activation_quant, replay, self._slack)

    def compare(self, cause: str, shapes: Shapes, variation: Variation = USUAL, replay: bool = False) -> None:
        """Check these shapes, and blame the cause if the kernel fails them but passes the usual mixed lengths."""
        with blaming(cause, control=partial(self.check, self.mixed, replay=replay)):
            self.check(shapes, variation, replay)

    def small_batches(self) -> Iterator[Check]:
        few, (small, large) = self._few, self._machine.batch_sizes
        if self._need.phase == "prefill":
            many = [(large, large + 77), (small, small)]
        else:
            many = [(few, large), *((few, 9 + 37 * n % 90) for n in range(large // 16))]
        yield "one sequence", partial(self.check, [(min(few, 3), min(few, 3))], chain=True)
        yield "no tokens", lambda: paged_case(self._need, self._machine, [(1, 1)]).check_without_tokens(self._kernel)
        yield "mixed lengths and prefixes on shuffled pages", partial(self.check, self.mixed)
        yield f"{large:,} tokens", partial(self.compare, f"it is right for short sequences, not {large:,} tokens", many)
        if self._replay:
            yield self._replay, partial(self.check, self.mixed, replay=True)

    def same_bits(self, case: Case) -> None:
        self._machine.require_own_rounding()
        batches = [self.mixed]
        if case.has_large_batches:  # Kernels split long sequences, unless there are enough to fill the GPU.
            first = 33 if self._need.phase == "prefill" else self._few, _PAST_2048
            batches += [[first, *[(self._few, 9)] * more] for more in (0, self._machine.largest_batch[1] - 1)]
        prefill = make_prefill_kernel(case)
        for shapes in batches:
            check_attention_invariance(paged_case(self._need, self._machine, shapes), self._kernel, prefill)

    def sharing(self) -> Iterator[Check]:
        kernel, quant, layer = self._kernel, self._activation_quant, partial(paged_case, self._chain, self._machine)
        yield "HostBatch is copied", lambda: check_host_batch_is_copied(kernel, layer(self.pair), quant)
        yield (
            "two layers on one plan",
            lambda: check_one_plan(kernel, layer(self.pair), layer(self.pair, Variation(seed=1)), quant),
        )

    def update(self) -> None:
        held, fresh = (paged_case(self._chain, self._machine, self.pair, Variation(seed)) for seed in range(2))
        held.check_update(fresh, self._kernel, self._activation_quant)

    def large_batches(self) -> Iterator[Check]:
        few, phase, (tokens, sequences) = self._few, self._need.phase, self._machine.largest_batch
        long = [(33 if phase == "prefill" else few, CONTEXT_LENGTH), (few, _PAST_2048)]
        cause = f"it is wrong only for long sequences, of {_PAST_2048:,} and {CONTEXT_LENGTH:,} positions"
        yield f"{CONTEXT_LENGTH:,} positions", partial(self.compare, cause, long)
        if self._replay:
            yield f"{CONTEXT_LENGTH:,} positions in a graph", partial(self.compare, cause, long, replay=True)
        yield "slots past 32,767", partial(self.compare, FAR_SLOTS, self.mixed, Variation(far_slots=True))

        def of_sequences(count: int) -> None:
            self.check([(few, 9 + 37 * n % 60) for n in range(count)])

        def of_queries(count: int) -> None:
            self.check([(count, count + 77)])

        yield (
            "every bucket of batch sizes",
            partial(check_each_count, bucket_counts(sequences), "sequences", of_sequences),
        )
        if self._need.allows_cascade:
            cause, sharing = "it is wrong only for sequences that share pages", sharing_shapes(min(sequences, 37))
            yield "a shared prefix", partial(self.compare, cause, sharing, Variation(shared_prefix=SHARED_PREFIX))
        if phase != "decode":
            # A verify step never has only one token.
            counts = bucket_counts(tokens) if phase == "prefill" else bucket_counts(_MOST_VERIFIED_TOKENS)[1:]
            yield "every bucket of token counts", partial(check_each_count, counts, "tokens", of_queries)
