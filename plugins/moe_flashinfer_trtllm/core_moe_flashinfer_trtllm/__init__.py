"""Declares the backend for FlashInfer's TensorRT-LLM MoE kernels on Blackwell. This module imports no kernel."""

from collections.abc import Iterator

from core.api import (
    ANY,
    FP8_BLOCK,
    FP8_TENSOR_STATIC,
    NVFP4,
    UNQUANTIZED,
    ActivationQuant,
    Between,
    Library,
    MoEBackend,
    MoENeed,
    MultipleOf,
    Offer,
    Tool,
    hookimpl,
)
from core_moe_flashinfer_trtllm.defects import DEFECTS

CORE_API_VERSION = 1

# The most experts, and the largest top-k, that each router is compiled for.
_ROUTERS = {"softmax": (256, 8), "softmax_renormalized": (2048, 32), "sigmoid_biased": (1024, 32)}
_CUBINS = Library("flashinfer-cubin", same_version_as="flashinfer-python", index_url="https://flashinfer.ai/whl")


def _limits(need: MoENeed) -> Iterator[str]:
    """Yield each reason why the library's fused routing cannot serve `need`."""
    most_experts, most_chosen = _ROUTERS[need.routing]
    if need.groups > 1:
        most_chosen = 8
        if need.routing != "sigmoid_biased":
            yield f"has no expert groups with {need.routing} routing"
        if need.experts % need.groups or need.experts // need.groups not in Between(2, 32):
            yield f"takes equal groups of 2 to 32 experts, not {need.experts} experts in {need.groups} groups"
    if need.weight_format == FP8_BLOCK:
        # This format's launcher is stricter than the routers behind it.
        if need.routing == "sigmoid_biased":
            most_chosen = min(most_chosen, 8 if need.experts <= 384 else 22)
        most_chosen = min(most_chosen, need.kept_groups * need.experts // need.groups - 1)
    if need.experts > most_experts:
        yield f"takes at most {most_experts} experts with {need.routing} routing, not {need.experts}"
    if need.top_k > most_chosen:
        yield f"chooses at most {most_chosen} of these {need.experts} experts for a token, not {need.top_k}"


def _offer(weight_format: str, activation_quant: ActivationQuant, hidden: int, intermediate: int) -> Offer:
    """Return an offer for one weight format, whose sizes must be multiples of `hidden` and `intermediate`."""
    return Offer(
        device={"sm100", "sm103"},  # The launcher also accepts sm120, but there are cubins only for these.
        dtype="bfloat16",
        weight_format=weight_format,
        routing=set(_ROUTERS),
        hidden=MultipleOf(hidden),
        intermediate=MultipleOf(intermediate),
        experts=MultipleOf(4) if weight_format == FP8_BLOCK else ANY,
        top_k=ANY,
        groups=Between(1, 8),
        kept_groups=Between(1, 4),
        ep_size=ANY,
        check=_limits,
        graph="device_lengths",
        activation_quant=activation_quant,
    )


@hookimpl
def core_moe_runners() -> list[MoEBackend]:
    return [
        MoEBackend(
            name="flashinfer_trtllm",
            priority=100,
            offers=[
                _offer(UNQUANTIZED, "none", hidden=128, intermediate=128),
                _offer(FP8_BLOCK, "fp8", hidden=128, intermediate=128),
                # Gate and up features are interleaved, and together fill tiles of 128.
                _offer(FP8_TENSOR_STATIC, "fp8", hidden=128, intermediate=64),
                _offer(NVFP4, "nvfp4", hidden=256, intermediate=64),
            ],
            factory=f"{__name__}.kernels:make_kernel",
            requires=[Library("flashinfer-python", ">=0.6.12,<0.7.9"), _CUBINS, Tool("nvcc")],
            unbuilt_errors=["MissingJITCacheError"],
            defects=DEFECTS,
        )
    ]
