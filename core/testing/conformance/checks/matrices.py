"""The checks that a case of a linear or MoE backend runs."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache, partial

from core.api import LinearNeed
from core.kernel_checks.causes import blaming, bucket_counts, check_each_count
from core.kernel_checks.gemm.formats import check_round_trip
from core.kernel_checks.gemm.packing import check_stored_packing
from core.kernel_checks.gemm.quantized_input import check_quantized_input
from core.kernel_checks.invariance import check_matrix_invariance
from core.kernel_checks.sharing import check_results_last, check_two_layers
from core.testing.conformance.cases.design import Case
from core.testing.conformance.checks.building import (
    Check,
    is_thorough,
    is_updatable,
    make_kernel,
    matrix_case,
    replay_name,
)

_SMALLEST_TILE = 16


def matrix_checks(case: Case) -> Iterator[Check]:
    """Yield the checks of a linear or MoE case. The format's is first, or its faults would be blamed on the kernel."""
    kernel = make_kernel(case)
    need, machine = kernel.need, case.design.machine
    is_linear, (small, large) = isinstance(need, LinearNeed), machine.batch_sizes
    shape = (need.rows, need.columns) if is_linear else (need.hidden, need.intermediate)
    stored, layer = machine.registry.formats[need.weight_format], cache(partial(matrix_case, kernel, case))

    def check(tokens: int, replay: bool = False) -> None:
        layer().check(tokens, replay)

    def few_tokens(tokens: int) -> None:
        """Check a small batch. If the first output features come out right, say where the wrong ones begin."""
        try:
            check(tokens)
        except AssertionError as error:
            with suppress(Exception):
                if (wrong := layer().wrong_outputs(small)) and wrong[0] >= _SMALLEST_TILE:
                    error.add_note(f"the result is wrong only past the first {wrong[0]:,} output features")
            raise

    def many_tokens() -> None:
        with blaming(f"it is right for {small} tokens, but not for {large:,}", partial(check, small)):
            check(large)

    def large_values() -> None:
        what = "large activations" if is_linear else "large router logits, whose exponentials overflow or vanish"
        with blaming(f"it is wrong only for {what}", partial(check, small)):
            layer().check_on(layer().large_inputs(small))

    def results_last() -> None:
        for tokens in (1, small, *[large] * case.has_large_batches):
            check_results_last(layer(), tokens)

    def every_bucket() -> None:
        most, _ = machine.largest_batch
        check_each_count(bucket_counts(most), "tokens", layer().checker_up_to(most))

    def quantized_input() -> None:
        counts = bucket_counts(machine.largest_batch[0]) if case.has_large_batches else []
        for tokens in sorted({small, small + 1, large, *counts}):
            check_quantized_input(kernel, layer(), case.design.offer.takes, tokens)
        if replay_name(case):
            check_quantized_input(kernel, layer(), case.design.offer.takes, large, replay=True)

    def same_bits() -> None:
        machine.require_own_rounding()
        counts = bucket_counts(machine.largest_batch[0])[1:] if case.has_large_batches else [small, large]
        check_each_count(counts, "tokens", partial(check_matrix_invariance, layer()))

    yield "quantize and dequantize agree", partial(check_round_trip, stored, kernel.context, *shape)
    for name, tokens in {"one token": 1, "no tokens": 0, f"{small} tokens": small}.items():
        yield name, partial(few_tokens, tokens)
    yield f"{large:,} tokens", many_tokens
    if replay := replay_name(case):
        yield replay, partial(check, small, replay=True)
    if case.design.offer.takes != "plain":
        yield "quantized input", quantized_input
    if case.design.offer.packing:
        yield "keeps the stored weights", partial(check_stored_packing, kernel, partial(matrix_case, case=case), small)
    if case.has_large_batches:
        yield "every bucket of token counts", every_bucket
    if need.batch_invariant:
        yield "batch invariance", same_bits
    if is_thorough(case):
        yield "large activations" if is_linear else "large router logits", large_values
        yield "results outlast later calls", results_last
        # These are last, because they may cost the kernel the first layer's weights.
        yield "two layers on one kernel", lambda: check_two_layers(layer(), partial(layer, 1), small)
        if is_updatable(case):
            # The new weights have never run, so that nothing which a first call adds to them is copied.
            yield "weights updated in place", lambda: layer().check_update(matrix_case(kernel, case, 1), small)
