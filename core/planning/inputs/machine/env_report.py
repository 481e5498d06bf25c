"""Writes and parses the description of a host that `core env` prints and `--env-report` reads.

The output of `python -m sglang.check_env` has the same form, and is accepted too.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from core.api import CPU, GPUProfile
from core.errors import UsageError
from core.planning.inputs.machine.hardware import GIB, MIB, Device, card_named

_CURRENT_NAMES = {"pytorch": "torch", "flashinfer": "flashinfer-python", "sgl-kernel": "sglang-kernel"}
_ABSENT = "Module Not Found"
# Markdown joins the lines of a report pasted outside a code block, so these patterns do not rely on line breaks.
_START = re.compile(r"\b(CUDA|ROCM|NPU|MUSA|XPU|MPS) available:[ \t]*(?:True|False)")
_GPU = re.compile(
    r"\bGPU (\d+(?:, ?\d+)*)( Compute Capability| Memory)?:[ \t]*(.+?)(?=\s+(?:GPU \d|CUDA_HOME)|\s*$)", re.M
)
_VERSION = re.compile(rf"(?<![\w.-])([A-Za-z][\w.-]*):[ \t]*(\d[\w.+!-]*|{_ABSENT})")
_DECORATION = re.compile(r"\x1b\[[\d;]*m|\\(?=_)|\*\*|`|<br */?>")


@dataclass(frozen=True, slots=True)
class EnvReport:
    """A host's GPUs, memory, library versions and build tools."""

    gpus: tuple[Device, ...]
    """The host's GPUs. A GPU's memory is 0 if neither the report nor the GPU's name gives it."""
    host_memory: int
    """The host's RAM in bytes, or 0 if the report does not give it, as SGLang's does not."""
    versions: Mapping[str, Version | None]
    """Library versions by canonical name. None marks a library that the report says is not installed."""
    tools: frozenset[str]


def write_report(report: EnvReport) -> Iterator[str]:
    """Yield the lines of a report, in the form that `read_report` parses."""
    yield f"CUDA available: {bool(report.gpus)}"
    for card in dict.fromkeys(report.gpus):
        label = f"GPU {','.join(str(index) for index, each in enumerate(report.gpus) if each == card)}"
        digits = card.architecture.removeprefix("sm")
        yield f"{label}: {card.name}"
        yield f"{label} Compute Capability: {digits[:-1]}.{digits[-1]}"
        yield f"{label} Memory: {card.memory // MIB} MiB"
    yield f"Host Memory: {report.host_memory // MIB} MiB"
    yield f"Tools: {', '.join(sorted(report.tools)) or 'none'}"
    yield from (f"{name}: {version or _ABSENT}" for name, version in sorted(report.versions.items()))


def read_report(text: str, path: str, profiles: Collection[GPUProfile]) -> EnvReport:
    """Parse the first report in `text`, ignoring any text around it. `path` is used only in error messages."""
    text = _DECORATION.sub("", text)
    starts = list(_START.finditer(text))
    if not starts and not _GPU.search(text):
        raise UsageError(f"--env-report {path} holds no output of `core env` or of `python -m sglang.check_env`")
    if starts and starts[0][1] != "CUDA":
        raise UsageError(f"--env-report {path} is from a {starts[0][1]} host; core runs on NVIDIA GPUs and on CPUs")
    text = text[starts[0].start() if starts else 0 : starts[1].start() if starts[1:] else None]
    versions: dict[str, Version | None] = {}
    for name, version in _VERSION.findall(text):
        name = canonicalize_name(name)
        with suppress(InvalidVersion):
            versions.setdefault(_CURRENT_NAMES.get(name, name), None if version == _ABSENT else Version(version))
    memory, tools = re.search(r"Host Memory: (\d+) MiB", text), re.search(r"\bTools: ((?:[\w.+-]+, )*[\w.+-]+)", text)
    found = set(tools[1].split(", ")) if tools else {"nvcc"} if re.search(r"NVCC:\s*Cuda compil", text) else set()
    return EnvReport(_gpus(text, profiles), int(memory[1]) * MIB if memory else 0, versions, frozenset(found))


def _gpus(text: str, profiles: Collection[GPUProfile]) -> tuple[Device, ...]:
    facts: dict[int, dict[str, str]] = {}
    for numbers, fact, value in _GPU.findall(text):
        for number in numbers.split(","):
            facts.setdefault(int(number), {}).setdefault(fact.strip() or "Name", value)
    # Prose and logs say "GPU 0: ..." too.
    cards = [each for _, each in sorted(facts.items()) if "Name" in each]
    return tuple(_gpu(card, profiles) for card in [each for each in cards if "Compute Capability" in each] or cards)


def _gpu(facts: Mapping[str, str], profiles: Collection[GPUProfile]) -> Device:
    name = facts["Name"]
    known = card_named(name, profiles) or Device(name, CPU, 0)
    capability = re.match(r"(\d+)\.(\d)", facts.get("Compute Capability", ""))
    stated, in_name = re.match(r"(\d+) MiB", facts.get("Memory", "")), re.search(r"(?<!\d)(\d{2,3}) ?GB", name)
    # A GH200's name gives its host's memory.
    nominal = int(in_name[1]) * GIB if in_name and "GH200" not in name else 0
    architecture = f"sm{capability[1]}{capability[2]}" if capability else known.architecture
    memory = int(stated[1]) * MIB if stated else known.memory or nominal
    memory = 0 if architecture == CPU else memory
    return Device(name, architecture, memory, known.bandwidth, known.flops, known.link)
