"""The interface through which `core tune` selects among a kernel's configurations."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Protocol, TypeVar

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

Knobs = TypeVar("Knobs", bound="DataclassInstance")
"""One kernel configuration, such as a set of tile sizes: a dataclass whose fields are integers."""


class Choose(Protocol):
    """The type of `BuildContext.choose`, which selects a kernel configuration from the table of `core tune`."""

    def __call__(self, shape: str, tokens: int, candidates: Iterable[Knobs]) -> Knobs:
        """Return the candidate that the tuning table names, or else the first. Call this in the kernel's constructor.

        `shape` is a key that distinguishes this choice from the backend's other choices. A step of `tokens` tokens must
        use the returned configuration. Candidates are dataclasses of integers. Saved tables contain `shape` and the
        candidates' field names, so do not rename either.
        """


def choose_first(shape: str, tokens: int, candidates: Iterable[Knobs]) -> Knobs:
    """Return the first candidate. This is the `Choose` that applies when there is no tuning table."""
    return next(iter(candidates))
