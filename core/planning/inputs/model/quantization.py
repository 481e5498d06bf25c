"""Finds a checkpoint's quantization config, and the features in it that no weight format can provide."""

from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any

from core.api import compressed_tensors_scheme
from core.api.models import Config

_FUSED_LOCATIONS = ("weight_input", "weight_output")
"""Where a compressed-tensors transform is multiplied into the saved weights, and so needs nothing at run time."""


def read_quantization(config: Config, exported: Mapping[str, Any]) -> dict[str, Any]:
    """Return the quantization config, which is empty if the weights are not quantized.

    It is `quantization_config`, at the top of the model's config or in its `text_config`, on top of the `exported` one
    from a separate file. DeepSeek-V4 states its experts' format outside it, as `expert_dtype`, which is added.
    """
    text = config.values.get("text_config")
    nested = Config(text if isinstance(text, dict) else {}, "config.json: text_config.")
    own = config.get("quantization_config", dict[str, Any]) or nested.get("quantization_config", dict[str, Any], {})
    quantization = {**exported, **own}
    if quantization and (expert_dtype := config.get("expert_dtype", str)):
        quantization["expert_dtype"] = expert_dtype
    # An export may have calibrated only the KV cache, or only have rotated the weights.
    if quantization.get("quant_method") == "compressed-tensors" and not quantization.get("config_groups"):
        return quantization if any(unsupported_features(quantization)) else {}
    return {} if quantization.get("quant_algo", "") is None else quantization


def named_modules(quantization: Mapping[str, Any]) -> Container[str]:
    """Return the modules that a config quantizes by name, as ModelOpt's mixed precision does even with an LM head."""
    named: dict[str, Any] = Config(quantization, "quantization_config.").get("quantized_layers", dict[str, Any], {})
    return named


def unread_schemes(quantization: Mapping[str, Any], modules: Iterable[str]) -> Iterator[str]:
    """Yield a reason if a compressed-tensors config quantizes any of `modules`, which no weight format has matched."""
    for module in modules:
        if scheme := compressed_tensors_scheme(quantization, module):
            fields = ", ".join(f"{key} {scheme['weights'].get(key)}" for key in ("type", "num_bits", "strategy"))
            yield f"no installed weight format reads {module} ({scheme['format']}, {fields})"
            return


def unsupported_features(quantization: Mapping[str, Any]) -> Iterator[str]:
    """Yield a reason for each part of a compressed-tensors config that is unsupported and cannot be ignored."""
    config = Config(quantization, "quantization_config.")
    schemes = config.section("transform_config").section("config_groups")
    for name in schemes.values:
        steps = schemes.section(name).get("apply", list[dict[str, Any]], [])
        if any(step.get("location") not in _FUSED_LOCATIONS for step in steps):
            yield f"its transform_config rotates activations at run time (group {name}), which is not supported"
            break
    if (packing := config.section("sparsity_config").get("format", str, "dense")) != "dense":
        yield f"its sparsity_config stores the weights as {packing}, and only dense weights are supported"
