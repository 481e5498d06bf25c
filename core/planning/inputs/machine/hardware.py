"""Devices: recognizing a card by its name, and the library versions that a GPU profile assumes."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from core.api import CPU, GPUProfile

MIB, GIB = 2**20, 2**30

# These two repeat constraints/cuda.txt and constraints/blackwell.txt, which an installed package does not have.
_CUDA_VERSIONS = {
    "torch": "2.11.0",
    "triton": "3.6.0",
    "nvidia-cublas": "13.1.0.3",
    "flashinfer-python": "0.6.12",
    "flashinfer-cubin": "0.6.12",
    "sglang-kernel": "0.4.4",
    "sgl-deep-gemm": "0.1.4",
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
    flops: int = 0
    """The vendor's peak FLOP/s for dense BF16 matrices, or 0 if it is not known."""
    link: int = 0
    """The bytes per second that it can send to the other GPUs of its node, or 0 if that is not known."""

    def __str__(self) -> str:
        return self.name if self.architecture == CPU else f"{self.name} ({self.architecture})"


def device_of(profile: GPUProfile) -> Device:
    """Return the device that a GPU profile describes."""
    peaks = profile.bandwidth_gb_s * 10**9, profile.bf16_tflops * 10**12, profile.link_gb_s * 10**9
    return Device(profile.name, profile.architecture, profile.memory_mib * MIB, *peaks)


# These names are patterns over the names that the driver reports. They are tried before the profiles.
_VARIANTS = [
    GPUProfile("a[18]00.*40gb", "sm80", 40_960, 1555, 312, 300),
    GPUProfile("a800", "sm80", 81_920, 2039, 312, 200),
    GPUProfile("a10g", "sm86", 23_028, 600, 70),
    GPUProfile("a40", "sm86", 46_068, 696, 150),
    GPUProfile("rtx a6000", "sm86", 49_140, 768, 155),
    GPUProfile("rtx 3090", "sm86", 24_576, 936, 71),
    GPUProfile("l20", "sm89", 46_068, 864, 119),
    GPUProfile("l40", "sm89", 46_068, 864, 181),
    GPUProfile("rtx 6000 ada", "sm89", 49_140, 960, 364),
    GPUProfile("h[18]00 nvl", "sm90", 95_830, 3900, 835, 64),
    GPUProfile("h[18]00 pcie", "sm90", 81_559, 2000, 756, 64),
    GPUProfile("h800", "sm90", 81_559, 3350, 989, 200),
    GPUProfile("h20 3e", "sm90", 143_771, 4800, 148, 450),
]


def recommended_versions(architecture: str) -> Mapping[str, str]:
    """The library versions that `make serve` installs for a GPU architecture, and that `--gpu` assumes."""
    is_blackwell = architecture != CPU and int(architecture.removeprefix("sm")) >= 100
    return _BLACKWELL_VERSIONS if is_blackwell else _CUDA_VERSIONS


def card_named(name: str, profiles: Iterable[GPUProfile]) -> Device | None:
    """Look up a known card by the driver's name for it, such as `NVIDIA A100-SXM4-40GB`.

    Return None if it is unknown.
    """
    words = " ".join(re.findall(r"[a-z\d]+", name.lower()))
    if re.search(r"\b(laptop|mig|grid|ws)\b", words):  # These have less memory than the card they are named after.
        return None
    spaced = {each: re.sub(r"^rtx(pro)? ?", r"rtx ?\1 ?", each.name) for each in (*_VARIANTS, *profiles)}
    return next((device_of(each) for each, pattern in spaced.items() if re.search(rf"\b{pattern}\b", words)), None)
