"""Finding plugins and collecting what they declare. One that is broken is reported and skipped."""

import sys
from collections.abc import Iterable, Mapping
from contextlib import redirect_stdout
from dataclasses import dataclass
from importlib.metadata import EntryPoint, entry_points
from operator import attrgetter

from core.api import Backend, Flag, Kind, KVLayout, Library, Tool, WeightFormat
from core.errors import UsageError
from core.planning.declarations import Declaration, declarations_of, names_of, requirements_of
from core.planning.wording import suggestion

GROUP = "core.plugins"
CORE_DISTRIBUTION = "core-serve"


@dataclass(frozen=True, slots=True)
class Installed:
    backend: Backend
    plugin: str

    @property
    def kind(self) -> Kind:
        return self.backend.NEED.KIND

    @property
    def id(self) -> str:
        return f"{self.kind}:{self.backend.name}"


@dataclass(frozen=True, slots=True)
class Registry:
    backends: tuple[Installed, ...]
    formats: Mapping[str, WeightFormat]
    layouts: Mapping[str, KVLayout]
    failures: tuple[str, ...]

    def of_kind(self, kind: Kind) -> list[Installed]:
        return [each for each in self.backends if each.kind == kind]

    def find(self, kind: Kind, name: str) -> Installed | None:
        return next((each for each in self.of_kind(kind) if name in names_of(each.backend)), None)

    def named(self, name: str) -> list[Installed]:
        """`name` is KIND:NAME, or NAME for those of every kind."""
        spellings = [
            (prefix + own, each)
            for each in self.backends
            for own in names_of(each.backend)
            for prefix in ("", f"{each.kind}:")
        ]
        if found := [each for spelling, each in spellings if spelling == name]:
            return found
        hint = suggestion(name, dict(spellings)) or f"; installed are {', '.join(each.id for each in self.backends)}"
        raise UsageError("\n".join([f"no installed backend is called {name}{hint}", *self.failures]))

    @property
    def flags(self) -> Mapping[str, Flag]:
        return {own.name: own for each in self.backends for own in each.backend.flags}

    @property
    def requirements(self) -> list[Library | Tool]:
        return [requirement for each in self.backends for requirement in requirements_of(each.backend)]


def discover() -> Registry:
    def distribution(entry: EntryPoint) -> str:
        return entry.dist.name if entry.dist else entry.name

    # Built-ins go first, so that they keep their names; discovery order itself is unspecified.
    entries = sorted(
        entry_points(group=GROUP), key=lambda e: (distribution(e) != CORE_DISTRIBUTION, distribution(e), e.name)
    )
    return collect((distribution(entry), entry) for entry in entries)


def collect(plugins: Iterable[tuple[str, object]]) -> Registry:
    """Gather declarations from (name, plugin) pairs. A plugin is an object with hooks, or its entry point."""
    kept: list[tuple[str, Declaration]] = []
    owners: dict[tuple[str, str], str] = {}
    failures = []
    for name, plugin in plugins:
        try:
            with redirect_stdout(sys.stderr):  # A library's banner would spoil `--json`.
                declarations = list(declarations_of(plugin.load() if isinstance(plugin, EntryPoint) else plugin))
            claims = [claim for declaration in declarations for claim in _claims(declaration)]
            for index, claim in enumerate(claims):
                if claim in owners or claim in claims[:index]:
                    raise ValueError(f"the {claim[0]} name {claim[1]!r} is taken by {owners.get(claim, name)}")
        except (Exception, SystemExit) as error:
            failures.append(f"plugin {name} was skipped: {type(error).__name__}: {error}")
            continue
        owners |= dict.fromkeys(claims, name)
        kept += [(name, declaration) for declaration in declarations]
    kept.sort(key=lambda pair: pair[1].name)
    return Registry(
        backends=tuple(
            sorted((Installed(d, plugin) for plugin, d in kept if isinstance(d, Backend)), key=attrgetter("kind"))
        ),
        formats={d.name: d for _, d in kept if isinstance(d, WeightFormat)},
        layouts={d.name: d for _, d in kept if isinstance(d, KVLayout)},
        failures=tuple(failures),
    )


def _claims(declaration: Declaration) -> list[tuple[str, str]]:
    if isinstance(declaration, Backend):
        flags = [("flag", name) for each in declaration.flags for name in names_of(each)]
        return [(f"{declaration.NEED.KIND} backend", name) for name in names_of(declaration)] + flags
    return [("weight format" if isinstance(declaration, WeightFormat) else "KV layout", declaration.name)]
