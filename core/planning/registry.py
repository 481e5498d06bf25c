"""Finding plugins and collecting what they declare. One that is broken is reported and skipped."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from importlib.metadata import EntryPoint, entry_points
from operator import attrgetter
from typing import get_args

import pluggy
from packaging.specifiers import SpecifierSet

from core.api import (
    AttentionBackend,
    Backend,
    Flag,
    GraphSupport,
    Kind,
    KVLayout,
    Library,
    MoEBackend,
    QuantBackend,
    SpeculativeBackend,
    Tool,
    WeightFormat,
)
from core.api.hooks import PROJECT, Hooks
from core.api.offers import neutral_values
from core.planning.settings import core_flags, flag, suggestion

GROUP = "core.plugins"
CORE_DISTRIBUTION = "core-serve"

Declaration = Backend | WeightFormat | KVLayout
_RETURNS: Mapping[str, tuple[type[Declaration], ...]] = {
    "core_quant_methods": (QuantBackend, WeightFormat),
    "core_moe_runners": (MoEBackend,),
    "core_attention_backends": (AttentionBackend, KVLayout),
    "core_speculative_workers": (SpeculativeBackend,),
}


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
        return next((each for each in self.of_kind(kind) if name in _names(each.backend)), None)

    @property
    def flags(self) -> Mapping[str, Flag]:
        return {own.name: own for each in self.backends for own in each.backend.flags}

    @property
    def flag_spellings(self) -> list[str]:
        return [flag(name) for each in self.flags.values() for name in _names(each)]

    @property
    def requirements(self) -> list[Library | Tool]:
        return [requirement for each in self.backends for requirement in _mentioned(each.backend)]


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
            declarations = list(_declarations(plugin.load() if isinstance(plugin, EntryPoint) else plugin))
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


def _declarations(plugin: object) -> Iterator[Declaration]:
    # A manager for each plugin: one's exception would otherwise abort the call for all.
    manager = pluggy.PluginManager(PROJECT)
    manager.add_hookspecs(Hooks)
    manager.register(plugin)
    manager.check_pending()
    if not manager.get_hookcallers(plugin):
        raise ValueError("it has no function marked with core.api.hookimpl")
    for hook, types in _RETURNS.items():
        for result in getattr(manager.hook, hook)():
            for declaration in result:
                if not isinstance(declaration, types):
                    expected = " or ".join(each.__name__ for each in types)
                    raise TypeError(f"{hook} returned a {type(declaration).__name__}, not a {expected}")
                if isinstance(declaration, Backend):
                    _validate(declaration)
                yield declaration


def _validate(backend: Backend) -> None:
    neutral = neutral_values(backend.NEED)
    if not backend.offers:
        raise ValueError(f"{backend.name} has no offers")
    for offer in backend.offers:
        if missing := [trait for trait, value in neutral.items() if not value.values and trait not in offer.traits]:
            raise ValueError(f"an offer of {backend.name} leaves out {', '.join(missing)}, which every need has")
        if strangers := offer.when.keys() - {each.name for each in backend.flags}:
            raise ValueError(f"an offer of {backend.name} depends on {flag(min(strangers))}, which is not its flag")
        if offer.graph not in get_args(GraphSupport):
            raise ValueError(f"an offer of {backend.name} has the unknown graph support {offer.graph!r}")
    for traits in [offer.traits for offer in backend.offers] + [defect.traits for defect in backend.defects]:
        if unknown := next((trait for trait in traits if trait not in neutral), None):
            raise ValueError(f"{backend.name} names the unknown trait {unknown}{suggestion(unknown, neutral)}")
    for requirement in _mentioned(backend):
        if isinstance(requirement, Library):
            SpecifierSet(requirement.versions)
    if not isinstance(backend.priority, int):
        raise TypeError(f"the priority of {backend.name} is {backend.priority!r}, not an integer")
    for each in backend.flags:
        if taken := set(map(flag, _names(each))) & {*core_flags(), "--help", "--json"}:
            raise ValueError(f"the flag {min(taken)} of {backend.name} is one of core's own")
        if each.default not in each.choices:
            raise ValueError(f"the default of {flag(each.name)} is none of its choices")


def _mentioned(backend: Backend) -> list[Library | Tool]:
    by_offers = [each for offer in backend.offers for each in offer.requires]
    return [*backend.requires, *by_offers, *backend.auto_requires, *(defect.library for defect in backend.defects)]


def _names(named: Backend | Flag) -> tuple[str, ...]:
    return named.name, *named.aliases


def _claims(declaration: Declaration) -> list[tuple[str, str]]:
    if isinstance(declaration, Backend):
        flags = [("flag", name) for each in declaration.flags for name in _names(each)]
        return [(f"{declaration.NEED.KIND} backend", name) for name in _names(declaration)] + flags
    return [("weight format" if isinstance(declaration, WeightFormat) else "KV layout", declaration.name)]
