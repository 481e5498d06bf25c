"""How a kernel lets `core tune` pick among its ways to run."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Protocol, TypeVar

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

Knobs = TypeVar("Knobs", bound="DataclassInstance")


class Choose(Protocol):
    def __call__(self, shape: str, tokens: int, candidates: Iterable[Knobs]) -> Knobs:
        """The candidate that the tuning table names, or else the first. Call it while the kernel is constructed.

        `shape` tells this choice from the backend's others, and a step of `tokens` must take the chosen path.
        Candidates are dataclasses of integers. Saved tables hold `shape` and those fields, so keep their spelling.
        """


def choose_first(shape: str, tokens: int, candidates: Iterable[Knobs]) -> Knobs:
    return next(iter(candidates))
