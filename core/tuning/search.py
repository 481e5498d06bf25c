"""Tries every candidate, and keeps those that clearly beat a backend's own first choice."""

import multiprocessing
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from dataclasses import dataclass, replace
from itertools import zip_longest

from core.errors import CoreError
from core.plan import Plan, Tuned
from core.tuning.trials import Trial, candidates_of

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
    """Of the candidates that did not compile, or that differed from the reference."""


def rounds_by_shape(plan: Plan) -> list[list[Trial]]:
    """A shape's round N holds the Nth candidate of each size of step."""
    found: dict[tuple[str, str], list[Trial]] = {}
    for binding in (each for each in plan.bindings if each.weight_format):
        for shape, sizes in candidates_of(plan, binding).items():
            rounds = [Trial(plan, binding, tuple(filter(None, each))) for each in zip_longest(*sizes)]
            found.setdefault((binding.id, shape), rounds)
    return list(filter(None, found.values()))


def search(shapes: list[list[Trial]], jobs: int) -> Iterator[Finding]:
    """Compiling takes nearly all the time, so other processes do it. They are idle while this one measures."""
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        try:
            for rounds in shapes:
                yield _judge(rounds, list((pool.map if jobs > 1 else map)(Trial.faults, rounds)))
        except BrokenExecutor as error:
            raise CoreError(
                "a candidate crashed its process; `core verify` can tell which backend is at fault"
            ) from error
        finally:
            pool.shutdown(cancel_futures=True)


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
    rematch = zip(own.choices, best.choices, list(own.seconds()), list(best.seconds()), strict=True)
    wins = [Win(new, before / after) for old, new, before, after in rematch if new != old]
    return Finding(
        backend=own.binding.id,
        shape=own.choices[0].shape,
        sizes=[each.tokens for each in own.choices],
        wins=[each for each in wins if each.gain >= _LEAST_GAIN],
        tried=sum(map(len, faults)),
        faults=[fault for found in faults for fault in found if fault],
    )
