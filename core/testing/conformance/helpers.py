"""Run `core verify` from a test suite. Cases run in the calling process, where a debugger can reach them."""

from unittest import SkipTest

from core.testing.conformance.cases.design import Case
from core.testing.conformance.cases.machine import Machine
from core.testing.conformance.checks import runner
from core.testing.conformance.checks.runner import overall_status
from core.testing.conformance.reports import Report, first_failure
from core.testing.conformance.verification import Selection, run_selection, select


def verify(name: str, *, interpret: bool = False, offer: int | None = None, case: str | None = None) -> list[Report]:
    """Run `core verify NAME`, and return a report for each installed backend that the name selects.

    `name` is a backend's NAME or KIND:NAME, or the name of a weight format, a KV layout, a model family, a chat
    format as chat:NAME, or a plugin's distribution. The keywords are the command's flags.

    `interpret` requires `TRITON_INTERPRET=1` to have been set before Triton was
    imported, which `core.testing.pytest_plugin` does when there is no GPU.
    """
    return run_selection(Machine.find(interpret), Selection([name], offer, case))


def assert_verified(name: str, *, interpret: bool = False, offer: int | None = None, case: str | None = None) -> None:
    """Run `verify`, and fail with the table of claims if a case fails or if no case can run."""
    reports = verify(name, interpret=interpret, offer=offer, case=case)
    if any(each.failed for each in reports) or not any(each.ran for each in reports):
        raise AssertionError("\n\n".join([*(each.summary for each in reports), *map(str, reports)]))


def cases(name: str, *, interpret: bool = False) -> list[Case]:
    """Return a backend's cases that can run on this machine.

    Use them as `pytest.mark.parametrize("case", cases(NAME), ids=str)`, and pass each to `check`.
    """
    chosen = select(Machine.find(interpret), Selection([name]))
    return [case for each in chosen.values() if not isinstance(each, str) for case in each]


def check(case: Case) -> None:
    """Run one of `cases`. Fails with the command that repeats it, or skips the test if the case cannot run."""
    outcomes = runner.run(case)
    if overall_status(outcomes) == "not run":
        raise SkipTest(next(iter(outcomes.values())).detail)
    if overall_status(outcomes) == "failed":
        failure = first_failure(case, outcomes)
        raise AssertionError(f"{failure.check}: {failure.message}\n{failure.command}")
