"""Tries every candidate, and keeps those that clearly beat a backend's own first choice."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import zip_longest

from core.errors import CoreError
from core.plan import Plan, Tuned
from core.tuning.trials import Trial, candidates_of
from core.tuning.workers import Workers

_LEAST_GAIN = 1.03
"""Anything less is noise, and would only pin a choice that a later release may make better."""


@dataclass(frozen=True, slots=True)
class Win:
    choice: Tuned
    gain: float


@dataclass(frozen=True, slots=True)
class Finding:
    backend: str
    shape: str
    sizes: list[int]
    wins: list[Win]
    tried: int
    faults: list[str]
    """Of the candidates that did not compile, that crashed, or that differed from the reference."""


def rounds_by_shape(plan: Plan) -> list[list[Trial]]:
    """A shape's round N holds the Nth candidate of each size of step."""
    found: dict[tuple[str, str], list[Trial]] = {}
    for binding in (each for each in plan.bindings if each.weight_format):
        for shape, sizes in candidates_of(plan, binding).items():
            rounds = [Trial(plan, binding, tuple(filter(None, each))) for each in zip_longest(*sizes)]
            found.setdefault((binding.id, shape), rounds)
    return list(filter(None, found.values()))


def search(shapes: list[list[Trial]], jobs: int) -> Iterator[Finding]:
    """The workers are idle while this process measures."""
    with closing(Workers(jobs)) as workers:
        for rounds in shapes:
            yield _judge(rounds, workers.faults(rounds))


def _judge(rounds: list[Trial], faults: list[list[str | None]]) -> Finding:
    own = rounds[0]
    if fault := next(filter(None, faults[0]), None):
        raise CoreError(f"{own.binding.id} fails on {own.choices[0].shape} even without tuning: {fault}")
    fastest: dict[int, tuple[float, Tuned]] = {}
    for trial, found in zip(rounds, faults, strict=True):
        sound = tuple(each for each, fault in zip(trial.choices, found, strict=True) if not fault)
        for choice, seconds in zip(sound, replace(trial, choices=sound).seconds(), strict=True):
            if choice.tokens not in fastest or seconds < fastest[choice.tokens][0]:
                fastest[choice.tokens] = seconds, choice
    # The best of many is partly lucky, so it must win again.
    best = replace(own, choices=tuple(fastest[each.tokens][1] for each in own.choices))
    rematch = zip(own.choices, best.choices, own.seconds(), best.seconds(), strict=True)
    wins = [Win(new, before / after) for old, new, before, after in rematch if new != old]
    return Finding(
        backend=own.binding.id,
        shape=own.choices[0].shape,
        sizes=[each.tokens for each in own.choices],
        wins=[each for each in wins if each.gain >= _LEAST_GAIN],
        tried=sum(map(len, faults)),
        faults=[fault for found in faults for fault in found if fault],
    )
