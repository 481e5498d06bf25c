"""Declares the Triton linear and MoE backends, which use a tiled GEMM kernel, or a GEMV kernel for very few tokens."""

from typing import Any, get_args

from core.api import (
    ANY,
    FP8_BLOCK,
    FP8_CHANNEL,
    FP8_TENSOR,
    FP8_TENSOR_STATIC,
    GPUS,
    GPUS_WITHOUT_FP8,
    MXFP4,
    MXFP8,
    NVFP4,
    NVFP4_A16,
    UNQUANTIZED,
    Library,
    MoEBackend,
    MoENeed,
    MultipleOf,
    Offer,
    QuantBackend,
    Routing,
    hookimpl,
)

FP8_FORMATS = {FP8_BLOCK, FP8_CHANNEL, FP8_TENSOR, FP8_TENSOR_STATIC}
MX_FORMATS = {MXFP4, MXFP8}
MX_CHUNK = 64

_HALVES = {"float16", "bfloat16"}
_AS_STORED: list[dict[str, Any]] = [
    {"device": GPUS, "dtype": {*_HALVES, "float32"}, "weight_format": UNQUANTIZED},
    {"device": GPUS - GPUS_WITHOUT_FP8, "dtype": _HALVES, "weight_format": FP8_FORMATS, "activation_quant": "fp8"},
    {"device": GPUS_WITHOUT_FP8, "dtype": _HALVES, "weight_format": FP8_FORMATS},
    {"device": GPUS, "dtype": _HALVES, "weight_format": {NVFP4, NVFP4_A16}},
]
_FORMATS: list[dict[str, Any]] = [
    *(each | {"packing": "stored"} for each in _AS_STORED),
    {"device": GPUS, "dtype": _HALVES, "weight_format": MX_FORMATS},
]
_FORMATS += [each | {"batch_invariant": True} for each in _FORMATS]
_BACKEND: dict[str, Any] = {
    "name": "triton",
    "priority": 50,
    "updatable": True,
    "requires": [Library("triton", ">=3.6")],
    "has_run_on": {"sm90"},
    "measured_on": {"sm90"},
}


def _width(offered: dict[str, Any]) -> MultipleOf:
    """Return the widths for an entry of `_FORMATS`: whole MX blocks, or rows that are aligned for vectorized loads."""
    return MultipleOf(32 if offered["weight_format"] == MX_FORMATS else 16)


def _padding(offered: dict[str, Any], matrices: int) -> tuple[tuple[int, int], ...]:
    """Return the padding for an entry of `_FORMATS`. MX weights are repacked in square chunks."""
    return ((MX_CHUNK, MX_CHUNK),) * matrices if offered["weight_format"] == MX_FORMATS else ()


@hookimpl
def core_quant_methods() -> list[QuantBackend]:
    offers = [
        Offer(
            **each,
            rows=ANY,
            columns=_width(each),
            padding=_padding(each, 1),
            bias=ANY,
            graph="device_lengths",
            takes="fp8_row_major" if each.get("activation_quant") == "fp8" else "plain",
        )
        for each in _FORMATS
    ]
    return [QuantBackend(**_BACKEND, offers=offers, factory=f"{__name__}.layers:make_linear")]


def _require_whole_blocks(need: MoENeed) -> list[str]:
    if need.weight_format == FP8_BLOCK and need.gated and need.intermediate % 128:
        return [f"cannot run intermediate {need.intermediate} (with {FP8_BLOCK} it takes multiples of 128)"]
    return []


@hookimpl
def core_moe_runners() -> list[MoEBackend]:
    counts: dict[str, Any] = dict.fromkeys(["experts", "top_k", "groups", "kept_groups", "ep_size", "routed"], ANY)
    offers = [
        Offer(
            **each,
            **counts,
            hidden=_width(each),
            intermediate=_width(each),
            padding=_padding(each, 2),
            routing=get_args(Routing),
            activation={"silu", "relu2", "gelu_tanh", "swiglu_oai"},
            swiglu_limit=ANY,
            bias=ANY,
            gated=ANY,
            check=_require_whole_blocks,
            graph="device_lengths",
        )
        for each in _FORMATS
    ]
    return [MoEBackend(**_BACKEND, offers=offers, factory=f"{__name__}.layers:make_moe")]
