"""Turn an offer into a few cases that, between them, have every value that the offer claims.

Each case may compile kernels of its own, so one case covers many values: this is a covering design, not a cross
product.
"""

import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product
from pkgutil import resolve_name
from typing import Any

from core.api import ANY, E4M3, Need, Offer, OneOf
from core.api.offers import Accepted, Mismatch, neutral_values
from core.errors import UsageError
from core.plan import KINDS
from core.planning.inputs.plugins.registry import Installed
from core.planning.wording import suggestion
from core.testing.conformance.cases.machine import Machine
from core.testing.conformance.cases.rules import CaseRules
from core.testing.conformance.cases.shapes import hides
from core.testing.conformance.cases.traits import (
    NARROW,
    WIDE,
    WIDE_INTERPRETED,
    Choices,
    choices,
)

Values = Mapping[str, Any]
"""A case's values, keyed by trait, by the names of the backend's own flags, and by `BATCHES`."""

BATCHES = "batches"
"""The key that is `large` if a case also runs batches of realistic sizes, which are too slow to run in every case."""

_DRAWS = 400
_FEATURES = ("mask", "tree"), ("kv_dtype", E4M3), ("output_gate", "sigmoid"), ("state_dtype", "bfloat16")


@dataclass(frozen=True, slots=True)
class Goal:
    """A value of a trait that some case must have, together with the other values in `given`."""

    trait: str
    value: Any
    given: Values = field(default_factory=dict)
    revealing: bool = True
    """Whether the case must be one in which a fault in this trait would change the result."""

    @property
    def values(self) -> Values:
        return {**self.given, self.trait: self.value}


@dataclass(frozen=True)
class Case:
    """One need, with flag values, on which `core verify` tests an offer. `str(case)` gives its arguments."""

    design: "Design"
    values: Values

    def __str__(self) -> str:
        return f"{self.design.installed.id} --offer {self.design.number} --case {self.differences}"

    @cached_property
    def need(self) -> Need:
        """The need that the backend's kernel is built for."""
        return self.design.need(self.values)

    @property
    def options(self) -> Mapping[str, str]:
        """The value of each of the backend's own flags."""
        return {each.name: self.values.get(each.name, each.default) for each in self.design.installed.backend.flags}

    @property
    def has_large_batches(self) -> bool:
        """Whether the case also runs batches of realistic sizes."""
        return self.values.get(BATCHES) == "large"

    @property
    def differences(self) -> str:
        """The values that differ from the typical ones, as the `--case` argument that `Design.parse` reads."""
        shown = [name for name, value in self.values.items() if value != self.design.typical[name]] or ["dtype"]
        return ",".join(f"{name}={self.values[name]}" for name in shown)

    def changed_for(self, goal: Goal) -> "Case | None":
        """Return a case that meets the goal and keeps this case's other atypical values, if there is one."""
        kept = self.values.items() - self.design.typical.items()
        return self.design.nearest(
            [goal, *(Goal(*each, revealing=False) for each in kept if each[0] not in goal.values)]
        )

    def meets(self, goal: Goal) -> bool:
        """Whether this case has the goal's values, and would reveal a fault in its trait if the goal requires that."""
        return goal.values.items() <= self.values.items() and not (goal.revealing and hides(self.need, goal.trait))


class Design:
    """The cases for one offer of a backend, on one machine."""

    def __init__(self, machine: Machine, installed: Installed, number: int) -> None:
        """`number` is the offer's position among the backend's offers, counted from 1."""
        self.machine, self.installed, self.number = machine, installed, number
        self.offer: Offer = installed.backend.offers[number - 1]
        self.spec = KINDS[installed.kind]
        self._rules: CaseRules = resolve_name(self.spec.rules)
        kind, samples = installed.backend.NEED, self._rules.samples
        traits = {name: self.offer.traits.get(name, neutral) for name, neutral in neutral_values(kind).items()}
        del traits["device"]
        self.choices = {
            name: choices(kind, name, each, machine, samples) for name, each in traits.items()
        } | self._flags()
        self.choices[BATCHES] = Choices(["small", "large"], [], [], {})
        self._accepted: Mapping[str, Accepted] = traits
        self.typical: Values = {name: each.pool[0] for name, each in self.choices.items() if each.pool}

    def need(self, values: Values) -> Need:
        """Build the need that has these trait values."""
        fields = {name: values[name] for name in self._accepted} | dict(self._rules.parameters(values))
        return self.installed.backend.NEED(device=self.machine.device_for(self.offer), **fields)

    @cached_property
    def goals(self) -> list[Goal]:
        """The goals that the offer's cases must cover. Goals that no case can meet are left out."""
        goals = []
        for trait, each in self.choices.items():
            for alternatives in [*([sample] for sample in each.samples), *each.named]:
                for given in self._settings(trait, alternatives[0]):
                    options = (
                        Goal(trait, value, given, reveals) for value in alternatives for reveals in (True, False)
                    )
                    goal = next((option for option in options if self.nearest([option])), None)
                    goals += [goal] if goal and goal not in goals else []
        return goals + (self.published_sizes if self.machine.has_gpu else self._wide_layers()) + self._large_batches()

    @cached_property
    def published_sizes(self) -> list[Goal]:
        """A goal with as many of published models' sizes as the offer accepts together, or an empty list."""
        given = self._published({})
        return [Goal(*given.popitem(), given, revealing=False)] if given else []

    @cached_property
    def cases(self) -> list[Case]:
        """Cases that cover every goal, starting with the most typical case."""
        cases = [self._first] if self._first else []
        while unmet := [goal for goal in self.goals if not any(case.meets(goal) for case in cases)]:
            taken: list[Goal] = []
            for goal in unmet:
                if wider := self.nearest([*taken, goal]):
                    taken, case = [*taken, goal], wider
            cases.append(case)
        return cases

    def timed_cases(self) -> list[Case]:
        """Return a case to time for each phase, at published sizes."""
        phases = [[Goal("phase", each)] for each in self.choices["phase"].pool] if "phase" in self.choices else [[]]
        return [case for phase in phases if (case := self.nearest(phase + self.published_sizes))]

    def nearest(self, goals: Sequence[Goal]) -> Case | None:
        """Return a case that meets all the goals, and is otherwise as typical as a short search can make it."""
        fixed: dict[str, Any] = {}
        for goal in goals:
            if any(fixed.setdefault(name, value) != value for name, value in goal.values.items()):
                return None
        if len(self.typical) < len(self.choices):
            return None

        def serves(values: Values) -> bool:
            need = self.need(values)
            if not self._rules.is_possible(need, self.machine) or any(
                goal.revealing and hides(need, goal.trait) for goal in goals
            ):
                return False
            try:
                return not (self.offer.check and list(self.offer.check(need)))
            except Exception:
                return True  # Running the case will report the exception.

        start = {**self.typical, **fixed}
        changes = next((each for each in self._changes(fixed) if serves(start | each)), None)
        if changes is None:
            return None
        values = start | changes
        for name in [*changes, *changes]:  # Twice, since resetting one value may allow another to be reset.
            values = next(filter(serves, (values | {name: each} for each in self.choices[name].pool)))
        return Case(self, values)

    def parse(self, text: str) -> Case | str:
        """Return the case for `trait=value,...`, or the reason why this offer has no such case."""
        goals = []
        for name, _, word in (each.strip().partition("=") for each in text.split(",") if each.strip()):
            name, word = name.strip().removeprefix("--").replace("-", "_"), word.strip()
            if name not in self.choices:
                hint = suggestion(name, self.choices) or f"; they are {', '.join(self.choices)}"
                raise UsageError(f"{self.installed.id} has no trait or flag called {name}{hint}")
            value = _read(word, self.choices[name].pool)
            if value not in (offered := self._accepted.get(name) or OneOf(frozenset(self.choices[name].pool))):
                return f"it does not offer {Mismatch(name, value, offered)}"
            if reason := self.machine.excludes(name, value):
                return f"{name} {value}: {reason}"
            goals.append(Goal(name, value, revealing=False))
        return self.nearest(goals) or "no layer that it takes has these values"

    @cached_property
    def _first(self) -> Case | None:
        """The most typical case. It has to be searched for, because the typical values may not be valid together."""
        return self.nearest([])

    def _with_sizes(self, given: Values, sizes: Mapping[str, Sequence[Any]]) -> dict[str, Any]:
        """Add to the given values, for each trait in turn, the first of its sizes that still leaves a case."""
        values = dict(given)
        for name in (name for name in sizes if name in self._accepted and name not in given):
            offered = (
                Goal(name, each, values, revealing=False) for each in sizes[name] if each in self._accepted[name]
            )
            if goal := next((each for each in offered if self.nearest([each])), None):
                values[name] = goal.value
        return values

    def _published(self, given: Values) -> dict[str, Any]:
        """Add published models' sizes to the given values, where the offer accepts them."""
        if not self._first:
            return dict(given)
        sizes = self._rules.published({**self._first.values, **given})
        return self._with_sizes(given, {name: [size] for name, size in sizes.items()})

    def _narrow(self, given: Values) -> dict[str, Any]:
        """Add the smallest useful sizes to the given values, where the offer accepts them."""
        pools = {name: sorted(self.choices[name].pool) for name in NARROW if name in self._accepted}
        return self._with_sizes(given, {name: [n for n in pool if n >= NARROW[name]] for name, pool in pools.items()})

    def _wide_layers(self) -> list[Goal]:
        """Return goals with a realistic size in one dimension and small ones in the rest, which a CPU has time for."""
        goals = []
        for name, sizes in (WIDE_INTERPRETED if self.machine.interprets else WIDE).items():
            if wide := self._with_sizes({}, {name: sizes}):
                given = self._narrow(wide)
                goals.append(Goal(name, given.pop(name), given, revealing=False))
        return goals

    def _large_batches(self) -> list[Goal]:
        """Return a large-batch goal for each value that tends to have its own code. A GPU compiles, so gets fewer."""
        pools, machine = {name: each.pool for name, each in self.choices.items()}, self.machine
        together = [name for name in ("phase", "variant", "kv_layout") if name in pools]
        settings = [dict(zip(together, each, strict=True)) for each in product(*(pools[name] for name in together))]
        if not machine.has_gpu and not machine.interprets and self.spec.is_kernel:
            listed = ["weight_format"] * isinstance(self._accepted.get("weight_format"), OneOf)
            apart = [name for name in ("dtype", "kv_dtype", "mask", *listed) if name in pools]
            settings += [{name: value} for name in apart for value in pools[name]]
        goals = []
        for setting in (each for each in settings if self.nearest([Goal(BATCHES, "large", each)])):
            # A window would hide the far positions, and a soft cap the large logits.
            given = self._with_sizes(setting, {"window": [0], "soft_cap": [0.0]})
            goals.append(Goal(BATCHES, "large", self._published(given) if machine.has_gpu else self._narrow(given)))
        return goals

    def _flags(self) -> dict[str, Choices]:
        """Return the choices for the backend's flags. A flag that selects offers applies only to those naming it."""
        backend, found = self.installed.backend, {}
        for each in backend.flags:
            if each.name in self.offer.when or not any(each.name in offer.when for offer in backend.offers):
                allowed = self.offer.when.get(each.name, ANY)
                named = each.choices or (sorted(allowed.values) if isinstance(allowed, OneOf) else ())
                values = [value for value in dict.fromkeys([each.default, *named]) if value in allowed]
                found[each.name] = Choices(values, [[value] for value in values], [], {})
        return found

    def _settings(self, trait: str, value: Any) -> list[Values]:
        """Return each combination of other values that this value must be tried with."""
        if trait == "routing":  # Each method ranks groups in its own way.
            grouped = [{"groups": each} for each in self.choices["groups"].pool if each > 1]
            return [*grouped[:1], {"groups": 1} if 1 in self.choices["groups"].pool else {}]
        if trait == "window" and self.choices["variant"].pool == ["compressed"]:  # Every such case has a window.
            return [{}]
        # Phases and variants tend to have kernels of their own, and each must implement these features.
        if (trait in ("window", "soft_cap", "conv_bias") and value) or (trait, value) in _FEATURES:
            phases, variants = (self.choices[name].pool for name in ("phase", "variant"))
            return [{"phase": phase, "variant": variant} for phase in phases for variant in variants]
        return [{}]

    def _changes(self, fixed: Values) -> Iterator[dict[str, Any]]:
        """Yield changes to try: none, then one at a time to the typical values and the first case, then random ones."""
        free = {name: each.pool for name, each in self.choices.items() if name not in fixed and len(each.pool) > 1}
        free.pop(BATCHES, None)
        first = self._first.values if fixed and self._first else self.typical
        for base in ({}, {name: first[name] for name in free}):
            yield base
            yield from (base | {name: value} for name, pool in free.items() for value in pool)
        rng = random.Random(0)
        for _ in range(_DRAWS if free else 0):
            yield {name: pool[int(len(pool) * rng.random() ** 3)] for name, pool in free.items()}


def _read(word: str, pool: Sequence[Any]) -> Any:
    """Parse one value of `--case`, as the type of the values in `pool`."""
    if known := [each for each in pool if str(each).lower() == word.lower()]:
        return known[0]
    if pool and type(pool[0]) in (int, float):
        try:
            return type(pool[0])(word)
        except ValueError:
            raise UsageError(f"--case has {word!r} where a number belongs") from None
    return word
