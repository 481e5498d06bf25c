"""The machine that a plan is for: this one, or a named profile."""

import os
import shutil
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from core.api import CPU, Library, Tool
from core.errors import UsageError
from core.planning.settings import Settings

MIB, GIB = 2**20, 2**30


@dataclass(frozen=True, slots=True)
class Device:
    name: str
    architecture: str
    memory: int

    def __str__(self) -> str:
        return self.name if self.architecture == CPU else f"{self.name} ({self.architecture})"


PROFILES = {
    name: Device(name, architecture, mebibytes * MIB)
    for name, architecture, mebibytes in [
        ("a100", "sm80", 81_920),
        ("a10", "sm86", 23_028),
        ("l4", "sm89", 23_034),
        ("l40s", "sm89", 46_068),
        ("rtx4090", "sm89", 24_564),
        ("h100", "sm90", 81_559),
        ("h200", "sm90", 143_771),
        ("h20", "sm90", 97_871),
        ("b200", "sm100", 183_359),
        ("gb200", "sm100", 189_471),
        ("rtx5090", "sm120", 32_607),
        ("rtxpro6000", "sm120", 97_887),
    ]
}
TESTED_CUDA_VERSIONS = {"torch": "2.11.0", "triton": "3.6.0", "flashinfer-python": "0.6.12", "sglang-kernel": "0.4.4"}
_MEDIA_LIBRARIES = ("timm", "pillow", "soundfile")
_CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


@dataclass(frozen=True, slots=True)
class Host:
    device: Device
    versions: Mapping[str, Version]
    """Of the libraries that some backend names and that are installed, by canonical name."""
    tools: frozenset[str]
    notes: tuple[str, ...] = ()
    gpus: int = 0
    """How many are visible; 0 for a profile, which has as many as the flags ask for."""

    def version(self, library: str) -> Version | None:
        return self.versions.get(canonicalize_name(library))

    def assuming(self, pins: Iterable[str]) -> "Host":
        return replace(self, versions={**self.versions, **dict(map(parse_assumption, pins))})


def find_host(settings: Settings, requirements: Sequence[Library | Tool], plugins: Iterable[str] = ()) -> Host:
    tools = frozenset(each.name for each in requirements if isinstance(each, Tool))
    if settings.gpu is not None:
        if (device := PROFILES.get(settings.gpu.lower())) is None:
            raise UsageError(f"--gpu cannot be {settings.gpu!r}; the profiles are {', '.join(PROFILES)}")
        if settings.device == "cpu":
            raise UsageError("--gpu and --device cpu contradict each other")
        versions = {name: Version(version) for name, version in TESTED_CUDA_VERSIONS.items()}
        note = f"the {device.name} profile assumes an idle GPU, nvcc, and the tested library versions"
        return Host(device, versions, tools, (note,))
    libraries = {
        "torch",
        *_MEDIA_LIBRARIES,
        *plugins,
        *(each.name for each in requirements if isinstance(each, Library)),
    }
    installed = _installed_versions(libraries)
    device, notes, gpus = _own_device(settings, installed.get("torch"))
    return Host(device, installed, frozenset(filter(_has_tool, tools)), notes, gpus)


def parse_assumption(pin: str) -> tuple[str, Version]:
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


def _own_device(settings: Settings, torch: Version | None) -> tuple[Device, tuple[str, ...], int]:
    cpu = Device("CPU", CPU, _own_memory())
    if settings.device == "cpu":
        return cpu, (), 0
    gpus, obstacle = _visible_gpus()
    if gpus and torch and torch.local == "cpu":
        gpus, obstacle = [], "the installed torch is a CPU build"
    if not gpus and settings.device == "cuda":
        cause = obstacle or "this host has no NVIDIA GPU"
        raise UsageError(f"--device is cuda, but {cause}; to plan for another host, use --gpu")
    if not gpus:
        return cpu, (f"the GPU is not used: {obstacle}",) if obstacle else (), 0
    if settings.base_gpu_id >= len(gpus):
        raise UsageError(f"--base-gpu-id is {settings.base_gpu_id}, but the visible GPUs number {len(gpus)}")
    return gpus[settings.base_gpu_id], (), len(gpus)


def _own_memory() -> int:
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # Without a limit, the file is absent or says "max".
            limits.append(int(path.read_text()))
    return min(limits)


def _visible_gpus() -> tuple[list[Device], str | None]:
    """The GPUs, and why there are none on a host that seems to have some.

    They are in CUDA's order, given `CUDA_DEVICE_ORDER=PCI_BUS_ID`. NVML itself ignores `CUDA_VISIBLE_DEVICES`.
    """
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        absent = error.value in (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
        return [], None if absent else f"the NVIDIA driver does not answer ({error})"
    try:
        handles = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
        uuids = [pynvml.nvmlDeviceGetUUID(handle) for handle in handles]
        variable = os.environ.get("CUDA_VISIBLE_DEVICES")
        gpus = [
            Device(
                pynvml.nvmlDeviceGetName(handles[index]),
                "sm{}{}".format(*pynvml.nvmlDeviceGetCudaComputeCapability(handles[index])),
                pynvml.nvmlDeviceGetMemoryInfo(handles[index]).total,
            )
            for index in visible_indices(variable, uuids)
        ]
        return gpus, f"CUDA_VISIBLE_DEVICES={variable} names no whole GPU" if handles and not gpus else None
    except pynvml.NVMLError as error:
        raise UsageError(f"the GPU cannot be inspected ({error}); --device cpu does without it") from error
    finally:
        pynvml.nvmlShutdown()


def visible_indices(variable: str | None, uuids: Sequence[str]) -> list[int]:
    """Read `CUDA_VISIBLE_DEVICES` as CUDA does: indices or UUID prefixes, up to the first invalid entry."""
    if variable is None:
        return list(range(len(uuids)))
    indices = []
    for entry in map(str.strip, variable.split(",")):
        matches = [i for i, uuid in enumerate(uuids) if entry == str(i) or (entry and uuid.startswith(entry))]
        if len(matches) != 1:
            break
        indices += matches
    return indices
