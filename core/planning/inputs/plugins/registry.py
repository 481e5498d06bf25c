"""Discovers the installed plugins and collects their declarations. A broken plugin is reported and skipped."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass, field
from importlib.metadata import EntryPoint, entry_points
from operator import attrgetter
from typing import Any

from core.api import Backend, ChatFormat, Flag, GPUProfile, KVLayout, Library, Tool, TransferBackend, WeightFormat
from core.api.models import DraftFamily, ModelFamily
from core.api.needs import AnyKind
from core.errors import UsageError
from core.planning.inputs.plugins.api_versions import api_version_of, limited_to_version
from core.planning.inputs.plugins.clashes import Claim, claims_of, without_names
from core.planning.inputs.plugins.declaration_checks import check_declaration
from core.planning.inputs.plugins.declarations import (
    Declaration,
    declarations_of,
    names_of,
    requirements_of,
)
from core.planning.inputs.plugins.released import FIRST_NAMES
from core.planning.settings import core_flags, flag
from core.planning.wording import suggestion

GROUP = "core.plugins"
CORE_DISTRIBUTION = "core-serve"


@dataclass(frozen=True, slots=True)
class Installed:
    """An installed backend, with the name of the plugin distribution that declared it."""

    backend: Backend
    plugin: str

    @property
    def kind(self) -> AnyKind:
        return self.backend.NEED.KIND

    @property
    def id(self) -> str:
        return f"{self.kind}:{self.backend.name}"


@dataclass(frozen=True, slots=True)
class Registry:
    """Everything that the installed plugins declare: such as backends, weight formats and model families."""

    backends: tuple[Installed, ...]
    formats: Mapping[str, WeightFormat]
    layouts: Mapping[str, KVLayout]
    failures: tuple[str, ...]
    """A message for each plugin that was skipped, with the cause."""
    skipped_flags: Mapping[str, str]
    """The flags of skipped plugins, as far as they are known, each mapped to its plugin's message in `failures`."""
    yielded: tuple[str, ...]
    """A note for each name that this project added after its first release and gave up to an installed plugin."""
    owners: Mapping[Claim, str] = field(default_factory=dict)
    """The plugin that declared each name."""
    families: Mapping[str, ModelFamily] = field(default_factory=dict)
    drafts: Mapping[str, DraftFamily] = field(default_factory=dict)
    gpus: Mapping[str, GPUProfile] = field(default_factory=dict)
    """The GPU profiles, in the order in which they were declared."""
    chat_formats: tuple[ChatFormat, ...] = ()
    """The tool-call and reasoning formats."""
    transfers: Mapping[str, TransferBackend] = field(default_factory=dict)
    transfer_plugins: Mapping[str, str] = field(default_factory=dict)
    """The plugin that declared each of `transfers`."""

    def of_kind(self, kind: AnyKind) -> list[Installed]:
        return [each for each in self.backends if each.kind == kind]

    def find(self, kind: AnyKind, name: str) -> Installed | None:
        """Return the backend of this kind that has this name or alias, or None."""
        return next((each for each in self.of_kind(kind) if name in names_of(each.backend)), None)

    def named(self, name: str) -> list[Installed]:
        """Return the backends called `name`, which is KIND:NAME, or a bare NAME of any kind. Raise if there is none."""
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
    def draft_kinds(self) -> Mapping[str, str]:
        """Each kind of draft model that is declared, with its phrase for messages. Those in the target come first."""
        families = sorted(self.drafts.values(), key=lambda each: not each.prefix_in_target)
        return {kind: phrase for each in families for kind, phrase in each.kinds.items()}

    @property
    def tiny_drafts(self) -> Mapping[str, Mapping[str, Any]]:
        """The config of a tiny draft for `core verify`, for each kind whose family gives one."""
        return {kind: config for each in self.drafts.values() for kind, config in each.tiny_configs.items()}

    @property
    def flags(self) -> Mapping[str, Flag]:
        return {own.name: own for each in self.backends for own in each.backend.flags}

    @property
    def flag_spellings(self) -> set[str]:
        """The backends' flags and their aliases, as they are typed."""
        return {flag(name) for own in self.flags.values() for name in names_of(own)}

    @property
    def established_flags(self) -> list[str]:
        """The plugin flags that a command line for the first release could hold: all but this project's newer ones."""
        names = [name for plugin in FIRST_NAMES for name in _flags_among(plugin, ())]
        for each in self.backends:
            if each.plugin not in FIRST_NAMES:
                names += [name for own in each.backend.flags for name in names_of(own)]
        return names

    @property
    def unknown_flag_hint(self) -> str:
        """Text to append to an unknown-flag error if plugins were skipped, since the flag may belong to one of them."""
        return f", unless it is a skipped plugin's ({'; '.join(self.failures)})" if self.failures else ""

    @property
    def plugins(self) -> set[str]:
        """The distributions that declare a backend."""
        return {each.plugin for each in self.backends}

    @property
    def requirements(self) -> list[Library | Tool]:
        of_kernels = [requirement for each in self.backends for requirement in requirements_of(each.backend)]
        return of_kernels + [requirement for each in self.transfers.values() for requirement in each.requires]


def discover() -> Registry:
    """Load every plugin that has a `core.plugins` entry point, and return the registry of their declarations."""
    found = entry_points(group=GROUP)
    names = {each: each.name for each in {entry.dist for entry in found} if each}  # Each parses a whole README.
    plugins = [(names[entry.dist] if entry.dist else entry.name, entry) for entry in found]
    # Built-ins go first, so that they keep their released names; discovery order itself is unspecified.
    return collect(sorted(plugins, key=lambda pair: (pair[0] != CORE_DISTRIBUTION, pair[0], pair[1].name)))


def collect(plugins: Iterable[tuple[str, object]]) -> Registry:
    """Gather declarations from (name, plugin) pairs. A plugin is an object with hooks, or its entry point."""
    loaded: list[tuple[str, Declaration]] = []
    owners: dict[Claim, str] = {}
    failures: list[str] = []
    skipped_flags: dict[str, str] = {}
    for name, plugin in plugins:
        declared: list[Declaration] = []
        try:
            with redirect_stdout(sys.stderr):  # A library's banner would spoil `--json`.
                module = plugin.load() if isinstance(plugin, EntryPoint) else plugin
                version = api_version_of(module)
                declared += declarations_of(module)
            owners |= dict.fromkeys(_checked_claims(name, declared, owners), name)
        except (Exception, SystemExit) as error:
            failures.append(f"plugin {name} was skipped: {type(error).__name__}: {error}")
            skipped_flags |= dict.fromkeys(_flags_among(name, declared), failures[-1])
            continue
        loaded += [(name, limited_to_version(d, version) if isinstance(d, Backend | KVLayout) else d) for d in declared]
    kept, notes = _settle_newer_names(loaded, owners)
    gpus = {d.name: d for _, d in kept if isinstance(d, GPUProfile)}
    kept.sort(key=lambda pair: pair[1].name)
    # Of two formats that match a checkpoint the first is taken, so one that this project adds must not displace others.
    by_seniority = sorted(kept, key=lambda pair: claims_of(pair[1])[0].is_newer_in(pair[0]))
    taken = {*core_flags(), *(flag(claim.name) for claim in owners if claim.category == "flag")}
    return Registry(
        backends=tuple(
            sorted((Installed(d, plugin) for plugin, d in kept if isinstance(d, Backend)), key=attrgetter("kind"))
        ),
        formats={d.name: d for _, d in by_seniority if isinstance(d, WeightFormat)},
        layouts={d.name: d for _, d in by_seniority if isinstance(d, KVLayout)},
        chat_formats=tuple(d for _, d in by_seniority if isinstance(d, ChatFormat)),
        transfers={d.name: d for _, d in kept if isinstance(d, TransferBackend)},
        transfer_plugins={d.name: plugin for plugin, d in kept if isinstance(d, TransferBackend)},
        failures=tuple(failures),
        skipped_flags={name: failure for name, failure in skipped_flags.items() if flag(name) not in taken},
        yielded=(*notes, *_core_flag_notes(owners)),
        owners=owners,
        gpus=gpus,
        families={d.name: d for _, d in kept if isinstance(d, ModelFamily)},
        drafts={d.name: d for _, d in kept if isinstance(d, DraftFamily)},
    )


def _checked_claims(plugin: str, declared: Sequence[Declaration], owners: Mapping[Claim, str]) -> list[Claim]:
    """Validate a plugin's declarations, and return the names that it now owns.

    Raise if one of them is already taken.
    """
    for declaration in declared:
        check_declaration(declaration)
    claims = [claim for declaration in declared for claim in claims_of(declaration)]
    for index, claim in enumerate(claims):
        if claim in claims[:index] or (claim in owners and not claim.is_newer_in(plugin)):
            raise ValueError(f"{claim} is taken by {owners.get(claim, plugin)}")
    return [claim for claim in claims if not claim.is_newer_in(plugin)]


def _flags_among(plugin: str, declared: Sequence[Declaration]) -> set[str]:
    """Return a plugin's known flags: its released ones, and any that its possibly malformed declarations name."""
    names = {name.removeprefix("flag:") for name in FIRST_NAMES.get(plugin, ()) if name.startswith("flag:")}
    for declaration in declared:
        with suppress(AttributeError, TypeError):
            names |= {name for category, name in claims_of(declaration) if category == "flag" and name.isidentifier()}
    return names


def _settle_newer_names(
    loaded: Sequence[tuple[str, Declaration]], owners: Mapping[Claim, str]
) -> tuple[list[tuple[str, Declaration]], list[str]]:
    """Give this project's newer names up to plugins that own them. Return the remaining declarations, and notes."""
    settled, lost, notes = dict(owners), [], []
    for plugin, declaration in loaded:
        for claim in claims_of(declaration):
            if claim.is_newer_in(plugin) and (owner := settled.setdefault(claim, plugin)) != plugin:
                lost.append(claim)
                whole = "" if without_names(declaration, [claim]) else f", so its {declaration.name} is left out"
                notes.append(f"{plugin} yields {claim} to the plugin {owner}{whole}")
    kept = []
    for plugin, declaration in loaded:
        others = [claim for claim in lost if plugin in FIRST_NAMES and settled[claim] != plugin]
        if remains := without_names(declaration, others) if others else declaration:
            kept.append((plugin, remains))
    return kept, notes


def _core_flag_notes(owners: Mapping[Claim, str]) -> list[str]:
    own = core_flags()
    clashes = {flag(claim.name): owner for claim, owner in owners.items() if claim.category == "flag"}
    return [f"core yields the flag {name} to the plugin {owner}" for name, owner in clashes.items() if name in own]
