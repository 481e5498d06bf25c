"""CUTLASS GEMMs for FP8 and NVFP4 linear layers. This module is the declaration; it imports no kernel."""

from typing import Any

from core.api import (
    ANY,
    FP8_BLOCK,
    FP8_CHANNEL,
    FP8_TENSOR,
    FP8_TENSOR_STATIC,
    NVFP4,
    Library,
    MultipleOf,
    Offer,
    QuantBackend,
    Tool,
    hookimpl,
)

CORE_API_VERSION = 1

_BLACKWELL = {"sm100", "sm103", "sm120"}
_SHARED: dict[str, Any] = {"dtype": {"bfloat16", "float16"}, "bias": ANY, "graph": "device_lengths"}


@hookimpl
def core_quant_methods() -> list[QuantBackend]:
    by_block = Offer(
        device={"sm90", "sm100"},
        weight_format=FP8_BLOCK,
        rows=ANY,  # A partial last block is padded.
        columns=MultipleOf(128),
        activation_quant="fp8",
        **_SHARED,
    )
    by_row = Offer(
        device={"sm89", "sm90", *_BLACKWELL},
        weight_format={FP8_CHANNEL, FP8_TENSOR, FP8_TENSOR_STATIC},
        rows=MultipleOf(8),
        columns=MultipleOf(16),
        activation_quant="fp8",
        **_SHARED,
    )
    nvfp4 = Offer(
        device=_BLACKWELL,
        weight_format=NVFP4,
        rows=MultipleOf(32),
        columns=MultipleOf(32),
        activation_quant="nvfp4",
        **_SHARED,
    )
    return [
        QuantBackend(
            name="cutlass",
            priority=40,  # On sm90 the built-in kernels decode in half the time, and prefill in a third more.
            offers=[by_block, by_row],
            factory=f"{__name__}.fp8:make_kernel",
            requires=[Library("sglang-kernel", "==0.4.4")],
            has_run_on={"sm90"},
        ),
        QuantBackend(
            name="flashinfer_cutlass",
            priority=100,
            offers=[nvfp4],
            factory=f"{__name__}.nvfp4:NVFP4Linear",
            requires=[Library("flashinfer-python", ">=0.6.12,<0.6.14"), Tool("nvcc")],
            unbuilt_errors=["MissingJITCacheError"],
            workspace_bytes=32 * 2**20,
        ),
    ]
