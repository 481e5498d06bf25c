"""Verify backends from end to end: generate the cases, run them, and narrow down the cause of any failure."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest

from core.api import ChatFormat, TransferBackend
from core.api.models import ModelFamily
from core.errors import UsageError
from core.planning.inputs.plugins.declarations import libraries_of
from core.testing.conformance.cases.design import Case, Design
from core.testing.conformance.cases.machine import Machine
from core.testing.conformance.cases.subjects import (
    chat_formats_named,
    families_named,
    left_out,
    outside_chat_formats,
    outside_families,
    subjects_named,
    transfers_named,
)
from core.testing.conformance.checks import runner
from core.testing.conformance.checks.runner import Outcomes, overall_status
from core.testing.conformance.processes import run_in_processes
from core.testing.conformance.reports import OfferReport, Report, Results, report_offer
from core.testing.conformance.transfers import verify_transfer


@dataclass(frozen=True, slots=True)
class Selection:
    """Which backends to verify, and optionally which one offer and which one case of them."""

    names: Sequence[str] = ()
    """The names given to `core verify`. Empty selects every backend, and plugins' families and chat formats."""
    offer: int | None = None
    case: str | None = None
    chat_template: str | None = None
    """The path of a Jinja file to check chat formats against, instead of the templates that they declare."""


def select(machine: Machine, selection: Selection) -> dict[Design, list[Case] | str]:
    """Return each selected offer's cases, or the reason why it has none on this machine."""
    named = {each.id: each for name in selection.names for each in subjects_named(machine.registry, name)}
    backends, chosen = (
        list(named.values() if selection.names else machine.registry.backends),
        dict[Design, list[Case] | str](),
    )
    if selection.offer is None and selection.case is None:
        backends += left_out(machine.registry, backends)
    for installed in backends:
        for number, offer in enumerate(installed.backend.offers, 1):
            if selection.offer not in (None, number):
                continue
            design = Design(machine, installed, number)
            if obstacles := machine.obstacles(installed, offer, named=bool(named)):
                chosen[design] = "; ".join(obstacles)
            elif selection.case is not None:
                chosen[design] = found if isinstance(found := design.parse(selection.case), str) else [found]
            else:
                chosen[design] = design.cases or _why_empty(design)
    if backends and not chosen:
        raise UsageError(f"there is no offer {selection.offer}; `core plugins` numbers them")
    return chosen


def run_selection(
    machine: Machine,
    selection: Selection,
    jobs: int = 0,
    time_limit: float | None = None,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> list[Report]:
    """Run the selected cases, and return a report for each backend, model family and chat format.

    With `jobs` of 0, a backend's cases run in this process, regardless of `time_limit`. Families and chat formats
    always run here.
    """
    deadline = None if time_limit is None else time.monotonic() + time_limit
    chosen, families = select(machine, selection), _select_families(machine, selection)
    chat_formats, transfers = _select_chat_formats(machine, selection), _select_transfers(machine, selection)
    planned = {design: list(cases) for design, cases in chosen.items() if not isinstance(cases, str)}
    results: dict[Design, list[tuple[Case, Outcomes]]] = {design: [] for design in planned}
    # Every offer gets its turn before any gets a second, in case time runs out. Workers take longest, and go first.
    turns = [case for turn in zip_longest(*planned.values()) for case in turn if case]
    queue = deque(sorted(turns, key=lambda case: case.design.spec.is_kernel))
    for case, outcomes in run_in_processes(machine, queue, jobs, deadline) if jobs else _run_here(queue):
        results[design := case.design].append((case, outcomes))
        if len(results[design]) == len(planned[design]) and selection.case is None:
            planned[design] += (more := _narrower_cases(design, results[design]))
            queue += more
        progress(sum(map(len, results.values())), sum(map(len, planned.values())))

    def report_of(design: Design) -> OfferReport:
        if isinstance(obstacle := chosen[design], str):
            return OfferReport(design.number, design.offer.summary, obstacle)
        return report_offer(design, results[design], whole=selection.case is None)

    reports = []
    for installed in {design.installed.id: design.installed for design in chosen}.values():
        own = [design for design in chosen if design.installed is installed]
        runnable = [design for design in own if design in planned]
        finished = all(len(results[design]) == len(planned[design]) for design in runnable)
        used = machine.host.versions_of(
            name for each in runnable for name in libraries_of(installed.backend, each.offer)
        )
        reports.append(Report(installed.id, str(machine), used, [*map(report_of, own)], finished))
    reports += [verify_transfer(machine, each, bool(jobs), deadline) for each in transfers]
    if families:
        from core.testing.conformance.families import verify_family  # Imported late: transformers takes seconds.

        reports += [verify_family(machine, each, selection.offer, deadline) for each in families]
    if chat_formats:
        from core.testing.conformance.chat_formats import verify_chat_formats

        declared = machine.registry.chat_formats
        reports += verify_chat_formats(chat_formats, declared, selection.chat_template, selection.offer, deadline)
    return reports


def _select_transfers(machine: Machine, selection: Selection) -> list[TransferBackend]:
    registry = machine.registry
    if not selection.names:
        return list(registry.transfers.values())
    named = {each.name: each for name in selection.names for each in transfers_named(registry, name)}
    if selection.case is None and selection.offer in (None, 1):
        return list(named.values())
    for name in selection.names:
        if name.removeprefix("transfer:") in named and not subjects_named(registry, name):
            raise UsageError(f"{name} is a transfer backend, which has no offers or cases to choose among")
    return []


def _select_families(machine: Machine, selection: Selection) -> list[ModelFamily]:
    if not selection.names:
        return outside_families(machine.registry)
    named = {each.name: each for name in selection.names for each in families_named(machine.registry, name)}
    if selection.case is None:
        return list(named.values())
    if alone := [name for name in selection.names if not subjects_named(machine.registry, name)]:
        raise UsageError(f"--case is for backends; --offer N selects one numbered part of {alone[0]}")
    return []


def _select_chat_formats(machine: Machine, selection: Selection) -> list[ChatFormat]:
    named = [each for name in selection.names for each in chat_formats_named(machine.registry, name)]
    if selection.chat_template is not None and not named:
        raise UsageError("--chat-template goes with the name of a chat format, as chat:NAME")
    if not selection.names:
        return outside_chat_formats(machine.registry)
    return [each for each in machine.registry.chat_formats if each in named and selection.case is None]


def _run_here(queue: deque[Case]) -> Iterator[tuple[Case, Outcomes]]:
    while queue:
        yield (case := queue.popleft()), runner.run(case)


def _narrower_cases(design: Design, results: Results) -> list[Case]:
    """Return cases that try each value of the cases that did not pass, alone on an otherwise typical layer.

    A value that could not run there is then tried with each case that passed, because a library may have built only
    some combinations.
    """
    passed, failed = (
        [case for case, found in results if overall_status(found) == each] for each in ("passed", "failed")
    )
    suspects = [goal for goal in design.goals if passed and not any(case.meets(goal) for case in passed)]
    unbuilt = [goal for goal in suspects if not any(case.meets(goal) for case in failed)]
    tried = {str(case) for case, _ in results}

    def untried(cases: Iterable[Case | None]) -> list[Case]:
        return list({str(case): case for case in cases if case and str(case) not in tried}.values())

    alone = untried(design.nearest([goal]) for goal in suspects)
    return alone or untried(case.changed_for(goal) for goal in unbuilt for case in passed)


def _why_empty(design: Design) -> str:
    """Explain why an offer has no cases on this machine."""
    for trait, choices in design.choices.items():
        if not choices.pool:
            reasons = [f"{trait} {value}: {reason}" for value, reason in choices.excluded.items()]
            return "; ".join(reasons) or f"it names no {trait}"
    return "no layer was found that it takes"
