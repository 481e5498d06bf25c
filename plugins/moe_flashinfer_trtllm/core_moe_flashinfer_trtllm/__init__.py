"""Declares the backends for FlashInfer's TensorRT-LLM MoE kernels on Blackwell. This module imports no kernel."""

from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from core.api import (
    ANY,
    FP8_BLOCK,
    FP8_TENSOR_STATIC,
    MXFP4,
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

CORE_API_VERSION = 2

# The most experts, and the largest top-k, that each router is compiled for.
_ROUTERS = {"softmax": (256, 8), "softmax_renormalized": (2048, 32), "sigmoid_biased": (1024, 32)}
_CUBINS = Library("flashinfer-cubin", same_version_as="flashinfer-python", index_url="https://flashinfer.ai/whl")
_FORMATS: dict[str, tuple[ActivationQuant, int, int]] = {
    UNQUANTIZED: ("none", 128, 128),
    FP8_BLOCK: ("fp8", 128, 128),
    FP8_TENSOR_STATIC: ("fp8", 128, 64),  # Gate and up features are interleaved, and together fill tiles of 128.
    NVFP4: ("nvfp4", 256, 64),
    MXFP4: ("fp8", 32, 32),  # Padded to whole tiles.
}
"""For each weight format, what activations are quantized to, and the multiples that hidden and intermediate must be."""
MX_HIDDEN_TILE, MX_INTERMEDIATE_TILE = 256, 128
_MX_PADDING = (2 * MX_INTERMEDIATE_TILE, MX_HIDDEN_TILE), (MX_HIDDEN_TILE, MX_INTERMEDIATE_TILE)
_SWIGLU: dict[str, Any] = {"activation": {"silu", "swiglu_oai"}, "swiglu_limit": ANY}
_WITH_CLAMPS = Library("flashinfer-python", ">=0.6.18.post1,<0.7.9")
"""The releases in which the BF16 and block-FP8 functions are known to take SwiGLU's alpha, beta and limit."""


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


def _routed_limits(need: MoENeed) -> Iterator[str]:
    """Yield each reason why the library cannot take tokens that are routed for `need`. It sorts them in a router."""
    yield from _limits(replace(need, routing="softmax_renormalized", groups=1, kept_groups=1))


def _offer(weight_format: str, **traits: Any) -> Offer:
    """Return an offer for one weight format. By default, the library does the routing and the activation is SwiGLU."""
    activation_quant, hidden, intermediate = _FORMATS[weight_format]
    defaults: dict[str, Any] = {"groups": Between(1, 8), "kept_groups": Between(1, 4), "check": _limits}
    return Offer(
        device={"sm100", "sm103"},  # The launcher also accepts sm120, but there are cubins only for these.
        dtype="bfloat16",
        weight_format=weight_format,
        routing=traits.pop("routing", set(_ROUTERS)),
        hidden=MultipleOf(hidden),
        intermediate=MultipleOf(intermediate),
        experts=MultipleOf(4) if weight_format == FP8_BLOCK else ANY,
        top_k=ANY,
        ep_size=ANY,
        graph="device_lengths",
        activation_quant=activation_quant,
        padding=_MX_PADDING if weight_format == MXFP4 else (),
        **defaults | traits,
    )


def _routed_offers(**routing: Any) -> Iterator[Offer]:
    """Yield the offers of the functions that take routed tokens, with the traits that say who routes them."""
    for weight_format in (UNQUANTIZED, FP8_BLOCK):
        yield _offer(weight_format, check=_routed_limits, **routing)
        yield _offer(weight_format, check=_routed_limits, requires=[_WITH_CLAMPS], **_SWIGLU, **routing)
    yield _offer(NVFP4, check=_routed_limits, **_SWIGLU, **routing)
    yield _offer(MXFP4, check=_routed_limits, bias=ANY, **_SWIGLU, **routing)


@hookimpl
def core_moe_runners() -> list[MoEBackend]:
    shared: dict[str, Any] = {
        "requires": [Library("flashinfer-python", ">=0.6.12,<0.7.9"), _CUBINS, Tool("nvcc")],
        "unbuilt_errors": ["MissingJITCacheError"],
    }
    return [
        MoEBackend(
            name="flashinfer_trtllm",
            priority=100,
            offers=[_offer(each) for each in (UNQUANTIZED, FP8_BLOCK, FP8_TENSOR_STATIC, NVFP4)],
            factory=f"{__name__}.kernels:make_kernel",
            defects=DEFECTS,
            **shared,
        ),
        MoEBackend(
            name="flashinfer_mxfp4",
            priority=100,
            offers=[_offer(MXFP4, bias=ANY, routed=ANY, **_SWIGLU)],
            factory=f"{__name__}.kernels:make_kernel",
            defects=DEFECTS,
            **shared,
        ),
        MoEBackend(
            name="flashinfer_trtllm_routed",
            priority=90,
            offers=[
                *_routed_offers(routed=True, routing="softmax_renormalized", groups=1, kept_groups=1),
                # Where core would route, these wait for a pin: `auto` prefers the fused call, then other backends.
                *_routed_offers(groups=ANY, kept_groups=ANY, priority=10),
            ],
            factory=f"{__name__}.kernels:RoutedExperts",
            defects=[each for each in DEFECTS if "routing" not in each.traits],
            **shared,
        ),
    ]
