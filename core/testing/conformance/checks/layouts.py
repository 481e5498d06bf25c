"""The checks of a KV layout, which run in the cases of the attention backends that read it."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from msgspec.structs import replace

from core.api import LATENT, PAGED, AttentionNeed
from core.kernel_checks.causes import blaming, bucket_counts, check_each_count
from core.kernel_checks.layouts import LayoutCase
from core.kernel_checks.paged import USUAL, Variation
from core.kernel_checks.stored import moved_case, transformed_case
from core.kernel_checks.transforms import Stage, Transforms, stages_of
from core.testing.conformance.cases.design import Case
from core.testing.conformance.checks.building import Check, Shapes, cache_factory, is_thorough, paged_case

FAR_SLOTS = "the kernel or its KV layout is wrong only for slots past 32,767, which do not fit in 16 bits"


def checks_layout(case: Case, need: AttentionNeed) -> bool:
    """Whether a case checks its KV layout. Most backends share core's layouts, so only large cases recheck those."""
    return case.has_large_batches if need.kv_layout in (PAGED, LATENT) else is_thorough(case)


class LayoutTrials:
    """The checks of one case's KV layout."""

    def __init__(self, case: Case, need: AttentionNeed) -> None:
        self._case, self._machine, self._need = case, case.design.machine, replace(need, mask="chain")
        self._transforms = Transforms(self._need, self._machine.context(need.dtype, {}))

    def alone(self) -> Iterator[Check]:
        """Yield the checks that need no attention kernel."""
        layout = LayoutCase(self._machine.registry.layouts[self._need.kv_layout], self._transforms)
        stages = stages_of(self._need)

        def writes(stage: Stage) -> None:
            layout.check_applies(stage)
            layout.check_queries(stage)

        yield "bytes_per_token", layout.check_size
        for stage in stages:
            yield f"cache write: {stage}", partial(writes, stage)
        yield "cache move", layout.check_moves
        if self._case.has_large_batches:
            counts, check = bucket_counts(self._machine.largest_batch[0]), partial(layout.check_queries, stages[-1])
            yield "cache write: every bucket of token counts", partial(check_each_count, counts, "tokens", check)

    def read_back(self, kernel: Any, shapes: Shapes) -> Iterator[Check]:
        """Yield the checks in which the kernel attends over what the layout stored, for sequences of these shapes."""
        need, quant = self._need, self._case.design.offer.activation_quant
        name, make_cache = f"the KV layout {need.kv_layout}", cache_factory(need, self._machine)
        # Transformed values are not exact in a narrow type, and a layout may round them at any step.
        is_narrow = {need.dtype, need.kv_dtype} != {"float32"}

        def usual() -> None:
            paged_case(need, self._machine, shapes).check(kernel, quant)

        def written(stage: Stage) -> None:
            with blaming(f"write of {name} gets the {stage} of what it stores wrong", usual):
                layer = transformed_case(self._transforms, stage, make_cache, shapes)
                layer.check(kernel, "fp8" if is_narrow and quant == "none" else quant)

        def moved(variation: Variation) -> None:
            moved_case(partial(paged_case, need, self._machine, shapes, variation), make_cache).check(kernel, quant)

        def moved_near_and_far() -> None:
            with blaming(f"move of {name} must copy all that a slot holds, and read before it writes", usual):
                moved(USUAL)
            if self._case.has_large_batches:
                with blaming(FAR_SLOTS):
                    moved(Variation(far_slots=True))

        for stage in stages_of(need):
            yield f"cache read back: {stage}", partial(written, stage)
        yield "cache read back: move", moved_near_and_far
