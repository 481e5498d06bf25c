"""Build a case's kernel, and the random layers to try it on."""

from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any

from msgspec.structs import replace

from core.api import GPUS, AttentionNeed, LinearNeed
from core.kernel_checks import AttentionCase, CompressedCase, LinearCase, MoECase, SparseCase
from core.kernel_checks.attention.paged import USUAL, MakeCache, PagedCase, Variation
from core.testing.conformance.cases.design import Case
from core.testing.conformance.cases.machine import Machine

Shapes = list[tuple[int, int]]
"""Each sequence's number of queries and its whole length."""
Check = tuple[str, Callable[[], object]]
"""A name for the report, and a function that raises if the check fails."""


def make_kernel(case: Case) -> Any:
    """Build the kernel of the case's backend for the case's need."""
    context = case.design.machine.context(case.need.dtype, case.options)
    return resolve_name(case.design.installed.backend.factory)(case.need, context)


def make_prefill_kernel(case: Case) -> Any:
    """Build the backend's prefill kernel for the case's layer, whose bits a batch-invariant kernel must match."""
    need, backend = replace(case.need, phase="prefill", mask="chain"), case.design.installed.backend
    if all(offer.objections(need) for offer in backend.offers):
        raise AssertionError("a batch-invariant backend serves all of a layer's phases, but this one offers no prefill")
    return resolve_name(backend.factory)(need, case.design.machine.context(need.dtype, case.options))


def matrix_case(kernel: Any, case: Case, layer: int = 0) -> LinearCase | MoECase:
    """Return a random linear or MoE layer on this kernel. Each `layer` number gives different weights."""
    kind = LinearCase if isinstance(kernel.need, LinearNeed) else MoECase
    stored = case.design.machine.registry.formats[kernel.need.weight_format]
    return kind(kernel, stored, case.design.offer.activation_quant, layer)


def paged_case(
    need: AttentionNeed,
    machine: Machine,
    shapes: Shapes,
    variation: Variation = USUAL,
    make_cache: MakeCache | None = None,
) -> PagedCase:
    """Return random attention inputs and a filled KV cache for sequences of these shapes."""
    context, make_cache = machine.context(need.dtype, {}), make_cache or cache_factory(need, machine)
    if need.variant == "compressed":
        return CompressedCase(need, context, make_cache, shapes, variation)
    if need.variant != "sparse_mla":
        return AttentionCase(need, context, make_cache, shapes, variation)
    span = min(2 * shapes[0][0] + 1, *(length for _, length in shapes)) if need.mask == "tree" else 0
    return SparseCase(need, context, make_cache, shapes, span, variation)


def cache_factory(need: AttentionNeed, machine: Machine) -> MakeCache:
    """Return the function that makes a KV cache in the need's layout."""
    factory: MakeCache = resolve_name(machine.registry.layouts[need.kv_layout].factory)
    return factory


def replay_name(case: Case) -> str | None:
    """Return the name of the graph replay check, or None if the case's kernel is never captured."""
    offer = case.design.offer
    if offer.graph == "none" or GPUS.isdisjoint(offer.devices) or case.values.get("phase") == "prefill":
        return None
    return "graph replay" if case.design.machine.has_gpu else "graph replay, emulated"


def is_updatable(case: Case) -> bool:
    """Whether the case's offer claims that its weights may be overwritten in place."""
    offer = case.design.offer
    return case.design.installed.backend.updatable if offer.updatable is None else offer.updatable


def is_thorough(case: Case) -> bool:
    """Whether a case also gets the checks that are cheap everywhere except in Triton's interpreter."""
    return case.has_large_batches or not case.design.machine.interprets
