"""Ways out of a refusal. Each is negotiated again, so a printed fix is one that works."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from core.planning.problems import Edit, Problem
from core.planning.settings import Settings

_MOST_FIXES = 3
_MOST_TRIES = 40


@dataclass(frozen=True, slots=True)
class Fix:
    edits: tuple[Edit, ...]
    settings: Settings

    @property
    def summary(self) -> str:
        return "; ".join(map(str, self.edits))


def find_fixes(
    settings: Settings, problems: Sequence[Problem], problems_of: Callable[[Settings], Sequence[Problem]]
) -> list[Fix]:
    """Breadth first, always mending the first problem that is left, so that the smallest fixes come first."""
    fixes: list[Fix] = []
    tried = [settings]
    frontier = deque([(Fix((), settings), problems)] if problems else [])
    while frontier and len(fixes) < _MOST_FIXES:
        attempt, remaining = frontier.popleft()
        if not remaining:
            if not any(set(map(str, fix.edits)) <= set(map(str, attempt.edits)) for fix in fixes):
                fixes.append(attempt)
            continue
        for edit in next((problem.edits for problem in remaining if problem.edits), ()):
            if len(tried) < _MOST_TRIES and (edited := edit.applied_to(attempt.settings)) not in tried:
                tried.append(edited)
                earlier = (e for e in attempt.edits if e.setting != edit.setting or isinstance(e.value, tuple))
                frontier.append((Fix((*earlier, edit), edited), problems_of(edited)))
    return fixes
