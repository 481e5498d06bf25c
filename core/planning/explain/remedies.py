"""Finds the flags that would avoid a servable plan's warnings. Like fixes, each has been planned."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from core.planning.explain.fixes import FOR_A_WARNING, Fix, find_fixes
from core.planning.problems import Problem, Shortfall
from core.planning.settings import Settings
from core.planning.solve.make_plan import Outcome


@dataclass(frozen=True, slots=True)
class PlanWarning:
    """A shortfall of a servable plan, with the changes that are known to avoid it."""

    subject: str
    message: str
    remedies: tuple[Fix, ...] = ()


def with_remedies(
    shortfall: Shortfall, present: Sequence[Shortfall], settings: Settings, outcome_of: Callable[[Settings], Outcome]
) -> PlanWarning:
    """Search for servable variations that lack `shortfall`, and have none besides the others that are `present`."""
    tolerated = {each.subject for each in present} - {shortfall.subject}

    def obstacles(edited: Settings) -> list[Problem]:
        outcome = outcome_of(edited)
        # A refusal's edits are not followed: they could end a warning by asking for less, as for a shorter context.
        refusals = [Problem(each.message) for each in outcome.problems]
        return refusals + [Problem(it.message, it.edits) for it in outcome.shortfalls if it.subject not in tolerated]

    remedies = find_fixes(settings, (), [Problem(shortfall.message, shortfall.edits)], obstacles, FOR_A_WARNING)
    return PlanWarning(shortfall.subject, shortfall.message, tuple(remedies))
