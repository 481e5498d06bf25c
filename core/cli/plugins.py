"""`core plugins`: what is installed, what it offers, and whether it is of use here."""

import textwrap
from collections.abc import Iterator, Sequence

from core.api import CPU, GPUS, Library, OneOf, Tool
from core.planning.host import Host, find_host
from core.planning.matching import unmet_requirements
from core.planning.registry import Installed, Registry
from core.planning.settings import Settings, flag

_WIDTH = 100


def describe_plugins(registry: Registry, gpu: str | None) -> str:
    host = find_host(Settings(model_path="", gpu=gpu), registry.requirements)
    sections = [f"Backends on {host.device}", *("\n".join(_backend_lines(each, host)) for each in registry.backends)]
    sections.append(f"weight formats: {', '.join(registry.formats)}\nKV layouts: {', '.join(registry.layouts)}")
    return "\n\n".join([*sections, *registry.failures])


def _backend_lines(installed: Installed, host: Host) -> Iterator[str]:
    backend, device = installed.backend, host.device.architecture
    obstacles = [objection.text for objection in unmet_requirements(backend.requires, host)]
    if not any(device in offer.traits["device"] for offer in backend.offers):
        obstacles.insert(0, f"does not run on {device}")
    offered = {each for each in (CPU, *GPUS) if any(each in offer.traits["device"] for offer in backend.offers)}

    yield f"{installed.id}  (from {installed.plugin}, priority {backend.priority})"
    yield _field("here", f"not usable: {'; '.join(obstacles)}" if obstacles else "usable")
    if backend.aliases:
        yield _field("aliases", ", ".join(backend.aliases))
    if not backend.auto_on_gpu:
        yield _field("auto", "never chosen on a GPU unless pinned")
    if backend.auto_requires:
        yield _field("auto", f"chosen unpinned only with {_listed(backend.auto_requires)}")
    for offer in backend.offers:
        traits = [f"{trait} {accepted}" for trait, accepted in offer.traits.items()] + [f"graph {offer.graph}"]
        traits += [] if offer.activation_quant == "none" else [f"activations in {offer.activation_quant}"]
        traits += [] if offer.priority is None else [f"priority {offer.priority}"]
        traits += [f"with {flag(name)} {values}" for name, values in offer.when.items()]
        traits += [f"requires {_listed(offer.requires)}"] if offer.requires else []
        if offer.has_run_on is not None and (untried := backend.has_run_on - offer.has_run_on):
            traits.append(f"this offer has never run on {OneOf(frozenset(untried))}")
        yield _field("offers", "; ".join(traits))
    if backend.requires:
        yield _field("requires", _listed(backend.requires))
    for defect in backend.defects:
        yield _field("defect", f"{defect.library.name}{defect.library.versions}: {defect.summary} {defect.link}")
    for each in backend.flags:
        spellings = ", ".join(map(flag, [each.name, *each.aliases]))
        yield _field("flag", f"{spellings} {{{','.join(each.choices)}}}: {each.help}")
    if unproven := offered - backend.has_run_on:
        yield _field("never run", f"on {OneOf(frozenset(unproven))}")


def _listed(requirements: Sequence[Library | Tool]) -> str:
    return ", ".join(each.name + (each.versions if isinstance(each, Library) else "") for each in requirements)


def _field(label: str, text: str) -> str:
    return textwrap.fill(
        text, _WIDTH, initial_indent=f"  {label:11}", subsequent_indent=" " * 13, break_on_hyphens=False
    )
