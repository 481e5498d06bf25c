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
    "weight_format": set(VARIANTS),
    "graph": "device_lengths",
}
_WIDTH = MultipleOf(32)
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
    offers = [Offer(**_SHARED, rows=MultipleOf(PER_WORD), columns=_WIDTH, bias=ANY)]
    backend = QuantBackend(**_BACKEND, offers=offers, factory=f"{__name__}.layers:make_linear")
    return [backend, *map(_weight_format, VARIANTS.values())]


@hookimpl
def core_moe_runners() -> list[MoEBackend]:
    counts: dict[str, Any] = dict.fromkeys(["experts", "top_k", "groups", "kept_groups", "ep_size", "routed"], ANY)
    shapes: dict[str, Any] = {"hidden": _WIDTH, "intermediate": _WIDTH, "routing": get_args(Routing)}
    offers = [Offer(**_SHARED, **counts, **shapes)]
    return [MoEBackend(**_BACKEND, offers=offers, factory=f"{__name__}.layers:make_moe")]
