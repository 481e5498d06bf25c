"""Declares the CUTLASS MoE backends, one on sgl_kernel and one on FlashInfer. This module imports no kernel."""

from typing import Any, get_args

from core.api import (
    ANY,
    FP8_BLOCK,
    FP8_TENSOR_STATIC,
    NVFP4,
    UNQUANTIZED,
    Between,
    Library,
    MoEBackend,
    MultipleOf,
    Offer,
    Routing,
    Tool,
    hookimpl,
)

CORE_API_VERSION = 2

GEMM_WORKSPACE_BYTES = 2**20
_BLACKWELL = {"sm100", "sm103", "sm120"}
_WITH_FP8 = {"sm89", "sm90", *_BLACKWELL}
_ROUTED: dict[str, Any] = {
    "routed": True,
    "routing": "softmax_renormalized",
    "groups": 1,
    "kept_groups": 1,
    "has_run_on": frozenset(),
}
"""The terms for a layer whose tokens arrive with their experts, as after an all-to-all dispatch."""


def _offer(weight_format: str, device: set[str], hidden: int, intermediate: int, **overrides: Any) -> Offer:
    """Return an offer for one weight format, whose sizes must be multiples of `hidden` and `intermediate`."""
    # Both backends use core's top-k routing, so they accept any routing configuration.
    defaults: dict[str, Any] = dict.fromkeys(["experts", "top_k", "groups", "kept_groups", "ep_size"], ANY)
    defaults |= {"routing": get_args(Routing), "dtype": {"bfloat16", "float16"}, "graph": "device_lengths"}
    defaults |= {"hidden": MultipleOf(hidden), "intermediate": MultipleOf(intermediate)}
    return Offer(weight_format=weight_format, device=device, **defaults | overrides)


def _grouped_offers(**routing: Any) -> list[Offer]:
    # One thread block sets up the GEMMs, with a thread for each expert.
    grouped: dict[str, Any] = {"experts": Between(1, 1024), "activation_quant": "fp8", **routing}
    return [
        _offer(FP8_BLOCK, {"sm90"}, 128, 128, **grouped),
        # Unmeasured. The library has kernels written for sm100, and the built-in tiles were chosen on sm90.
        _offer(FP8_BLOCK, {"sm100"}, 128, 128, **grouped, priority=60),
    ]


def _fused_offers(**routing: Any) -> list[Offer]:
    return [
        _offer(UNQUANTIZED, _WITH_FP8, 8, 8, **routing),
        _offer(FP8_TENSOR_STATIC, _WITH_FP8, 16, 16, activation_quant="fp8", **routing),
        _offer(FP8_BLOCK, {"sm90"}, 128, 128, dtype="bfloat16", activation_quant="fp8", **routing),
        # Rank above kernels that dequantize 4-bit weights and multiply in 16 bits.
        _offer(NVFP4, _BLACKWELL, 128, 64, activation_quant="nvfp4", priority=80, **routing),
    ]


@hookimpl
def core_moe_runners() -> list[MoEBackend]:
    return [
        MoEBackend(
            name="cutlass",
            updatable=True,
            priority=40,  # Below the built-in kernels, which are at least as fast at every size on sm90.
            offers=[*_grouped_offers(), *_grouped_offers(**_ROUTED)],
            factory=f"{__name__}.grouped:GroupedExperts",
            requires=[Library("sglang-kernel", ">=0.4.4,<0.4.11")],
            workspace_bytes=GEMM_WORKSPACE_BYTES,
            has_run_on={"sm90"},
            measured_on={"sm90"},
        ),
        MoEBackend(
            name="flashinfer_cutlass",
            updatable=True,
            priority=30,
            offers=[*_fused_offers(), *_fused_offers(**_ROUTED)],
            factory=f"{__name__}.fused:FusedExperts",
            requires=[Library("flashinfer-python", ">=0.6.12,<0.7.9"), Tool("nvcc")],
            unbuilt_errors=["MissingJITCacheError"],
            auto_requires=[Library("flashinfer-jit-cache")],  # Without it, the first call compiles for over an hour.
        ),
    ]
