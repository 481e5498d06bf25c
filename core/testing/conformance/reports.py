"""Turn the outcomes of cases into a status for each claim, as text and as a record that can be saved."""

import shlex
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from core.planning.wording import counted
from core.testing.conformance.cases.design import Case, Design
from core.testing.conformance.cases.traits import WIDE
from core.testing.conformance.checks.runner import Outcome, Outcomes, Status, overall_status

Results = Sequence[tuple[Case, Outcomes]]

_FAILURES_SHOWN = 3
_WIDTH = 100


class Claim(Struct, frozen=True, omit_defaults=True):
    """One row of a report: some values of a trait or flag, or one check, and how they turned out."""

    name: str
    """The name of a trait, a flag or a check."""
    status: Status
    values: list[str] = []
    reason: str = ""


class Failure(Struct, frozen=True):
    """A case that failed: its first failing check, the error, and the command that runs it again."""

    check: str
    message: str
    command: str


class OfferReport(Struct, frozen=True, omit_defaults=True):
    """The results for a backend's offer, a family's tiny config or a part of a chat format's checks, counted from 1."""

    number: int
    summary: str
    obstacle: str = ""
    """Why none of the offer's cases could run, or empty if they could."""
    passed: int = 0
    """The number of cases that passed."""
    claims: list[Claim] = []
    failures: list[Failure] = []
    """The cases that failed, the simplest first."""


class Report(Struct, frozen=True):
    """The results for one backend, model family or chat format. `str(report)` is what `core verify` prints."""

    backend: str
    hardware: str
    libraries: dict[str, str]
    """The installed version of each library that the offers which could run require."""
    offers: list[OfferReport]
    finished: bool
    """False if the time limit ended the run before every case had run."""

    @property
    def ran(self) -> bool:
        """Whether any case ran, whether it passed or failed."""
        return any(each.passed or each.failures for each in self.offers)

    @property
    def failed(self) -> bool:
        """Whether any case failed."""
        return any(each.failures for each in self.offers)

    @property
    def summary(self) -> str:
        """One line with the backend's name and how many cases passed or failed."""
        passed, failed = sum(each.passed for each in self.offers), sum(len(each.failures) for each in self.offers)
        cases = counted(passed + failed, "case")
        counts = f"{failed} of {cases} failed" if failed else f"{cases} passed"
        return f"{self.backend}: {counts if self.ran else 'nothing ran'}{'' if self.finished else ', and time ran out'}"

    def __str__(self) -> str:
        noun = {"family": "tiny config", "chat": "part"}.get(self.backend.partition(":")[0], "offer")
        lines = [line for each in self.offers for line in _lines(each, noun)]
        return "\n".join([f"{self.backend} on {self.hardware}", *lines])


def report_offer(design: Design, results: Results, whole: bool) -> OfferReport:
    """Summarise one offer's results. Values that no case had are listed only if the `whole` offer was selected."""
    failed = sorted(
        (each for each in results if overall_status(each[1]) == "failed"), key=lambda each: len(str(each[0]))
    )
    passed = [case for case, outcomes in results if overall_status(outcomes) == "passed"]
    rows: dict[tuple[str, Status, str], list[str]] = {}
    for name, value, outcome in [*_values(design, results, whole), *_checks(results)]:
        rows.setdefault((name, outcome.status, outcome.detail), []).extend([] if value is None else [str(value)])
    return OfferReport(
        design.number,
        design.offer.summary,
        passed=len(passed),
        claims=[Claim(name, status, values, reason) for (name, status, reason), values in rows.items()],
        failures=[_with_sizes(first_failure(*each), each[0], passed) for each in failed],
    )


def first_failure(case: Case, outcomes: Outcomes) -> Failure:
    """Describe a failed case by its first failing check."""
    check, outcome = next(each for each in outcomes.items() if each[1].status == "failed")
    machine = case.design.machine
    where = " --interpret" if machine.interprets else "" if machine.has_gpu else " --device cpu"
    words = [case.design.installed.id, "--offer", str(case.design.number), "--case", case.differences]
    return Failure(check, outcome.detail, f"core verify {shlex.join(words)}{where}")


def _with_sizes(failure: Failure, case: Case, passed: Sequence[Case]) -> Failure:
    """Add to a failure's message each dimension in which its layer is larger than any that passed."""
    largest = {name: max(each.values[name] for each in passed) for name in WIDE if passed and name in case.values}
    notes = [
        f"it fails with {name} {case.values[name]:,}, and the largest that passed is {size:,}"
        for name, size in largest.items()
        if case.values[name] > size > 0
    ]
    return replace(failure, message="\n".join([failure.message, *notes]))


def _values(design: Design, results: Results, whole: bool) -> Iterator[tuple[str, Any, Outcome]]:
    """Yield an outcome for each value of each trait. A value passes if any case with that value passed."""
    for trait, choices in design.choices.items():
        if trait not in design.offer.traits and trait in design.installed.backend.NEED.__struct_fields__:
            continue
        found: dict[Any, list[Outcome]] = {}
        for goal in design.goals if whole else ():
            if goal.trait == trait:
                tried = [_of_case(outcomes) for case, outcomes in results if case.meets(goal)]
                best = _first(tried, "passed", "failed") or Outcome("not run", "time ran out")
                found.setdefault(goal.value, []).append(best)
        for case, outcomes in results:
            if overall_status(outcomes) == "passed" or not whole:
                found.setdefault(case.values[trait], [_of_case(outcomes)])
        if whole:
            lost = {
                edge[0]: "no layer that the offer takes here has it"
                for edge in choices.named
                if not found.keys() & edge
            }
            found |= {value: [Outcome("not run", reason)] for value, reason in {**lost, **choices.excluded}.items()}
        for value in sorted(found):
            yield trait, value, _first(found[value], "failed", "not run") or Outcome("passed")


def _checks(results: Results) -> Iterator[tuple[str, None, Outcome]]:
    made = [outcomes for _, outcomes in results if overall_status(outcomes) != "not run"]
    for name in dict.fromkeys(name for outcomes in made for name in outcomes):
        if outcome := _first([each[name] for each in made if name in each], "failed", "passed"):
            yield name, None, outcome if outcome.status == "not run" else Outcome(outcome.status)


def _of_case(outcomes: Outcomes) -> Outcome:
    return next(iter(outcomes.values())) if (status := overall_status(outcomes)) == "not run" else Outcome(status)


def _first(outcomes: Sequence[Outcome], *statuses: Status) -> Outcome | None:
    """Return an outcome with the earliest of `statuses` that occurs, or else any outcome."""
    ranked = (each for status in statuses for each in outcomes if each.status == status)
    return next(ranked, outcomes[0] if outcomes else None)


def _lines(offer: OfferReport, noun: str) -> Iterator[str]:
    yield _wrapped(f"  {noun} {offer.number}: ", offer.summary)
    if offer.obstacle:
        yield _wrapped(f"    {'not run':9}", offer.obstacle)
    width = max((len(each.name) for each in offer.claims if each.values), default=0)
    for claim in offer.claims:
        status, reason = claim.status.replace("failed", "FAILED"), claim.reason and f"({claim.reason})"
        text = f"{', '.join(claim.values)} {reason}".strip()
        yield _wrapped(f"    {status:9}{claim.name:{width}}  ", text)
    for failure in offer.failures[:_FAILURES_SHOWN]:
        yield f"\n    {failure.check}: {textwrap.indent(failure.message, ' ' * 6).lstrip()}\n      {failure.command}"
    if (more := len(offer.failures) - _FAILURES_SHOWN) > 0:
        yield f"\n    and {counted(more, 'case')} more"


def _wrapped(lead: str, text: str) -> str:
    indent = " " * len(lead)
    wrapped = textwrap.fill(text, _WIDTH, initial_indent=lead, subsequent_indent=indent, break_on_hyphens=False)
    return wrapped or lead.rstrip()
