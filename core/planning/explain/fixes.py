"""Searches for fixes to a refused command. Each is planned again, so every printed fix is known to be accepted."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce

from core.planning.explain.caveats import Caveat, caveats_of
from core.planning.problems import Edit, Problem
from core.planning.settings import Settings


@dataclass(frozen=True, slots=True)
class Effort:
    """How many fixes to look for, and how many variations to plan before and after the first fix is found."""

    fixes: int
    tries: int
    tries_for_another: int


FOR_A_REFUSAL = Effort(fixes=3, tries=40, tries_for_another=24)
FOR_A_WARNING = Effort(fixes=2, tries=10, tries_for_another=6)


@dataclass(frozen=True, slots=True)
class Fix:
    """A set of edits that makes a refused command servable, and the settings that result."""

    edits: tuple[Edit, ...]
    settings: Settings
    caveats: tuple[Caveat, ...] = ()
    """The ways in which the fix changes what is served."""
    warnings: tuple[str, ...] = ()
    """For a refusal's fix, the warnings of the plan that it gives."""

    @property
    def summary(self) -> str:
        """The edits in one line, grouped by verb: `drop --a, --b; use --c 2`."""
        by_verb: dict[str, list[str]] = {}
        for verb, _, subject in (str(edit).partition(" ") for edit in self.edits):
            by_verb.setdefault(verb, []).append(subject)
        return "; ".join(f"{verb} {', '.join(subjects)}" for verb, subjects in by_verb.items())


def find_fixes(
    settings: Settings,
    needed: Sequence[Edit],
    problems: Sequence[Problem],
    problems_of: Callable[[Settings], Sequence[Problem]],
    effort: Effort = FOR_A_REFUSAL,
) -> list[Fix]:
    """Return a few fixes, each of which solves all of the `problems`.

    Those that change what is served come last, and otherwise the smallest come first.
    Every fix also includes the `needed` edits. `problems_of` plans a variation of the settings and returns its
    problems.
    """
    search = _Search(_apply(needed, settings), problems_of, (settings, problems), effort)

    def loss(edits: Sequence[Edit]) -> tuple[int, int]:
        caveats = caveats_of(edits, settings, _apply(edits, settings))
        return sum(each.removes_feature for each in caveats), len(caveats)

    found: list[tuple[Edit, ...]] = []
    openings = [(), *((edit,) for each in search.problems(()) for edit in each.edits)]
    for opening in sorted(openings, key=loss):
        if sum(loss(each) <= loss(opening) for each in found) >= effort.fixes or search.is_exhausted(bool(found)):
            break
        if _repeats(opening, found) or (edits := search.complete(opening, found)) is None:
            continue
        if not _repeats(edits := search.prune(edits), found):
            found = [*(each for each in found if not all(edit in each for edit in edits)), edits]
    subjects = [edit.subject for edit in (*needed, *(edit for each in problems for edit in each.edits))]

    def in_order_of_problems(edit: Edit) -> int:
        return [*subjects, edit.subject].index(edit.subject)

    def fix(edits: Sequence[Edit]) -> Fix:
        edited = _apply(edits, settings)
        return Fix(tuple(sorted(edits, key=in_order_of_problems)), edited, caveats_of(edits, settings, edited))

    ranked = sorted(found, key=lambda each: (loss(each), _flags_changed(each)))
    return [fix(_merge(needed, each)) for each in ranked[: effort.fixes]]


class _Search:
    """A greedy search over edits, which caches the problems of each variation and limits how many are planned."""

    def __init__(
        self,
        start: Settings,
        problems_of: Callable[[Settings], Sequence[Problem]],
        known: tuple[Settings, Sequence[Problem]],
        effort: Effort,
    ) -> None:
        self._effort = effort
        self._start = start
        self._problems_of = problems_of
        self._tried = [known]

    def is_exhausted(self, has_a_fix: bool) -> bool:
        return len(self._tried) > (self._effort.tries_for_another if has_a_fix else self._effort.tries)

    def problems(self, edits: Sequence[Edit]) -> Sequence[Problem]:
        settings = _apply(edits, self._start)
        for earlier, problems in self._tried:
            if earlier == settings:
                return problems
        self._tried.append((settings, self._problems_of(settings)))
        return self._tried[-1][1]

    def complete(self, edits: tuple[Edit, ...], found: Sequence[Sequence[Edit]]) -> tuple[Edit, ...] | None:
        """Add edits until no problem remains, or return None if the search gives up.

        Each round takes, for every remaining problem, its most promising edit that has not been tried.
        """
        turns: list[tuple[str, Edit]] = []
        while problems := self.problems(edits):
            settings = _apply(edits, self._start)
            chosen: dict[str, tuple[str, Edit]] = {}
            for each in problems:
                fresh = (e for e in each.edits if (each.message, e) not in turns and e.applied_to(settings) != settings)
                if edit := next((e for e in fresh if not _repeats([*edits, e], found)), None):
                    # If two problems want to edit the same flag, the earlier problem wins.
                    chosen.setdefault(edit.subject, (each.message, edit))
            if self.is_exhausted(bool(found)) or not chosen:
                return None
            turns += chosen.values()
            # Discard an edit if its problem's message is unchanged.
            left = {each.message for each in self.problems(_merge(edits, (edit for _, edit in chosen.values())))}
            edits = _merge(edits, (edit for message, edit in chosen.values() if message not in left))
        return edits

    def prune(self, edits: tuple[Edit, ...]) -> tuple[Edit, ...]:
        """Drop each edit that the fix does not need, trying the last one first."""
        for candidate in reversed(edits):
            if not self.problems(rest := tuple(edit for edit in edits if edit is not candidate)):
                edits = rest
        return edits


def _flags_changed(edits: Sequence[Edit]) -> int:
    return sum(1 + len(edit.along) for edit in edits)


def _apply(edits: Iterable[Edit], settings: Settings) -> Settings:
    return reduce(lambda edited, edit: edit.applied_to(edited), edits, settings)


def _merge(earlier: Iterable[Edit], later: Iterable[Edit]) -> tuple[Edit, ...]:
    merged = {edit.subject: edit for edit in earlier}
    for edit in later:
        merged.pop(edit.subject, None)
        merged[edit.subject] = edit
    return tuple(merged.values())


def _repeats(edits: Sequence[Edit], found: Iterable[Sequence[Edit]]) -> bool:
    """Whether `edits` include all of a fix that was already found.

    Different integers for one flag count as the same.
    """

    def changes(some: Sequence[Edit]) -> set[str]:
        return {edit.setting if type(edit.value) is int else str(edit) for edit in some}

    return any(changes(each) <= changes(edits) for each in found)
