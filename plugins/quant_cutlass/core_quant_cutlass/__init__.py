"""Declares the FP8 and NVFP4 GEMM backends of sgl_kernel and FlashInfer. This module imports no kernel."""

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
_FLASHINFER = Library("flashinfer-python", ">=0.6.12,<0.7.9")
_CUBINS = Library("flashinfer-cubin", same_version_as="flashinfer-python", index_url="https://flashinfer.ai/whl")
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
    # Unmeasured, so behind `cutlass` and `triton`: `--fp8-gemm-backend` chooses these.
    groupwise: dict[str, Any] = _SHARED | {
        "weight_format": FP8_BLOCK,
        "rows": ANY,  # A partial last block is padded.
        "columns": MultipleOf(128),
        "activation_quant": "fp8",
        "priority": 30,
    }
    # These kernels unroll two groups of input features, and write only bfloat16.
    trtllm: dict[str, Any] = groupwise | {"columns": MultipleOf(256), "dtype": "bfloat16"}
    flashinfer: dict[str, Any] = {"unbuilt_errors": ["MissingJITCacheError"], "workspace_bytes": 32 * 2**20}
    return [
        QuantBackend(
            name="cutlass",
            updatable=True,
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
            offers=[nvfp4, Offer(device=_BLACKWELL, updatable=True, **groupwise)],
            factory=f"{__name__}.factory:make_flashinfer_kernel",
            requires=[_FLASHINFER, Tool("nvcc")],
            **flashinfer,
        ),
        QuantBackend(
            name="flashinfer_trtllm",
            updatable=True,
            priority=30,
            offers=[Offer(device={"sm100", "sm103"}, **trtllm)],
            factory=f"{__name__}.groupwise:TrtllmGroupwise",
            requires=[_FLASHINFER, _CUBINS, Tool("nvcc")],
            **flashinfer,
        ),
    ]
