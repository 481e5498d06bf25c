"""`core plugins`: lists the installed backends, what they offer, and whether this host can use them."""

import textwrap
from collections.abc import Iterator, Sequence

from core.api import API_VERSION, CPU, GPUS, Backend, Library, Offer, OneOf, Tool
from core.planning.inputs.machine.host import Host, find_host
from core.planning.inputs.plugins.registry import Installed, Registry
from core.planning.settings import Settings, flag
from core.planning.solve.backends.matching import unmet_requirements

_WIDTH = 100


def describe_plugins(registry: Registry, names: Sequence[str], gpu: str | None) -> str:
    """Return the text of `core plugins` for the named backends, or for all, on this host or on a GPU profile."""
    host = find_host(Settings(model_path="", gpu=gpu), registry)
    shown = [each for name in names for each in registry.named(name)] or registry.backends
    sections = [f"Backends on {host.device}"]
    sections += ["\n".join(_backend_lines(each, host)) for each in shown]
    if not names:
        sections += ["\n".join(_transfer_lines(name, registry, host)) for name in registry.transfers]
        lists = {"core.api": [f"version {API_VERSION}"], "formats": registry.formats, "layouts": registry.layouts}
        lists |= {"families": registry.families, "drafts": registry.drafts, "GPUs": registry.gpus}
        for label, kind in (("tool calls", "tool_call"), ("reasoning", "reasoning")):
            lists[label] = sorted(each.name for each in registry.chat_formats if each.kind == kind)
        sections.append(
            "\n".join(["Shared by all", *(_field(label, ", ".join(each)) for label, each in lists.items())])
        )
        sections.append("\n".join(["Architectures by family", *_family_lines(registry)]))
    return "\n\n".join([*sections, *registry.failures, *registry.yielded])


def _family_lines(registry: Registry) -> Iterator[str]:
    for name, family in registry.families.items():
        others = ["any that it accepts and no family lists"] if family.fallback else []
        yield _field(f"{name} ", ", ".join([*family.architectures, *others]))


def _offer_terms(offer: Offer) -> list[str]:
    terms = [f"{trait} {accepted}" for trait, accepted in offer.traits.items()] + [f"graph {offer.graph}"]
    terms += [] if offer.activation_quant == "none" else [f"activations in {offer.activation_quant}"]
    terms += [f"packing {offer.packing}"] if offer.packing else []
    terms += [] if offer.takes == "plain" else [f"takes {offer.takes}"]
    terms += [] if offer.priority is None else [f"priority {offer.priority}"]
    terms += [f"with {flag(name)} {values}" for name, values in offer.when.items()]
    terms += [f"requires {listed(offer.requires)}"] if offer.requires else []
    return terms + (["limits that span traits"] if offer.check else [])


def listed(requirements: Sequence[Library | Tool]) -> str:
    """Join libraries, with their version ranges, and tools into one comma-separated line."""
    return ", ".join(each.name + (each.versions if isinstance(each, Library) else "") for each in requirements)


def _backend_lines(installed: Installed, host: Host) -> Iterator[str]:
    backend = installed.backend
    yield f"{installed.id}  (from {installed.plugin}, priority {backend.priority})"
    yield _field("here", _usability(backend, host))
    if backend.aliases:
        yield _field("aliases", ", ".join(backend.aliases))
    if not backend.auto_on_gpu:
        yield _field("auto", "never chosen on a GPU unless pinned")
    if backend.auto_requires:
        yield _field("auto", f"chosen unpinned only with {listed(backend.auto_requires)}")
    for number, offer in enumerate(backend.offers, 1):
        terms = _offer_terms(offer)
        if offer.has_run_on is not None and (untried := (backend.has_run_on & offer.devices) - offer.has_run_on):
            terms.append(f"this offer has never run on {OneOf(frozenset(untried))}")
        yield _field(f"offer {number}", "; ".join(terms))
    if backend.requires:
        yield _field("requires", listed(backend.requires))
    for defect in backend.defects:
        yield _field("defect", f"{defect.library.name}{defect.library.versions}: {defect.summary} {defect.link}")
    for each in backend.flags:
        spellings = ", ".join(map(flag, [each.name, *each.aliases]))
        value = f"{{{','.join(each.choices)}}}" if each.choices else "VALUE"
        yield _field("flag", f"{spellings} {value}: {each.help}")
    if unproven := frozenset().union(*(offer.devices for offer in backend.offers)) - backend.has_run_on:
        yield _field("never run", f"on {OneOf(unproven)}")


def _transfer_lines(name: str, registry: Registry, host: Host) -> Iterator[str]:
    backend = registry.transfers[name]
    yield f"transfer:{name}  (from {registry.transfer_plugins[name]}, priority {backend.priority})"
    obstacles = "; ".join(each.text for each in unmet_requirements(backend.requires, host))
    yield _field("here", f"not usable: {obstacles}" if obstacles else "usable")
    if backend.requires:
        yield _field("requires", listed(backend.requires))
    if untried := frozenset({CPU, *GPUS}) - backend.has_run_on:
        yield _field("never run", f"on {OneOf(untried)}")


def _usability(backend: Backend, host: Host) -> str:
    device = host.device.architecture
    lacking = {
        number: [each.text for each in unmet_requirements(offer.requires, host)]
        for number, offer in enumerate(backend.offers, 1)
        if device in offer.traits["device"]
    }
    obstacles = [] if lacking else [f"does not run on {device}"]
    obstacles += [each.text for each in unmet_requirements(backend.requires, host)]
    partial = [f"offer {number} {text}" for number, texts in lacking.items() for text in texts]
    if obstacles or all(lacking.values()):
        return f"not usable: {'; '.join(obstacles + partial)}"
    usable = [str(number) for number, texts in lacking.items() if not texts]
    which = "" if len(usable) == len(backend.offers) else f", by offer{'s' * (len(usable) > 1)} {', '.join(usable)}"
    for_auto = [f"{each.text} unless it is pinned" for each in unmet_requirements(backend.auto_requires, host)]
    defective = [each.library for each in backend.defects if not any(unmet_requirements([each.library], host))]
    defects = [f"{each.name} {host.version(each.name)} has the defect below" for each in defective]
    return "; ".join([f"usable{which}", *partial, *for_auto, *defects])


def _field(label: str, text: str) -> str:
    return textwrap.fill(
        text, _WIDTH, initial_indent=f"  {label:11}", subsequent_indent=" " * 13, break_on_hyphens=False
    )
