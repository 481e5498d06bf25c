"""Time a backend beside the others that fit the same need, for `core verify --bench`."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pkgutil import resolve_name
from typing import cast

import torch

from core.api import AttentionNeed, RecurrentNeed, SpeculativeNeed
from core.kernel_checks import RecurrentCase
from core.kernel_checks.gemm.lora import LoRACase
from core.kernel_checks.timing import seconds_a_call
from core.planning.solve.backends.matching import match
from core.testing.conformance.cases.design import Case, Design
from core.testing.conformance.checks.building import make_kernel, matrix_case, paged_case
from core.testing.conformance.checks.dispatch import step_of_one_rank
from core.testing.conformance.checks.runner import describe

Workload = tuple[str, Callable[[], object]]

_CACHED = 1024
_SECONDS = 0.3
_CALLS_IN_A_GRAPH = 10


def timings(case: Case) -> Iterator[list[str]]:
    """Yield the rows of a table of timings: a heading, the case's backend, and each other backend that fits."""
    design, heading = case.design, None
    for installed in sorted(
        design.machine.registry.of_kind(design.installed.kind), key=lambda b: b != design.installed
    ):
        is_own = installed == design.installed
        fit = match(installed, case.need, design.machine.host, case.options, pinned=is_own)
        if fit.objections:
            continue
        number = design.number if is_own else list(installed.backend.offers).index(fit.offer) + 1
        rival = Case(Design(design.machine, installed, number), case.values)
        try:
            with torch.inference_mode():
                seconds = {
                    name: _median_seconds(run, rival) for name, run in resolve_name(design.spec.workloads)(rival)
                }
        except Exception as error:
            yield [installed.backend.name, describe(error, rival).splitlines()[0]]
            continue
        if not heading:
            yield (heading := ["", *seconds])
        yield [installed.backend.name, *(f"{each * 1e6:,.0f} µs" for each in seconds.values())]


def worker_workloads(case: Case) -> Iterator[Workload]:
    from core.testing.conformance.checks.workers import engines, requests  # It imports the whole engine.

    need = cast(SpeculativeNeed, case.need)
    with engines(case, need) as (engine, _):
        yield "six requests to a tiny model", partial(engine.generate, *requests(need, 0))


def matrix_workloads(case: Case) -> Iterator[Workload]:
    layer = matrix_case(make_kernel(case), case)
    for tokens in (1, 64, 1024):
        yield f"{tokens:,} token{'s' * (tokens > 1)}", partial(layer.run, *layer.inputs(tokens))


def dispatch_workloads(case: Case) -> Iterator[Workload]:
    for tokens in (1, 16, 128):
        yield f"{tokens} token{'s' * (tokens > 1)}, without links", step_of_one_rank(case, tokens)


def lora_workloads(case: Case) -> Iterator[Workload]:
    layer = LoRACase(kernel := make_kernel(case))
    for tokens in (1, 64, 1024):
        yield f"{tokens:,} token{'s' * (tokens > 1)}", partial(kernel.run, layer.weights, *layer.inputs(tokens))


def recurrent_workloads(case: Case) -> Iterator[Workload]:
    kernel, need = make_kernel(case), cast(RecurrentNeed, case.need)
    tokens = {"prefill": _CACHED, "decode": 1, "verify": need.draft_tokens}[need.phase]
    for count in (1, 2) if need.phase == "prefill" else (1, 64):
        layer = RecurrentCase(kernel, [(tokens, _CACHED)] * count)
        layer.plan()
        yield f"{count} x {tokens:,} token{'s' * (tokens > 1)}", partial(layer.run, layer.new_outs())


def attention_workloads(case: Case) -> Iterator[Workload]:
    kernel, need = make_kernel(case), cast(AttentionNeed, case.need)
    queries = {"prefill": _CACHED, "decode": 1, "verify": 4}[need.phase]
    for count in (1, 2) if need.phase == "prefill" else (1, 64):
        layer = paged_case(need, case.design.machine, [(queries, _CACHED)] * count)
        kernel.plan(replace(layer.host, captured=_is_captured(case)))
        yield f"{count} x {_CACHED:,} tokens", partial(layer.run, kernel, layer.new_out())


def _is_captured(case: Case) -> bool:
    design = case.design
    is_kernel = design.spec.is_kernel and case.values.get("phase") != "prefill"
    return is_kernel and design.machine.has_gpu and design.offer.graph != "none"


def _median_seconds(run: Callable[[], object], case: Case) -> float:
    device, in_graph = torch.device("cuda" if case.design.machine.has_gpu else "cpu"), _is_captured(case)
    return seconds_a_call([run] * (_CALLS_IN_A_GRAPH if in_graph else 1), device, _SECONDS, in_graph)
