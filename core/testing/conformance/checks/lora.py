"""The checks that a case of a LoRA backend runs."""

from collections.abc import Iterator
from functools import cache, partial

from core.kernel_checks.causes import bucket_counts, check_each_count
from core.kernel_checks.gemm.lora import LoRACase, Mix
from core.testing.conformance.cases.design import Case
from core.testing.conformance.checks.building import Check, is_thorough, make_kernel, replay_name


def lora_checks(case: Case) -> Iterator[Check]:
    """Yield the checks of a LoRA case."""
    layer, machine = cache(partial(LoRACase, make_kernel(case))), case.design.machine
    small, large = machine.batch_sizes

    def check(tokens: int, mix: Mix = "mixed", replay: bool = False) -> None:
        layer().check(tokens, mix, replay)

    for name, tokens in {"one token": 1, "no tokens": 0, f"{small} tokens": small, f"{large:,} tokens": large}.items():
        yield name, partial(check, tokens)
    if replay := replay_name(case):
        yield replay, partial(check, small, replay=True)
    if case.has_large_batches:
        counts = bucket_counts(machine.largest_batch[0])
        yield "every bucket of token counts", partial(check_each_count, counts, "tokens", check)
    if is_thorough(case):
        yield "the base model alone", partial(check, small, "base only")
        yield "one adapter for all tokens", partial(check, large, "one adapter")
        yield "adapters with one token each", partial(check, large, "most tiles")
        yield "adapters swapped in place", lambda: layer().check_swap(small)
