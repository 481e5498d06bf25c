"""The checks of a KV layout, which run in the cases of the attention backends that read it."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from msgspec.structs import replace

from core.api import LATENT, PAGED, AttentionNeed
from core.api.needs import GQA_VARIANTS
from core.kernel_checks.attention.compressed import CompressedCase
from core.kernel_checks.attention.layouts import LayoutCase, check_buffers, check_size, layout_name
from core.kernel_checks.attention.paged import USUAL, Variation
from core.kernel_checks.attention.stored import moved_case, read_back_precision, transformed_case
from core.kernel_checks.attention.transforms import Stage, Transforms, stages_of
from core.kernel_checks.causes import blaming, bucket_counts, check_each_count
from core.testing.conformance.cases.design import Case
from core.testing.conformance.checks.building import Check, Shapes, cache_factory, is_thorough, paged_case

FAR_SLOTS = "the kernel or its KV layout is wrong only for slots past 32,767, which do not fit in 16 bits"


def _checks_layout(case: Case, need: AttentionNeed) -> bool:
    """Whether a case checks its KV layout. Most backends share core's layouts, so only large cases recheck those."""
    return case.has_large_batches if need.kv_layout in (PAGED, LATENT) else is_thorough(case)


def layout_trials(case: Case, need: AttentionNeed) -> Sequence["LayoutTrials | CompressedLayoutTrials"]:
    """Return the checks of a case's KV layout: with full RoPE, and with each other kind that the layout offers."""
    if not _checks_layout(case, need):
        return []
    if need.variant == "compressed":
        return [CompressedLayoutTrials(case, need)]
    layout = case.design.machine.registry.layouts[need.kv_layout]
    partial_ropes = [replace(need, rope="partial", rotary_dim=dim) for dim in range(2, need.head_dim, 2)]
    offered = [each for each in partial_ropes if not layout.objections(each)]
    # A quarter of the head, as published models have, and the widest, which is rarely a power of two.
    quarter = sorted(offered, key=lambda each: abs(each.rotary_dim - need.head_dim / 4))[:1]
    stored = [each for each in [replace(need, rope="none")] if not layout.objections(each)]
    others = [*quarter, *offered[-1:], *stored] if need.variant in GQA_VARIANTS else []
    return [LayoutTrials(case, each) for each in dict.fromkeys([need, *others])]


def _buffer_checks(case: Case, needs: Sequence[AttentionNeed]) -> Iterator[Check]:
    """Yield the check of `buffers` in the caches for these needs of one layer, if their layout declares the method."""
    machine = case.design.machine

    def check() -> None:
        for need in needs:
            check_buffers(cache_factory(need, machine), need, machine.context(need.dtype, {}))

    if machine.registry.layouts[needs[0].kv_layout].has_buffers:
        yield "cache buffers", check


class LayoutTrials:
    """The checks of one case's KV layout, for one kind of RoPE."""

    def __init__(self, case: Case, need: AttentionNeed) -> None:
        self._case, self._machine, self._need = case, case.design.machine, need.without_tree()
        self._transforms = Transforms(self._need, self._machine.context(need.dtype, {}))
        self._suffix = ", partial RoPE" if need.rope == "partial" else ""

    def alone(self) -> Iterator[Check]:
        """Yield the checks that need no attention kernel."""
        need, stages = self._need, stages_of(self._need)
        layout = LayoutCase(cache_factory(need, self._machine), self._transforms)

        def writes(stage: Stage) -> None:
            layout.check_applies(stage)
            layout.check_queries(stage)

        def size() -> None:
            for own in [need, need.without_indexer()] if need.shares_picks else [need]:
                case = LayoutCase(cache_factory(own, self._machine), Transforms(own, self._transforms.context))
                case.check_size(self._machine.registry.layouts[own.kv_layout].bytes_per_token(own))

        yield "bytes_per_token", size
        for stage in stages:
            yield f"cache write: {stage}{self._suffix}", partial(writes, stage)
        if need.rope == "none":
            yield "cache store", layout.check_stores
        if need.rope != "full":
            return
        yield "cache move", layout.check_moves
        yield from _buffer_checks(self._case, [need, need.without_indexer()] if need.shares_picks else [need])
        if self._case.has_large_batches:
            counts, check = bucket_counts(self._machine.largest_batch[0]), partial(layout.check_queries, stages[-1])
            yield "cache write: every bucket of token counts", partial(check_each_count, counts, "tokens", check)

    def read_back(self, kernel: Any, shapes: Shapes) -> Iterator[Check]:
        """Yield the checks in which the kernel attends over what the layout stored, for sequences of these shapes."""
        need, quant = self._need, self._case.design.offer.activation_quant
        name, make_cache = layout_name(need), cache_factory(need, self._machine)

        def usual() -> None:
            paged_case(replace(need, rope="full", rotary_dim=0), self._machine, shapes).check(kernel, quant)

        def stored() -> None:
            with blaming(f"store of {name} must cache keys and values as they are, whatever their strides", usual):
                paged_case(need, self._machine, shapes).check(kernel, quant)
            if self._case.has_large_batches:
                with blaming(FAR_SLOTS):
                    paged_case(need, self._machine, shapes, Variation(far_slots=True)).check(kernel, quant)

        def written(stage: Stage) -> None:
            with blaming(f"write of {name} gets the {stage} of what it stores wrong", usual):
                layer = transformed_case(self._transforms, stage, make_cache, shapes)
                layer.check(kernel, read_back_precision(need, quant))

        def moved(variation: Variation) -> None:
            moved_case(partial(paged_case, need, self._machine, shapes, variation), make_cache).check(kernel, quant)

        def moved_near_and_far() -> None:
            with blaming(f"move of {name} must copy all that a slot holds, and read before it writes", usual):
                moved(USUAL)
            if self._case.has_large_batches:
                with blaming(FAR_SLOTS):
                    moved(Variation(far_slots=True))

        for stage in stages_of(need):
            yield f"cache read back: {stage}{self._suffix}", partial(written, stage)
        if need.rope == "none":
            yield "cache read back: store", stored
        if need.rope == "full":
            yield "cache read back: move", moved_near_and_far


class CompressedLayoutTrials:
    """The checks of a compressed layout that remain, since every `CompressedCase` checks its write and compressors."""

    def __init__(self, case: Case, need: AttentionNeed) -> None:
        self._case, self._machine, self._need = case, case.design.machine, need
        self._context, self._make_cache = self._machine.context(need.dtype, {}), cache_factory(need, self._machine)

    def alone(self) -> Iterator[Check]:
        need, declared = self._need, self._machine.registry.layouts[self._need.kv_layout].bytes_per_token

        def size() -> None:
            for own in [need, need.of_entries()] if need.compress_ratio else [need]:
                check_size(self._make_cache, own, self._context, declared(own))

        yield "bytes_per_token", size
        yield from _buffer_checks(self._case, [need, need.of_entries()] if need.compress_ratio else [need])

    def read_back(self, kernel: Any, shapes: Shapes) -> Iterator[Check]:
        def moved() -> None:
            layer = CompressedCase(self._need, self._context, self._make_cache, shapes)
            layer.move_pages()
            with blaming(f"move of {layout_name(self._need)} must copy all that a page holds, and read first"):
                layer.check(kernel, self._case.design.offer.activation_quant)

        yield "cache read back: move", moved
