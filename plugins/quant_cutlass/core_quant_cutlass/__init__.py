"""Declares the CUTLASS GEMM backends for FP8 and NVFP4 linear layers. This module imports no kernel."""

from functools import partial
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


def _fp8_offers(block_devices: set[str], row_devices: set[str], priority: int | None = None) -> list[Offer]:
    """Return the offers for block-wise FP8 on `block_devices`, and per-channel or per-tensor FP8 on `row_devices`."""
    by_block = partial(
        Offer,
        device=block_devices,
        weight_format=FP8_BLOCK,
        columns=MultipleOf(128),
        activation_quant="fp8",
        priority=priority,
        # Later releases drop `fp8_blockwise_scaled_mm`. This one needs torch 2.11, but does not declare that.
        requires=[Library("sglang-kernel", "==0.4.4"), Library("torch", "==2.11.*")],
        **_SHARED,
    )
    by_row = Offer(
        device=row_devices,
        weight_format={FP8_CHANNEL, FP8_TENSOR, FP8_TENSOR_STATIC},
        rows=MultipleOf(8),
        columns=MultipleOf(16),
        activation_quant="fp8",
        priority=priority,
        packing="stored",
        **_SHARED,
    )
    # A partial last block is padded, which copies the weights.
    return [by_block(rows=MultipleOf(128), packing="stored"), by_block(rows=ANY), by_row]


@hookimpl
def core_quant_methods() -> list[QuantBackend]:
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
            priority=40,  # On sm90 the built-in kernels take half the time in decode, and a third longer in prefill.
            offers=[
                *_fp8_offers({"sm90"}, {"sm89", "sm90"}),
                # Unmeasured. The library has kernels written for Blackwell, and the built-in tiles were chosen on sm90.
                *_fp8_offers({"sm100"}, _BLACKWELL, priority=60),
            ],
            factory=f"{__name__}.fp8:make_kernel",
            requires=[Library("sglang-kernel", ">=0.4.4,<0.4.11")],
            has_run_on={"sm90"},
            measured_on={"sm90"},
        ),
        QuantBackend(
            name="flashinfer_cutlass",
            priority=100,
            offers=[nvfp4],
            factory=f"{__name__}.nvfp4:NVFP4Linear",
            requires=[Library("flashinfer-python", ">=0.6.12,<0.7.9"), Tool("nvcc")],
            unbuilt_errors=["MissingJITCacheError"],
            workspace_bytes=32 * 2**20,
        ),
    ]
