"""Running one case: every batch that it is tried on, and how each turned out."""

import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Literal

import torch
from msgspec import Struct
from msgspec.structs import replace

from core.api import GPUS, AttentionNeed, LinearNeed, MoENeed, SpeculativeNeed
from core.checks import AttentionCase, LinearCase, MoECase, SparseCase
from core.checks.guards import StrayWrite
from core.checks.paged import PagedCase
from core.planning.matching import match
from core.testing.design import Case
from core.testing.machine import CONTEXT_LENGTH, Machine

Status = Literal["passed", "failed", "not run"]
Shapes = list[tuple[int, int]]
Check = tuple[str, Callable[[], object]]

_SETTING_UP = "setting up"
_NO_STRAY_WRITES = "no stray writes"
_GUESSES = 4


class Outcome(Struct, frozen=True):
    status: Status
    detail: str = ""


Outcomes = Mapping[str, Outcome]
"""By the name of the check."""


class NotRun(Exception):
    """A check cannot be made here."""


def verdict(outcomes: Outcomes) -> Status:
    found = {each.status for each in outcomes.values()}
    return "failed" if "failed" in found else "passed" if "passed" in found else "not run"


def whole(status: Status, detail: str) -> Outcomes:
    """For a case whose checks were never reached."""
    return {_SETTING_UP: Outcome(status, detail)}


def run(case: Case) -> Outcomes:
    design, outcomes = case.design, dict[str, Outcome]()
    fit = match(design.installed, case.need, design.machine.host, case.options, pinned=True)
    if fit.objections:
        return whole("not run" if fit.offered else "failed", f"it {fit.reasons}")
    with torch.inference_mode(), _interpreter() if design.machine.interprets else nullcontext():
        name = _SETTING_UP
        try:
            for name, check in list(_checks(case)):
                outcomes |= _attempt(name, check, case)
        except Exception as error:
            if _is_unbuilt(error, case):
                return whole("not run", "its library has not built this kernel")
            outcomes[name] = Outcome("failed", describe(error, case))
    if verdict(outcomes) == "passed" and not isinstance(case.need, SpeculativeNeed):
        outcomes[_NO_STRAY_WRITES] = Outcome("passed")
    return outcomes


def make_kernel(case: Case) -> Any:
    context = case.design.machine.context(case.need.dtype, case.options)
    return resolve_name(case.design.installed.backend.factory)(case.need, context)


def matrix_case(kernel: Any, case: Case) -> LinearCase | MoECase:
    kind = LinearCase if isinstance(kernel.need, LinearNeed) else MoECase
    stored = case.design.machine.registry.formats[kernel.need.weight_format]
    return kind(kernel, stored, case.design.offer.activation_quant)


def paged_case(need: AttentionNeed, machine: Machine, shapes: Shapes) -> PagedCase:
    context, make_cache = machine.context(need.dtype, {}), machine.registry.layouts[need.kv_layout].factory
    if need.variant != "sparse_mla":
        return AttentionCase(need, context, resolve_name(make_cache), shapes)
    span = min(2 * shapes[0][0] + 1, *(length for _, length in shapes)) if need.mask == "tree" else 0
    return SparseCase(need, context, resolve_name(make_cache), shapes, span)


def _attempt(name: str, check: Callable[[], object], case: Case) -> Outcomes:
    """Other errors end the case: after one, a GPU may answer everything with the same."""
    try:
        check()
    except NotRun as reason:
        return {name: Outcome("not run", str(reason))}
    except StrayWrite as error:
        return dict.fromkeys([name, _NO_STRAY_WRITES], Outcome("failed", str(error)))
    except AssertionError as error:
        return {name: Outcome("failed", describe(error, case))}
    return {name: Outcome("passed")}


def _checks(case: Case) -> Iterator[Check]:
    machine, offer = case.design.machine, case.design.offer
    if isinstance(case.need, SpeculativeNeed):
        from core.testing.workers import worker_checks  # It imports the whole engine.

        yield from worker_checks(case, case.need)
        return
    kernel = make_kernel(case)
    is_captured = offer.graph != "none" and not GPUS.isdisjoint(offer.devices)
    replay = ("graph replay" if machine.has_gpu else "graph replay, emulated") if is_captured else None
    if isinstance(case.need, LinearNeed | MoENeed):
        layer, (small, large) = matrix_case(kernel, case), machine.batch_sizes
        for tokens in (1, 0, small, large):
            yield {0: "no tokens", 1: "one token"}.get(tokens, f"{tokens:,} tokens"), partial(layer.check, tokens)
        if replay:
            yield replay, partial(layer.check, small, replay=True)
    elif isinstance(case.need, AttentionNeed):
        yield from _attention_checks(kernel, case, case.need, replay)


def _attention_checks(kernel: Any, case: Case, need: AttentionNeed, replay: str | None) -> Iterator[Check]:
    machine, offer = case.design.machine, case.design.offer
    # Past a window or the indexer's picks: up to there, a kernel that ignored them would pass.
    reach = min(max(need.window, need.index_topk, 64) * 3 // 2 + 38, CONTEXT_LENGTH)
    (small, large), page = machine.batch_sizes, min(need.page_size, 256)
    few = 1 if need.phase == "decode" else _GUESSES
    if need.phase == "prefill":
        mixed = [(7, 7), (33, reach), (1, 2 * page), (page + 1, page + 1)]
        many = [(large, large + 77), (small, small)]
    else:
        mixed = [(few, length) for length in (9, reach, 9 * page, page + 9, 65)]
        many = [(few, large), *((few, 9 + 37 * n % 90) for n in range(large // 16))]
    slack = 3 if offer.graph == "device_lengths" and need.phase != "prefill" else 0

    def check(shapes: Shapes, replay: bool = False, layer: AttentionNeed = need) -> None:
        paged_case(layer, machine, shapes).check(kernel, offer.activation_quant, replay, slack)

    # Even under a tree mask, not every call has a tree. Nor has each as many queries.
    chain = replace(need, mask="chain")
    yield "one sequence", partial(check, [(min(few, 3), min(few, 3))], layer=chain)
    yield "no tokens", lambda: paged_case(need, machine, [(1, 1)]).check_without_tokens(kernel)
    yield "mixed lengths and prefixes on shuffled pages", partial(check, mixed)
    yield f"{large:,} tokens", partial(check, many)
    if replay and need.phase != "prefill":  # The engine never captures one.
        yield replay, partial(check, mixed, replay=True)


def _interpreter() -> Any:
    from core.testing.interpreter import mended_interpreter  # Not every platform has Triton.

    return mended_interpreter()


def _is_unbuilt(error: BaseException | None, case: Case) -> bool:
    names = case.design.installed.backend.unbuilt_errors
    return error is not None and (type(error).__name__ in names or _is_unbuilt(error.__cause__, case))


def describe(error: Exception, case: Case) -> str:
    """With the place, unless it is one of the kit's own findings.

    That is the backend's last line, if it was running: below it lie only torch and the kit's guards.
    """
    places = list(traceback.walk_tb(error.__traceback__))
    innermost = Path(places[-1][0].f_code.co_filename)
    if isinstance(error, AssertionError) and innermost.parent.parent == Path(__file__).parent.parent:
        return str(error)
    package = case.design.installed.backend.factory.partition(":")[0].rsplit(".", 1)[0]
    own = [each for each in places if f"{each[0].f_globals.get('__name__')}.".startswith(f"{package}.")]
    frame, line = (own or places)[-1]
    return f"{type(error).__name__}: {str(error).strip()[-1500:]} ({frame.f_code.co_filename}:{line})"
