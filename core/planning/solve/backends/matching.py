"""Matches one backend against one need, and words every reason why the backend cannot serve it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache

from msgspec import structs
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from core.api import AttentionNeed, Backend, KnownDefect, KVLayout, Library, Mismatch, Need, Offer, OneOf, Tool
from core.api.offers import accepted, neutral_values
from core.plan import AnyNeed
from core.planning.inputs.machine.hardware import recommended_versions
from core.planning.inputs.machine.host import Host
from core.planning.inputs.plugins.registry import Installed, Registry
from core.planning.problems import Edit
from core.planning.settings import flag
from core.planning.wording import some

_DEFINING_TRAITS = frozenset({"weight_format", "variant", "phase", "algorithm"})
"""The traits that define a type of site. An offer that differs in one of them is meant for other sites altogether."""


@dataclass(frozen=True, slots=True)
class Objection:
    """One reason why a backend cannot serve a need. `text` continues a sentence that starts with the backend's name."""

    text: str
    trait: str | None = None
    """The trait that does not match. None for a limit that spans several traits, or for something the host lacks."""
    edits: tuple[Edit, ...] = ()


@dataclass(frozen=True, slots=True)
class Match:
    """The result of matching one backend against one need. The backend fits if there are no objections."""

    installed: Installed
    offer: Offer
    """The backend's best offer that fits the need, or else the offer that comes closest."""
    objections: tuple[Objection, ...]
    offered: bool
    """Whether the offer covers the need, in which case any objections are about the host's libraries and tools."""

    @property
    def is_for_another_site_type(self) -> bool:
        """Whether the backend is meant for another weight format, attention variant, phase or algorithm."""
        return any(each.trait in _DEFINING_TRAITS for each in self.objections)

    @property
    def priority(self) -> int:
        return _priority(self.installed.backend, self.offer)

    @property
    def reasons(self) -> str:
        return "; ".join(each.text for each in self.objections)


class Matcher:
    """Calls `match` for one host and caches the results, because candidate fixes repeat most of the same needs."""

    def __init__(self, registry: Registry, host: Host) -> None:
        self.registry = registry
        self.host = host
        self._known: dict[tuple[object, ...], Match] = {}

    def match(self, installed: Installed, need: Need, options: Mapping[str, str], *, pinned: bool) -> Match:
        backend = installed.backend
        key = (backend.name, need, pinned, *[options.get(each.name) for each in backend.flags])
        if (found := self._known.get(key)) is None:
            found = match(installed, need, self.host, options, pinned=pinned)
            if isinstance(need, AttentionNeed) and not found.is_for_another_site_type:
                found = self._with_layout_objections(found, need)
            self._known[key] = found
        return found

    def _with_layout_objections(self, found: Match, need: AttentionNeed) -> Match:
        """Object to an attention backend if its KV layout cannot write the need's keys.

        If the backend does not read the need's layout, its own are asked, so that a refusal gives the deeper cause.
        """
        read, layouts = found.offer.traits["kv_layout"], self.registry.layouts
        names = [need.kv_layout] if need.kv_layout in read else [name for name in layouts if name in read]
        reasons = {name: _layout_objections(layouts[name], adapted_to_layout(need, layouts[name])) for name in names}
        if not (reasons and all(reasons.values())):
            return found
        name, (first, *_) = next(iter(reasons.items()))
        reason = f"cannot run {first}" if isinstance(first, Mismatch) else first
        objection = Objection(f"reads the KV layout {name}, which {reason}", "rope")
        return replace(found, objections=(*found.objections, objection), offered=False)


def adapted_to_layout(need: AnyNeed, layout: KVLayout) -> AnyNeed:
    """Return the need, or its form without RoPE if the layout offers only that. Core then rotates before it stores."""
    if not isinstance(need, AttentionNeed) or need.variant != "gqa" or not _layout_objections(layout, need):
        return need
    rotated = structs.replace(need, rope="none", rotary_dim=0)
    return need if _layout_objections(layout, rotated) else rotated


def _layout_objections(layout: KVLayout, need: AnyNeed) -> list[Mismatch | str]:
    try:
        return layout.objections(need) if isinstance(need, AttentionNeed) else []
    except Exception as error:
        return [_check_raised(error)]


def _check_raised(error: Exception) -> str:
    return f"has a check that raised {type(error).__name__}: {error}"


def match(installed: Installed, need: Need, host: Host, options: Mapping[str, str], *, pinned: bool) -> Match:
    """Find the backend's best offer for a need, and collect every objection to it on this host.

    `options` holds the values given for plugins' flags. A `pinned` backend is exempt from its `auto_requires`.
    """
    backend = installed.backend
    values = {each.name: options.get(each.name, each.default) for each in backend.flags}
    enabled = [each for each in backend.offers if all(values[name] in each.when[name] for name in each.when)]
    if not enabled:
        names = sorted({name for offer in backend.offers for name in offer.when})
        return Match(
            installed, backend.offers[0], _blame_flags([Objection("offers nothing")], names, values), offered=False
        )
    offer, mismatches = min(
        ((offer, _mismatches(offer, need)) for offer in enabled),
        key=lambda pair: (*_distance(need, *pair), -_priority(backend, pair[0])),
    )
    objections = [
        Objection(f"cannot run {_describe_mismatch(each, need, enabled)}", each.trait)
        if isinstance(each, Mismatch)
        else Objection(each)
        for each in _defining(mismatches) or mismatches
    ]
    objections += unmet_requirements(offer.requires, host)
    if not _defining(mismatches):
        objections = list(_blame_flags(objections, [name for name in offer.when if name in options], values))
    objections += unmet_requirements(backend.requires, host)
    if not pinned:
        for_auto = unmet_requirements(backend.auto_requires, host)
        objections += [replace(each, text=f"{each.text} unless it is pinned") for each in for_auto]
    objections += [_defect(each, host) for each in backend.defects if _affects(each, need, host)]
    return Match(installed, offer, tuple(objections), offered=not mismatches)


def unmet_requirements(requirements: Sequence[Library | Tool], host: Host) -> Iterator[Objection]:
    """Yield an objection for each required tool or library that the host lacks, or has in the wrong version."""
    for requirement in requirements:
        if isinstance(requirement, Tool):
            if requirement.name not in host.tools:
                yield Objection(f"needs {requirement.name}, which was not found")
        elif not _in_range(requirement, host):
            version = host.version(requirement.name)
            found = f"found {version}" if version else "it is not installed"
            text = f"needs {requirement.name}{requirement.versions} ({found})"
            yield Objection(
                text, edits=_install(requirement, _version_to_install(requirement, host.device.architecture))
            )
        elif (wanted := _version_to_match(requirement, requirements, host)) not in (
            None,
            host.version(requirement.name),
        ):
            found = f"found {host.version(requirement.name)}"
            text = f"needs {requirement.name}=={wanted} to match {requirement.same_version_as} ({found})"
            yield Objection(text, edits=_install(requirement, str(wanted)))


def _version_to_match(library: Library, requirements: Sequence[Library | Tool], host: Host) -> Version | None:
    """Return the installed version of the library that `library.same_version_as` names.

    The result is None if there is no such library, or if it is itself out of range and so must change first.
    """
    leaders = (each for each in requirements if isinstance(each, Library) and each.name == library.same_version_as)
    return next((host.version(each.name) for each in leaders if _in_range(each, host)), None)


def _blame_flags(objections: list[Objection], flags: Sequence[str], values: Mapping[str, str]) -> tuple[Objection, ...]:
    """Add to the first objection the plugin flags that selected the offer, and suggest dropping them."""
    if not (objections and flags):
        return tuple(objections)
    first, *others = objections
    held = " and ".join(f"{flag(name)} {values[name]}" for name in flags)
    edits = (*map(Edit.drop_option, flags), *first.edits)
    return replace(first, text=f"is pinned by {held}, which {first.text}", edits=edits), *others


@lru_cache(maxsize=2**14)  # The answer is the same whatever libraries a fix assumes.
def _mismatches(offer: Offer, need: Need) -> list[Mismatch | str]:
    try:
        return offer.objections(need)
    except Exception as error:  # A plugin's `check` must not stop a plan that can do without it.
        return [_check_raised(error)]


@cache
def _version_to_install(library: Library, architecture: str) -> str | None:
    """Return the version recommended for the GPU if the library's range allows it, or else the range's lower bound."""
    wanted = SpecifierSet(library.versions)
    ends = sorted(each.version.removesuffix(".*") for each in wanted if each.operator in ("==", ">=", "~="))
    candidates = [recommended_versions(architecture).get(canonicalize_name(library.name)), *ends]
    return next((each for each in candidates if each and wanted.contains(each, prereleases=True)), None)


def _describe_mismatch(mismatch: Mismatch, need: Need, offers: Sequence[Offer]) -> str:
    """Word a mismatch. For a defining trait, list what all the offers accept, since the nearest offer says little."""
    if mismatch.trait in _DEFINING_TRAITS:
        offered = [each.traits.get(mismatch.trait, neutral_values(type(need))[mismatch.trait]) for each in offers]
        if all(isinstance(each, OneOf) and mismatch.needed not in each for each in offered):
            names = sorted({str(name) for each in offered if isinstance(each, OneOf) for name in each.values})
            return f"{mismatch.trait.replace('_', ' ')} {mismatch.needed} (it takes {some(names, 5)})"
    return str(mismatch)


def _defining(objections: list[Mismatch | str]) -> list[Mismatch | str]:
    """Return the mismatches in defining traits. If there are any, the other objections are not worth reporting."""
    return [each for each in objections if isinstance(each, Mismatch) and each.trait in _DEFINING_TRAITS]


def _distance(need: Need, offer: Offer, objections: list[Mismatch | str]) -> tuple[int, bool, int]:
    """Return a sort key for how far an offer is from fitting a need. Lower is closer."""
    return len(_defining(objections)), need.device not in offer.traits["device"], len(objections)


def _priority(backend: Backend, offer: Offer) -> int:
    return backend.priority if offer.priority is None else offer.priority


def _in_range(library: Library, host: Host) -> bool:
    version = host.version(library.name)
    return version is not None and _contains(library.versions, version)


@cache
def _contains(versions: str, version: Version) -> bool:
    return SpecifierSet(versions).contains(version, prereleases=True)


def _affects(defect: KnownDefect, need: Need, host: Host) -> bool:
    traits_match = all(getattr(need, trait) in accepted(spec) for trait, spec in defect.traits.items())
    return traits_match and _in_range(defect.library, host)


def _defect(defect: KnownDefect, host: Host) -> Objection:
    library = f"{defect.library.name} {host.version(defect.library.name)}"
    fixed = f", fixed in {defect.fixed_in}" if defect.fixed_in else ""
    text = f"has a known defect with {library}{fixed}: {defect.summary} ({defect.link})"
    # The first release with the fix may have other defects, which the recommended one does not.
    fixed_versions = replace(defect.library, versions=f">={defect.fixed_in}")
    version = _version_to_install(fixed_versions, host.device.architecture) if defect.fixed_in else None
    return Objection(text, edits=_install(defect.library, version))


def _install(library: Library, version: str | None) -> tuple[Edit, ...]:
    return (Edit("assume", (f"{library.name}=={version}",), index_url=library.index_url),) if version else ()
