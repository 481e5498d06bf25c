"""Declares 4-bit AWQ, GPTQ and compressed-tensors weight formats, and Triton W4A16 kernels. It imports no kernel."""

from typing import Any, get_args

from core.api import ANY, GPUS, Library, MoEBackend, MultipleOf, Offer, QuantBackend, Routing, WeightFormat, hookimpl
from core_quant_int4.recognition import explain, stored_variant
from core_quant_int4.variants import COMPRESSED_TENSORS, PER_WORD, VARIANTS, Variant

CORE_API_VERSION = 2

_BACKEND: dict[str, Any] = {
    "name": "triton_int4",
    "priority": 50,
    "updatable": True,
    "requires": [Library("triton", ">=3.6")],
    "has_run_on": {"sm90"},
}
_SHARED: dict[str, Any] = {
    "device": GPUS,
    "dtype": {"float16", "bfloat16"},
    "graph": "device_lengths",
}
_WIDTH = MultipleOf(32)
_COMPRESSED = {name for name, each in VARIANTS.items() if each.method == COMPRESSED_TENSORS}
# The compressed-tensors formats have an offer of their own, because they have never run on a GPU.
_FORMATS: list[dict[str, Any]] = [
    {"weight_format": set(VARIANTS) - _COMPRESSED},
    {"weight_format": _COMPRESSED, "has_run_on": set()},
]
# Without act-order, g_idx just numbers the groups in order. AutoGPTQ writes a zero bias for layers with none.
_IGNORED = {"gptq": ["g_idx", "bias"], COMPRESSED_TENSORS: ["weight_shape"]}


def _weight_format(variant: Variant) -> WeightFormat:
    method, codec = variant.method, f"{__name__}.codecs:{variant.name}"
    return WeightFormat(
        name=variant.name,
        match=lambda quantization, module: stored_variant(quantization, module) == variant,
        explain=explain,
        tensors=variant.tensors,
        dequantize=f"{codec}.dequantize",
        quantize=f"{codec}.quantize",
        ignored_suffixes=_IGNORED.get(method, []),
        scattered_columns=variant.act_order,
        spellings={method} if method == COMPRESSED_TENSORS else {method, f"{method}_marlin", "moe_wna16"},
    )


@hookimpl
def core_quant_methods() -> list[QuantBackend | WeightFormat]:
    offers = [Offer(**_SHARED, **each, rows=MultipleOf(PER_WORD), columns=_WIDTH, bias=ANY) for each in _FORMATS]
    backend = QuantBackend(**_BACKEND, offers=offers, factory=f"{__name__}.layers:make_linear")
    return [backend, *map(_weight_format, VARIANTS.values())]


@hookimpl
def core_moe_runners() -> list[MoEBackend]:
    counts: dict[str, Any] = dict.fromkeys(["experts", "top_k", "groups", "kept_groups", "ep_size", "routed"], ANY)
    shapes: dict[str, Any] = {"hidden": _WIDTH, "intermediate": _WIDTH, "routing": get_args(Routing)}
    offers = [Offer(**_SHARED, **each, **counts, **shapes) for each in _FORMATS]
    return [MoEBackend(**_BACKEND, offers=offers, factory=f"{__name__}.layers:make_moe")]
