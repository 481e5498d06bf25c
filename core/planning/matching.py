"""One backend against one need: every reason why it cannot serve it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from packaging.specifiers import SpecifierSet

from core.api import Backend, KnownDefect, Library, Mismatch, Need, Offer, Tool
from core.api.offers import accepted
from core.planning.host import TESTED_CUDA_VERSIONS, Host
from core.planning.problems import Edit
from core.planning.registry import Installed

_DEFINING_TRAITS = frozenset({"weight_format", "variant", "phase"})


@dataclass(frozen=True, slots=True)
class Objection:
    text: str
    trait: str | None = None
    edit: Edit | None = None


@dataclass(frozen=True, slots=True)
class Match:
    installed: Installed
    offer: Offer
    """The best that fits, or else the one that comes closest."""
    objections: tuple[Objection, ...]

    @property
    def priority(self) -> int:
        return _priority(self.installed.backend, self.offer)

    def __str__(self) -> str:
        return f"{self.installed.backend.name} " + "; ".join(each.text for each in self.objections)


def match(installed: Installed, need: Need, host: Host, *, pinned: bool) -> Match:
    backend = installed.backend
    offer, mismatches = min(
        ((offer, offer.objections(need)) for offer in backend.offers),
        key=lambda pair: (len(_defining(pair[1])), len(pair[1]), -_priority(backend, pair[0])),
    )
    objections = [
        Objection(f"cannot run {each}", each.trait) if isinstance(each, Mismatch) else Objection(each)
        for each in _defining(mismatches) or mismatches
    ]
    objections += unmet_requirements(backend.requires, host)
    if not pinned:
        unasked = unmet_requirements(backend.auto_requires, host)
        objections += [Objection(f"unless it is pinned, {each.text}") for each in unasked]
    objections += [_defect(each, host) for each in backend.defects if _affects(each, need, host)]
    return Match(installed, offer, tuple(objections))


def unmet_requirements(requirements: Sequence[Library | Tool], host: Host) -> Iterator[Objection]:
    for requirement in requirements:
        if isinstance(requirement, Tool):
            if requirement.name not in host.tools:
                yield Objection(f"needs {requirement.name}, which was not found")
        elif not _in_range(requirement, host):
            version, tested = host.version(requirement.name), TESTED_CUDA_VERSIONS.get(requirement.name)
            found = f"found {version}" if version else "it is not installed"
            text = f"needs {requirement.name}{requirement.versions} ({found})"
            yield Objection(text, edit=_install(requirement, tested))


def _defining(objections: list[Mismatch | str]) -> list[Mismatch | str]:
    """Those that show an offer to be for another sort of site, next to which the rest are noise."""
    return [each for each in objections if isinstance(each, Mismatch) and each.trait in _DEFINING_TRAITS]


def _priority(backend: Backend, offer: Offer) -> int:
    return backend.priority if offer.priority is None else offer.priority


def _in_range(library: Library, host: Host) -> bool:
    version = host.version(library.name)
    return version is not None and SpecifierSet(library.versions).contains(version, prereleases=True)


def _affects(defect: KnownDefect, need: Need, host: Host) -> bool:
    traits_match = all(getattr(need, trait) in accepted(spec) for trait, spec in defect.traits.items())
    return traits_match and _in_range(defect.library, host)


def _defect(defect: KnownDefect, host: Host) -> Objection:
    library = f"{defect.library.name} {host.version(defect.library.name)}"
    fixed = f", fixed in {defect.fixed_in}" if defect.fixed_in else ""
    text = f"has a known defect with {library}{fixed}: {defect.summary} ({defect.link})"
    return Objection(text, edit=_install(defect.library, defect.fixed_in))


def _install(library: Library, version: str | None) -> Edit | None:
    return Edit("assume", (f"{library.name}=={version}",)) if version else None
