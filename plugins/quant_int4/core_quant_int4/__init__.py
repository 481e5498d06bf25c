"""Declares the 4-bit AWQ and GPTQ weight formats, and Triton W4A16 kernels for them. This module imports no kernel."""

from typing import Any, get_args

from core.api import ANY, GPUS, Library, MoEBackend, MultipleOf, Offer, QuantBackend, Routing, WeightFormat, hookimpl
from core_quant_int4.recognition import explain, stored_variant
from core_quant_int4.variants import PER_WORD, VARIANTS, Variant

CORE_API_VERSION = 1

_BACKEND: dict[str, Any] = {
    "name": "triton_int4",
    "priority": 50,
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


def _weight_format(variant: Variant) -> WeightFormat:
    method, codec = variant.packing.removesuffix("_v2"), f"{__name__}.codecs:{variant.name}"
    return WeightFormat(
        name=variant.name,
        match=lambda quantization, module: stored_variant(quantization, module) == variant,
        explain=explain,
        tensors=variant.tensors,
        dequantize=f"{codec}.dequantize",
        quantize=f"{codec}.quantize",
        # Without act-order, g_idx just numbers the groups in order. AutoGPTQ writes a zero bias for layers with none.
        ignored_suffixes=["g_idx", "bias"] if method == "gptq" else [],
        scattered_columns=variant.act_order,
        spellings={method, f"{method}_marlin", "moe_wna16"},
    )


@hookimpl
def core_quant_methods() -> list[QuantBackend | WeightFormat]:
    offer = Offer(**_SHARED, rows=MultipleOf(PER_WORD), columns=_WIDTH, bias=ANY)
    backend = QuantBackend(**_BACKEND, offers=[offer], factory=f"{__name__}.layers:make_linear")
    return [backend, *map(_weight_format, VARIANTS.values())]


@hookimpl
def core_moe_runners() -> list[MoEBackend]:
    counts: dict[str, Any] = dict.fromkeys(["experts", "top_k", "groups", "kept_groups", "ep_size"], ANY)
    offer = Offer(**_SHARED, **counts, hidden=_WIDTH, intermediate=_WIDTH, routing=get_args(Routing))
    return [MoEBackend(**_BACKEND, offers=[offer], factory=f"{__name__}.layers:make_moe")]
