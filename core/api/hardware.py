"""The declaration of a kind of GPU, for which `core plan --gpu` can then plan from any machine."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class GPUProfile:
    """The declaration of a kind of GPU. Return it from the `core_gpu_profiles` hook.

    Core runs on a GPU that has no profile. A profile lets it plan for one that is not in this host.
    """

    name: str
    """The value of `--gpu`, in lower-case letters and digits. A card whose name has this word is taken to be one."""
    architecture: str
    """The compute capability, written like the `device` trait, such as `sm90`."""
    memory_mib: int
    """The total memory that `nvidia-smi` reports, in MiB."""
    bandwidth_gb_s: int
    """The vendor's peak memory bandwidth in GB/s, from which a plan's report estimates the decode speed."""
    bf16_tflops: int = 0
    """The vendor's peak TFLOP/s for dense BF16 matrices. Without it, `--workload` cannot estimate this GPU."""
    link_gb_s: int = 32
    """The GB/s that a GPU can send to the others in its node, over NVLink or PCIe. The default is PCIe 4.0's."""
