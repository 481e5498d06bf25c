"""Run all the checks of one case, and record how each turned out."""

import traceback
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from pkgutil import resolve_name
from typing import Any, Literal

import torch
from msgspec import Struct

from core.kernel_checks.causes import NotRun
from core.kernel_checks.guards import StrayWrite
from core.planning.solve.backends.matching import match
from core.testing.conformance.cases.design import Case

Status = Literal["passed", "failed", "not run"]

_SETTING_UP = "setting up"
_NO_STRAY_WRITES = "no stray writes"


class Outcome(Struct, frozen=True):
    """How one check turned out. `detail` is the error, or the reason why the check did not run."""

    status: Status
    detail: str = ""


Outcomes = Mapping[str, Outcome]
"""A case's outcomes, keyed by the name of the check."""


def overall_status(outcomes: Outcomes) -> Status:
    """Return a case's status: failed if any check failed, or else passed if any passed."""
    found = {each.status for each in outcomes.values()}
    return "failed" if "failed" in found else "passed" if "passed" in found else "not run"


def whole(status: Status, detail: str) -> Outcomes:
    """Return the outcomes of a case that ended before its checks began."""
    return {_SETTING_UP: Outcome(status, detail)}


def run(case: Case) -> Outcomes:
    """Run a case in this process, and return the outcome of each check."""
    design, outcomes = case.design, dict[str, Outcome]()
    fit = match(design.installed, case.need, design.machine.host, case.options, pinned=True)
    if fit.objections:
        return whole("not run" if fit.offered else "failed", f"it {fit.reasons}")
    with torch.inference_mode(), _interpreter() if design.machine.interprets else nullcontext():
        name = _SETTING_UP
        try:
            for name, check in list(resolve_name(design.spec.checks)(case)):
                outcomes |= _attempt(name, check, case)
        except Exception as error:
            if _is_unbuilt(error, case):
                return whole("not run", "its library has not built this kernel")
            outcomes[name] = Outcome("failed", describe(error, case))
    if overall_status(outcomes) == "passed" and design.spec.is_kernel:
        outcomes[_NO_STRAY_WRITES] = Outcome("passed")
    return outcomes


def _attempt(name: str, check: Callable[[], object], case: Case) -> Outcomes:
    """Run one check. Errors other than assertions end the case, since a GPU may repeat them on every later call."""
    try:
        check()
    except NotRun as reason:
        return {name: Outcome("not run", str(reason))}
    except StrayWrite as error:
        return dict.fromkeys([name, _NO_STRAY_WRITES], Outcome("failed", describe(error, case)))
    except AssertionError as error:
        return {name: Outcome("failed", describe(error, case))}
    return {name: Outcome("passed")}


def _interpreter() -> Any:
    from core.testing.interpreter import mended_interpreter  # Not every platform has Triton.

    return mended_interpreter()


def _is_unbuilt(error: BaseException | None, case: Case) -> bool:
    """Whether the error or its cause is one that the backend lists in `unbuilt_errors`."""
    names = case.design.installed.backend.unbuilt_errors
    return error is not None and (type(error).__name__ in names or _is_unbuilt(error.__cause__, case))


def describe(error: Exception, case: Case) -> str:
    """Describe an error: each cause that the checks attached to it on a line, and then the error itself."""
    return "\n".join([*reversed(getattr(error, "__notes__", ())), _with_place(error, case)])


def _with_place(error: Exception, case: Case) -> str:
    """Format an error with its source location, unless it is an assertion of core's own checks.

    The location is the backend's innermost line, if it was running. Deeper frames are only torch and core's guards.
    """
    places = list(traceback.walk_tb(error.__traceback__))
    innermost = str(places[-1][0].f_globals.get("__name__"))
    if isinstance(error, AssertionError) and innermost.startswith(("core.kernel_checks.", "core.testing.")):
        return str(error)
    package = case.design.installed.backend.factory.partition(":")[0].rsplit(".", 1)[0]
    own = [each for each in places if f"{each[0].f_globals.get('__name__')}.".startswith(f"{package}.")]
    frame, line = (own or places)[-1]
    return f"{type(error).__name__}: {str(error).strip()[-1500:]} ({frame.f_code.co_filename}:{line})"
