"""The machine that a plan is for: this one, a named profile, or one that a report describes."""

import os
import re
import shutil
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib import metadata
from itertools import takewhile
from pathlib import Path

from msgspec.structs import replace as replace_fields
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from core.api import CPU, Library, Tool
from core.errors import UsageError
from core.planning.inputs.files import read_text
from core.planning.inputs.machine.env_report import EnvReport, read_report
from core.planning.inputs.machine.hardware import Device, card_named, device_of, recommended_versions
from core.planning.inputs.plugins.registry import Registry
from core.planning.settings import Settings
from core.planning.wording import counted

_MEDIA_LIBRARIES = ("timm", "pillow", "soundfile")
_CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


@dataclass(frozen=True, slots=True)
class Host:
    """The machine that a plan is for: its device, installed libraries and build tools."""

    device: Device
    versions: Mapping[str, Version]
    """The installed versions of the libraries that backends name, by canonical name."""
    tools: frozenset[str]
    notes: tuple[str, ...] = ()
    gpus: tuple[Device, ...] = ()
    """The visible GPUs. A `--gpu` profile lists none, and is assumed to have as many as the flags ask for."""
    memory: int = 0
    """The host's RAM in bytes, or 0 if it is not known."""

    def version(self, library: str) -> Version | None:
        return self.versions.get(canonicalize_name(library))

    def versions_of(self, libraries: Iterable[str]) -> dict[str, str]:
        """Return the versions of torch and of these libraries, omitting any that are not installed."""
        return {name: str(version) for name in sorted({"torch", *libraries}) if (version := self.version(name))}

    def assuming(self, pins: Iterable[str]) -> "Host":
        """Return a copy of the host with these `DIST==VERSION` values of `--assume` treated as installed."""
        return replace(self, versions={**self.versions, **dict(map(parse_assumption, pins))})


def find_host(settings: Settings, registry: Registry, visible: str | None = None) -> Host:
    """Return the host to plan for: a `--gpu` profile, the host in an `--env-report`, or else this machine.

    `visible`, if given, replaces this process's `CUDA_VISIBLE_DEVICES`.
    """
    if settings.gpu is not None and settings.device == "cpu":
        raise UsageError("--gpu and --device cpu contradict each other")
    if settings.gpu is None and settings.env_report is None:
        report, obstacle = inspect_host(registry, visible, gpus=settings.device != "cpu")
        return _host(settings, report, obstacle)
    # Wherever the plan is for, the candidates are the plugins that are installed here.
    versions = _installed_versions(registry.plugins)
    if settings.env_report is not None:
        host = _reported_host(settings, settings.env_report, registry)
        return _limited(replace(host, versions={**host.versions, **versions}), visible)
    device = _profile(settings.gpu or "", registry)
    versions |= {name: Version(version) for name, version in recommended_versions(device.architecture).items()}
    note = f"the {device.name} profile assumes idle GPUs, nvcc, and the library versions that `make serve` installs"
    return _limited(Host(device, versions, _tools(registry.requirements), (note,)), visible)


def inspect_host(registry: Registry, visible: str | None = None, *, gpus: bool = True) -> tuple[EnvReport, str | None]:
    """Inspect this machine.

    Return its report, and the reason why its GPUs cannot be used, if it has any that cannot.
    """
    libraries = {"torch", *_MEDIA_LIBRARIES, *registry.plugins, *_libraries(registry.requirements)}
    installed = _installed_versions(libraries)
    cards, obstacle = _visible_gpus(visible) if gpus else ([], None)
    if cards and (torch := installed.get("torch")) and torch.local == "cpu":
        cards, obstacle = [], "the installed torch is a CPU build"
    versions = {name: installed.get(name) for name in map(str, map(canonicalize_name, libraries))}
    tools = frozenset(filter(_has_tool, _tools(registry.requirements)))
    return EnvReport(tuple(_with_peaks(each, registry) for each in cards), _own_memory(), versions, tools), obstacle


def _with_peaks(card: Device, registry: Registry) -> Device:
    known = card_named(card.name, registry.gpus.values())
    return replace(card, bandwidth=known.bandwidth, flops=known.flops, link=known.link) if known else card


def usable_cores() -> int:
    """Return the number of CPU cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def parse_assumption(pin: str) -> tuple[str, Version]:
    """Parse a `DIST==VERSION` value of `--assume` into a canonical name and a version."""
    name, _, version = pin.partition("==")
    try:
        return canonicalize_name(name.strip(), validate=True), Version(version)
    except ValueError as error:
        raise UsageError(f"--assume takes DIST==VERSION, not {pin!r}") from error


def _installed_versions(libraries: Iterable[str]) -> dict[str, Version]:
    versions: dict[str, Version] = {}
    for library in libraries:
        try:
            versions[canonicalize_name(library)] = Version(metadata.version(library))
        except (metadata.PackageNotFoundError, InvalidVersion):
            continue
    return versions


def _has_tool(name: str) -> bool:
    cuda_home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or "/usr/local/cuda"
    return bool(shutil.which(name) or shutil.which(name, path=Path(cuda_home, "bin")))


def _libraries(requirements: Sequence[Library | Tool]) -> set[str]:
    return {canonicalize_name(each.name) for each in requirements if isinstance(each, Library)}


def _tools(requirements: Sequence[Library | Tool]) -> frozenset[str]:
    return frozenset(each.name for each in requirements if isinstance(each, Tool))


def _profile(name: str, registry: Registry) -> Device:
    if (profile := registry.gpus.get(re.sub(r"[\s_-]", "", name.lower()))) is None:
        raise UsageError(f"--gpu cannot be {name!r}; the profiles are {', '.join(registry.gpus)}")
    return device_of(profile)


def _host(settings: Settings, report: EnvReport, obstacle: str | None) -> Host:
    versions = {name: version for name, version in report.versions.items() if version}
    if settings.device == "cuda" and not report.gpus:
        cause = obstacle or "this host has no NVIDIA GPU"
        raise UsageError(f"--device is cuda, but {cause}; to plan for another host, use --gpu")
    if settings.device == "cpu" or not report.gpus:
        notes = (f"the GPU is not used: {obstacle}",) if obstacle else ()
        return Host(Device("CPU", CPU, report.host_memory), versions, report.tools, notes, memory=report.host_memory)
    if settings.base_gpu_id >= len(report.gpus):
        raise UsageError(
            f"--base-gpu-id is {settings.base_gpu_id}, but the host shows {counted(len(report.gpus), 'GPU')}"
        )
    return Host(report.gpus[settings.base_gpu_id], versions, report.tools, (), report.gpus, report.host_memory)


def _limited(host: Host, visible: str | None) -> Host:
    """Limit another host's GPUs to those in a pasted `CUDA_VISIBLE_DEVICES`.

    Only their count is used, because a report may have renumbered the GPUs.
    """
    if visible is None or host.device.architecture == CPU:
        return host
    entries = takewhile(re.compile(r"\d+|(GPU|MIG)-\S+").fullmatch, map(str.strip, visible.split(",")))
    if not (count := len(set(entries))):
        raise UsageError(f"CUDA_VISIBLE_DEVICES={visible} in --command hides every GPU")
    if count >= len(host.gpus) > 0:
        return host
    note = f"CUDA_VISIBLE_DEVICES={visible} leaves {counted(count, 'GPU')}, and a fix uses no more"
    return replace(host, gpus=(host.device,) * count, notes=(*host.notes, note))


def _reported_host(settings: Settings, path: str, registry: Registry) -> Host:
    """Build the host that `--env-report` describes. If `--gpu` is given too, its profile replaces the report's GPUs."""
    report = read_report(read_text(path, "--env-report"), path, registry.gpus.values())
    requirements = registry.requirements
    host = _host(replace_fields(settings, device="cpu") if settings.gpu else settings, report, None)
    if settings.gpu:
        host = replace(host, device=_profile(settings.gpu, registry))
    elif not host.device.memory:
        gap = f"does not say how much memory its {host.device.name} has" if report.gpus else "shows no GPU"
        raise UsageError(f"--env-report {path} {gap}; add --gpu with the nearest profile, or use `core env`")
    wanted = sorted(_libraries(requirements) | {"torch"})
    found = [f"{name} {host.versions[name]}" for name in wanted if name in host.versions]
    note = f"from the report: {', '.join([*found, *sorted(host.tools & _tools(requirements))]) or 'no library'}"
    if unmentioned := [name for name in wanted if name not in report.versions]:
        note += f"; taken as absent, since it does not mention them: {', '.join(unmentioned)}"
    return replace(host, notes=(note,))


def _own_memory() -> int:
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # Without a limit, the file is absent or says "max".
            limits.append(int(path.read_text()))
    return min(limits)


def _visible_gpus(variable: str | None) -> tuple[list[Device], str | None]:
    from core.planning.inputs.machine.gpus import visible_gpus  # Only a plan for this host pays for importing pynvml.

    return visible_gpus(variable, _own_memory())
