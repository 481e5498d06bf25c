"""Timings of backends, from `core tune`, and the search for those that were taken on a shape like a site's."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from msgspec import Struct

from core.plan import AnyNeed

TIMED_CONTEXT = 2048
"""The length of the sequences on which decode and verify kernels are timed."""
_DEFINING = ("dtype", "weight_format", "variant", "phase", "kv_dtype", "kv_layout", "head_dim", "mask")
"""The traits in which a timed site must equal the site that its timings are used for."""
_SIZES = ("rows", "columns", "hidden", "intermediate", "local_experts", "top_k", "kv_heads", "group_size", "key_heads")
_FARTHEST = 3.0
"""How unlike a timed shape may be, as the number of doublings that separate the two, summed over their sizes."""


class Timing(Struct, frozen=True):
    """One entry of a tuning table: how long one backend took on one shape."""

    backend: str
    """The backend's full name, as `KIND:NAME`."""
    site: str
    """The kind of site, such as `quant bfloat16 fp8_block`."""
    sizes: dict[str, int]
    microseconds: dict[int, float]
    """The time of one call, by the number of tokens in the step."""

    def __post_init__(self) -> None:
        numbers = [*self.sizes.values(), *self.microseconds, *self.microseconds.values()]
        if not all(0 < each < math.inf for each in numbers):
            raise ValueError("sizes, token counts and times must be positive")

    @classmethod
    def of(cls, backend: str, need: AnyNeed, microseconds: dict[int, float]) -> "Timing":
        return cls(backend, _site(need), _sizes(need), microseconds)

    @property
    def shape(self) -> tuple[str, str]:
        """The site and its sizes as text. Timings of the same shape were taken together, and can be compared."""
        return self.site, ", ".join(f"{name.replace('_', ' ')} {size}" for name, size in sorted(self.sizes.items()))


@dataclass(frozen=True, slots=True)
class TimedShape:
    """The timings of all the backends that were timed on one shape."""

    sizes: str
    microseconds: Mapping[str, Mapping[int, float]]
    """Each backend's times by token count, under its full name."""


class Timings:
    """Finds the timings that apply to a need. Of two equally near shapes, the one from the earlier table wins."""

    def __init__(self, *tables: Iterable[Timing]) -> None:
        self._shapes: dict[tuple[int, str, str], list[Timing]] = {}
        for number, table in enumerate(tables):
            for each in table:
                self._shapes.setdefault((number, *each.shape), []).append(each)
        self._nearest: dict[AnyNeed, TimedShape | None] = {}

    def nearest(self, need: AnyNeed) -> TimedShape | None:
        """Return the timings of the most similar shape of this kind of site, or None if no timed shape is near."""
        if need not in self._nearest:
            site, sizes = _site(need), _sizes(need)
            alike = (each for each in self._shapes.values() if each[0].site == site)
            best = min(alike, key=lambda each: _distance(each[0].sizes, sizes), default=None)
            self._nearest[need] = None
            if best and _distance(best[0].sizes, sizes) <= _FARTHEST:
                self._nearest[need] = TimedShape(best[0].shape[1], {each.backend: each.microseconds for each in best})
        return self._nearest[need]


def _traits(need: AnyNeed, names: Iterable[str]) -> dict[str, str | int]:
    """Return those of the named traits that this kind of need has."""
    return {name: value for name in names if (value := getattr(need, name, None))}


def _site(need: AnyNeed) -> str:
    windowed = ["windowed"] * bool(_traits(need, ["window"]))
    return " ".join([need.KIND, *map(str, _traits(need, _DEFINING).values()), *windowed])


def _sizes(need: AnyNeed) -> dict[str, int]:
    return {name: int(size) for name, size in _traits(need, _SIZES).items()}


def _distance(first: Mapping[str, int], second: Mapping[str, int]) -> float:
    if first.keys() != second.keys():
        return math.inf
    return sum(abs(math.log2(size / second[name])) for name, size in first.items())
