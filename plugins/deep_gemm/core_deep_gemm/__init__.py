"""Declares the `deep_gemm` backends for block-FP8 linear layers and experts. This module imports no kernel."""

from typing import Any, get_args

from core.api import ANY, FP8_BLOCK, Library, MoEBackend, MultipleOf, Offer, QuantBackend, Routing, Tool, hookimpl

CORE_API_VERSION = 2

_BACKEND: dict[str, Any] = {
    "name": "deep_gemm",
    "updatable": True,
    "priority": 25,  # It runs only where it is pinned, or was timed faster.
    # The library is linked against this torch, but does not declare that.
    "requires": [Library("sgl-deep-gemm", "==0.1.4"), Library("torch", "==2.11.*"), Tool("nvcc")],
    "has_run_on": {"sm90"},
}
_OFFER: dict[str, Any] = {
    "device": "sm90",  # On Blackwell the library takes only scales that are powers of two.
    "dtype": "bfloat16",
    "weight_format": FP8_BLOCK,
    "graph": "device_lengths",
    "activation_quant": "fp8",
    "packing": "stored",
}


@hookimpl
def core_quant_methods() -> list[QuantBackend]:
    offer = Offer(**_OFFER, rows=MultipleOf(64), columns=MultipleOf(128), bias=ANY, takes="fp8_column_major")
    return [QuantBackend(**_BACKEND, offers=[offer], factory=f"{__name__}.linear:DeepGemmLinear")]


@hookimpl
def core_moe_runners() -> list[MoEBackend]:
    counts: dict[str, Any] = dict.fromkeys(["experts", "top_k", "groups", "kept_groups", "ep_size", "routed"], ANY)
    offer = Offer(
        **_OFFER,
        **counts,
        hidden=MultipleOf(128),
        intermediate=MultipleOf(128),
        routing=get_args(Routing),
        activation={"silu", "gelu_tanh", "swiglu_oai"},
        swiglu_limit=ANY,
    )
    return [MoEBackend(**_BACKEND, offers=[offer], factory=f"{__name__}.moe:DeepGemmMoE")]
