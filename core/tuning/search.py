"""Times every candidate kernel configuration, and keeps those that clearly beat the backend's default."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import zip_longest

from core.errors import CoreError
from core.plan import Plan, Tuned
from core.tuning.trials import Trial, candidates_of
from core.tuning.workers import Workers

_MIN_SPEEDUP = 1.03
"""The speedup that a candidate needs to be kept.

Anything less is noise, and would only fix a choice that a later release may improve.
"""


@dataclass(frozen=True, slots=True)
class Win:
    """A candidate that beat the backend's default at one token count, and by what factor."""

    choice: Tuned
    speedup: float


@dataclass(frozen=True, slots=True)
class Finding:
    """The tuning result for one backend and shape. `sizes` lists the token counts that were tuned."""

    backend: str
    shape: str
    sizes: list[int]
    wins: list[Win]
    tried: int
    faults: list[str]
    """An error for each candidate that failed to compile, crashed, or disagreed with the reference."""


def rounds_by_shape(plan: Plan) -> list[list[Trial]]:
    """List the trials for each backend and shape in the plan. Trial N holds the Nth candidate for each token count."""
    found: dict[tuple[str, str], list[Trial]] = {}
    for binding in (each for each in plan.bindings if each.weight_format):
        for shape, sizes in candidates_of(plan, binding).items():
            rounds = [Trial(plan, binding, tuple(filter(None, each))) for each in zip_longest(*sizes)]
            found.setdefault((binding.id, shape), rounds)
    return list(filter(None, found.values()))


def search(shapes: list[list[Trial]], jobs: int) -> Iterator[Finding]:
    """Tune each shape: check its candidates in `jobs` worker processes, then time them here while the workers idle."""
    with closing(Workers(jobs)) as workers:
        for rounds in shapes:
            yield _pick_winners(rounds, workers.faults(rounds))


def _pick_winners(rounds: list[Trial], faults: list[list[str | None]]) -> Finding:
    """Time the candidates that passed their checks, and compare the fastest at each token count with the default."""
    default = rounds[0]
    if fault := next(filter(None, faults[0]), None):
        raise CoreError(f"{default.binding.id} fails on {default.choices[0].shape} even without tuning: {fault}")
    fastest: dict[int, tuple[float, Tuned]] = {}
    for trial, found in zip(rounds, faults, strict=True):
        passed = tuple(each for each, fault in zip(trial.choices, found, strict=True) if not fault)
        for choice, seconds in zip(passed, replace(trial, choices=passed).seconds(), strict=True):
            if choice.tokens not in fastest or seconds < fastest[choice.tokens][0]:
                fastest[choice.tokens] = seconds, choice
    # The fastest of many is partly lucky, so time it against the default again.
    best = replace(default, choices=tuple(fastest[each.tokens][1] for each in default.choices))
    rematch = zip(default.choices, best.choices, default.seconds(), best.seconds(), strict=True)
    wins = [Win(new, before / after) for old, new, before, after in rematch if new != old]
    return Finding(
        backend=default.binding.id,
        shape=default.choices[0].shape,
        sizes=[each.tokens for each in default.choices],
        wins=[each for each in wins if each.speedup >= _MIN_SPEEDUP],
        tried=sum(map(len, faults)),
        faults=[fault for found in faults for fault in found if fault],
    )
