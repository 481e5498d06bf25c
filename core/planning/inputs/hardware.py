"""Known GPUs: the profiles that `--gpu` accepts, the library versions that they assume, and each card's memory."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from core.api import CPU

MIB, GIB = 2**20, 2**30

# These two repeat constraints/cuda.txt and constraints/blackwell.txt, which an installed package does not have.
_CUDA_VERSIONS = {
    "torch": "2.11.0",
    "triton": "3.6.0",
    "flashinfer-python": "0.6.12",
    "flashinfer-cubin": "0.6.12",
    "sglang-kernel": "0.4.4",
}
_BLACKWELL_VERSIONS = _CUDA_VERSIONS | {"flashinfer-python": "0.6.18.post1", "flashinfer-cubin": "0.6.18.post1"}


@dataclass(frozen=True, slots=True)
class Device:
    """A GPU or the CPU: its name, its architecture (such as `sm90`) and its memory in bytes."""

    name: str
    architecture: str
    memory: int
    bandwidth: int = 0
    """The vendor's peak memory bandwidth in bytes per second, or 0 if it is not known."""

    def __str__(self) -> str:
        return self.name if self.architecture == CPU else f"{self.name} ({self.architecture})"


def _card(name: str, architecture: str, mebibytes: int, gigabytes_a_second: int) -> Device:
    return Device(name, architecture, mebibytes * MIB, gigabytes_a_second * 10**9)


PROFILES = {
    each.name: each
    for each in [
        _card("a100", "sm80", 81_920, 2039),
        _card("a10", "sm86", 23_028, 600),
        _card("l4", "sm89", 23_034, 300),
        _card("l40s", "sm89", 46_068, 864),
        _card("rtx4090", "sm89", 24_564, 1008),
        _card("h100", "sm90", 81_559, 3350),
        _card("h200", "sm90", 143_771, 4800),
        _card("h20", "sm90", 97_871, 4000),
        _card("b200", "sm100", 183_359, 8000),
        _card("gb200", "sm100", 189_471, 8000),
        _card("rtx5090", "sm120", 32_607, 1792),
        _card("rtxpro6000", "sm120", 97_887, 1792),
    ]
}
"""The GPUs that `--gpu` can plan for, by name."""
# These names are patterns over the names that the driver reports. A card's variants come before its profile.
_CARDS = [
    _card("a[18]00.*40gb", "sm80", 40_960, 1555),
    _card("a800", "sm80", 81_920, 2039),
    _card("a10g", "sm86", 23_028, 600),
    _card("a40", "sm86", 46_068, 696),
    _card("rtx a6000", "sm86", 49_140, 768),
    _card("rtx 3090", "sm86", 24_576, 936),
    _card("l[24]0", "sm89", 46_068, 864),
    _card("rtx 6000 ada", "sm89", 49_140, 960),
    _card("h[18]00 nvl", "sm90", 95_830, 3900),
    _card("h[18]00 pcie", "sm90", 81_559, 2000),
    _card("h800", "sm90", 81_559, 3350),
    _card("h20 3e", "sm90", 143_771, 4800),
    *PROFILES.values(),
]


def recommended_versions(architecture: str) -> Mapping[str, str]:
    """The library versions that `make serve` installs for a GPU architecture, and that `--gpu` assumes."""
    is_blackwell = architecture != CPU and int(architecture.removeprefix("sm")) >= 100
    return _BLACKWELL_VERSIONS if is_blackwell else _CUDA_VERSIONS


def card_named(name: str) -> Device | None:
    """Look up a known card by the driver's name for it, such as `NVIDIA A100-SXM4-40GB`.

    Return None if it is unknown.
    """
    words = " ".join(re.findall(r"[a-z\d]+", name.lower()))
    if re.search(r"\b(laptop|mig|grid)\b", words):  # These have less memory than the card they are named after.
        return None
    spaced = {each: re.sub(r"^rtx(pro)? ?", r"rtx ?\1 ?", each.name) for each in _CARDS}
    return next((each for each, pattern in spaced.items() if re.search(rf"\b{pattern}\b", words)), None)
