"""The load that an estimate is for and the latency that a search must meet, and how their flags are written."""

import math
import re
from collections.abc import Collection
from dataclasses import dataclass, fields

from core.errors import UsageError
from core.planning.wording import counted, listed, suggestion

_SMALLEST, _LARGEST = 1e-6, 1e9
_ALIASES = {"isl": "input", "osl": "output", "ttft": "first_token_ms", "tpot": "per_token_ms"}
_UNITS = {"rate": "/s", "first_token_ms": "ms", "per_token_ms": "ms"}


@dataclass(frozen=True, slots=True, kw_only=True)
class Workload:
    """Requests of one length, from `concurrency` clients that start together, or arriving at random at a `rate`."""

    input: int
    """The tokens of a prompt, not counting the prefix."""
    output: int
    prefix: int = 0
    """The tokens that all prompts begin with, which the prefix cache already holds."""
    concurrency: int | None = None
    rate: float | None = None
    """Requests a second."""
    accept: float | None = None
    """The accept length: the tokens that a speculative step yields for a request, on average."""

    @classmethod
    def parse(cls, text: str) -> "Workload":
        """Read the value of `--workload`. Raises `UsageError` for a mistake."""
        given = read_numbers(text, "--workload", [each.name for each in fields(cls)], may_be_zero=["prefix"])
        if not {"input", "output"} <= given.keys() or ("concurrency" in given) == ("rate" in given):
            example = "concurrency=64,input=1024,output=1024"
            raise UsageError(f"--workload needs input, output, and either concurrency or rate, as in {example}")
        rate, accept = given.pop("rate", None), given.pop("accept", None)
        if fractions := [name for name, value in given.items() if not value.is_integer()]:
            raise UsageError(f"in --workload, {fractions[0]} must be a whole number")
        if accept is not None and accept < 1:
            raise UsageError("in --workload, accept must be at least 1, since every step yields a token")
        return cls(**{name: int(value) for name, value in given.items()}, rate=rate, accept=accept)

    @property
    def length(self) -> int:
        """The tokens of a finished request."""
        return self.prefix + self.input + self.output

    def __str__(self) -> str:
        load = f"{self.concurrency:,} at once" if self.concurrency else f"{self.rate:g} a second"
        prefix = f" after {self.prefix:,} cached" if self.prefix else ""
        return f"requests of {counted(self.input, 'token')} in{prefix} and {self.output:,} out, {load}"


@dataclass(frozen=True, slots=True)
class Targets:
    """The most that a typical request may wait for its first token, and for each later one. None sets no limit."""

    first_token_ms: float | None = None
    per_token_ms: float | None = None

    @classmethod
    def parse(cls, text: str) -> "Targets":
        """Read the value of `--targets`. Raises `UsageError` for a mistake."""
        return cls(**read_numbers(text, "--targets", [each.name for each in fields(cls)]))

    def allow(self, first_token_ms: float, per_token_ms: float) -> bool:
        pairs = (first_token_ms, self.first_token_ms), (per_token_ms, self.per_token_ms)
        return all(limit is None or value <= limit for value, limit in pairs)


def read_numbers(text: str, flag: str, names: Collection[str], may_be_zero: Collection[str] = ()) -> dict[str, float]:
    """Read `NAME=NUMBER,...`, the value of `flag`, in which each of `names` may come once."""
    if split := re.search(r"\d+(,\d+)+(?![\w=])", text):
        raise UsageError(f"in {flag}, commas separate the pairs, so write {split[0]} without one, as in 1024 or 2.5")
    numbers: dict[str, float] = {}
    # A space separates two pairs only if it comes before a name and its "=".
    pairs = [each for each in re.split(r"[,;]|\s(?=[\w-]+\s*=)", text.lower()) if each.strip()]
    for pair in pairs or [""]:
        typed, equals, value = (part.strip() for part in pair.partition("="))
        if not equals:
            raise UsageError(f"{flag} takes pairs of NAME=NUMBER, not {typed!r}; the names are {listed(names)}")
        name = typed.replace("-", "_")
        if (name := _ALIASES.get(name, name)) not in names:
            raise UsageError(f"{flag} has no {typed!r}{suggestion(name, names)}; it takes {listed(names)}")
        if name in numbers:
            raise UsageError(f"{flag} gives {name} twice")
        try:
            numbers[name] = float(value.removesuffix(_UNITS.get(name, "")).removeprefix("$"))
        except ValueError:
            numbers[name] = math.nan
        if not (0 if name in may_be_zero else _SMALLEST) <= numbers[name] <= _LARGEST:
            raise UsageError(f"in {flag}, {name} takes a positive number up to a billion, in digits, not {value!r}")
    return numbers
