"""Ways out of a refusal. Each is negotiated again, so a printed fix is one that works."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

from core.planning.problems import Edit, Problem
from core.planning.settings import Settings

_MOST_FIXES = 3
_MOST_TRIES = 40


@dataclass(frozen=True, slots=True)
class Fix:
    edits: tuple[Edit, ...]
    settings: Settings

    @property
    def changes(self) -> set[str]:
        """Another number for the same flag is no new way out."""
        return {edit.setting if type(edit.value) is int else str(edit) for edit in self.edits}

    @property
    def summary(self) -> str:
        return "; ".join(map(str, self.edits))


def find_fixes(
    settings: Settings, problems: Sequence[Problem], problems_of: Callable[[Settings], Sequence[Problem]]
) -> list[Fix]:
    """With many problems a broad search runs out of tries, so then it follows only the likeliest edit of each."""
    if fixes := _search(settings, problems, problems_of, None):
        return fixes
    return [_pruned(fix, settings, problems_of) for fix in _search(settings, problems, problems_of, 1)]


def _pruned(fix: Fix, original: Settings, problems_of: Callable[[Settings], Sequence[Problem]]) -> Fix:
    """Without the edits that did not help."""
    for doubted in fix.edits:
        rest = tuple(edit for edit in fix.edits if edit is not doubted)
        if not problems_of(edited := reduce(lambda settings, edit: edit.applied_to(settings), rest, original)):
            fix = Fix(rest, edited)
    return fix


def _search(
    settings: Settings,
    problems: Sequence[Problem],
    problems_of: Callable[[Settings], Sequence[Problem]],
    breadth: int | None,
) -> list[Fix]:
    """Breadth first, always mending the first problem that is left, so that the smallest fixes come first."""
    fixes: list[Fix] = []
    tried = [settings]
    frontier = deque([(Fix((), settings), problems)] if problems else [])
    while frontier and len(fixes) < _MOST_FIXES:
        attempt, remaining = frontier.popleft()
        if not remaining:
            if not any(fix.changes <= attempt.changes for fix in fixes):
                fixes.append(attempt)
            continue
        edits = next((problem.edits for problem in remaining if problem.edits), ())
        for edit in [each for each in edits if each.applied_to(attempt.settings) != attempt.settings][:breadth]:
            if len(tried) < _MOST_TRIES and (edited := edit.applied_to(attempt.settings)) not in tried:
                tried.append(edited)
                earlier = (e for e in attempt.edits if e.setting != edit.setting or isinstance(e.value, tuple))
                frontier.append((Fix((*earlier, edit), edited), problems_of(edited)))
    return fixes
