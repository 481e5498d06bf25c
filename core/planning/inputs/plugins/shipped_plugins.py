"""The optional plugins in this repository that a flag or a model may require, and the commands that install them.

The table lets a refusal name the right plugin even though that plugin is not installed.
"""

import json
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import metadata
from typing import Any
from urllib.parse import unquote, urlparse

from core.api.models import ModelDescription
from core.planning.inputs.plugins.registry import CORE_DISTRIBUTION, Registry
from core.planning.problems import Problem
from core.planning.wording import layer_ranges


@dataclass(frozen=True, slots=True)
class ShippedPlugin:
    """What one plugin under `plugins/` provides: backends, attention variants, algorithms, flags and models."""

    folder: str
    backends: tuple[str, ...]
    """The plugin's backends and their aliases, each as KIND:NAME."""
    has_cuda_extra: bool = True
    variants: tuple[str, ...] = ()
    algorithms: tuple[str, ...] = ()
    flags: tuple[str, ...] = ()
    architectures: tuple[str, ...] = ()
    quantizations: tuple[str, ...] = ()
    """The values of `quant_method` or `format` in the quantization configs that it reads."""

    @property
    def distribution(self) -> str:
        return f"core-{self.folder.replace('_', '-')}"


SHIPPED_PLUGINS = (
    ShippedPlugin(
        "attn_dsv4", ("attention:dsv4", "attention:dsv4_torch"), has_cuda_extra=False, variants=("compressed",)
    ),
    ShippedPlugin("attn_fa3", ("attention:fa3",)),
    ShippedPlugin(
        "attn_flashinfer",
        ("attention:flashinfer", "attention:trtllm_mha", "attention:trtllm_mla"),
        flags=("flashinfer_prefill_kernel",),
    ),
    ShippedPlugin(
        "attn_nsa",
        ("attention:nsa", "attention:dsa"),
        variants=("sparse_mla",),
        flags=("nsa_prefill_backend", "dsa_prefill_backend", "nsa_decode_backend", "dsa_decode_backend"),
    ),
    ShippedPlugin(
        "minimax_m3",
        ("attention:msa", "attention:msa_torch"),
        has_cuda_extra=False,
        variants=("block_sparse",),
        architectures=("MiniMaxM3SparseForConditionalGeneration",),
    ),
    ShippedPlugin("deep_gemm", ("quant:deep_gemm", "moe:deep_gemm")),
    ShippedPlugin("deepseek_v4", (), has_cuda_extra=False, architectures=("DeepseekV4ForCausalLM",)),
    ShippedPlugin("kv_nixl", ("transfer:nixl",), has_cuda_extra=False),
    ShippedPlugin("moe_cutlass", ("moe:cutlass", "moe:flashinfer_cutlass")),
    ShippedPlugin(
        "moe_flashinfer_trtllm", ("moe:flashinfer_trtllm", "moe:flashinfer_trtllm_routed", "moe:flashinfer_mxfp4")
    ),
    ShippedPlugin("quant_cutlass", ("quant:cutlass", "quant:flashinfer_cutlass", "quant:flashinfer_trtllm")),
    ShippedPlugin(
        "quant_int4", ("quant:triton_int4", "moe:triton_int4"), quantizations=("awq", "gptq", "pack-quantized")
    ),
    ShippedPlugin("spec_dflash", ("speculative:dflash",), has_cuda_extra=False, algorithms=("DFLASH",)),
    ShippedPlugin("spec_eagle", ("speculative:eagle",), has_cuda_extra=False, algorithms=("EAGLE", "EAGLE3", "NEXTN")),
)


def missing_kv_layout_problems(model: ModelDescription, registry: Registry) -> list[Problem]:
    """Return a problem for each of the model's attention variants that no installed KV layout can store.

    Without a layout, no attention need can be built, so negotiation cannot start.
    """
    held = {variant for layout in registry.layouts.values() for variant in layout.variants}

    def problem(variant: str) -> Problem:
        layers = layer_ranges(site.layer for site in model.attentions if site.variant == variant)
        advice = _install_hint(lambda each: variant in each.variants)
        return Problem(f"{layers}, attention: no installed plugin runs {variant}{advice}")

    return [problem(variant) for variant in sorted({site.variant for site in model.attentions} - held)]


def install_hint_for_algorithm(algorithm: str) -> str:
    return _install_hint(lambda each: algorithm in each.algorithms)


def install_hint_for_architecture(architecture: str) -> str:
    return _install_hint(lambda each: architecture in each.architectures)


def install_hint_for_backend(backend: str) -> str:
    return _install_hint(lambda each: backend in each.backends)


def install_hint_for_flag(name: str) -> str:
    return _install_hint(lambda each: name in each.flags)


def install_hint_for_quantization(quantization: Mapping[str, Any], registry: Registry) -> str:
    installed = {each.plugin for each in registry.backends}
    names = quantization.get("quant_method"), quantization.get("format")
    return _install_hint(
        lambda each: each.distribution not in installed and any(name in each.quantizations for name in names)
    )


def flags_of_absent_plugins(registry: Registry) -> list[str]:
    """List the flags of shipped plugins that are not installed, and of plugins that failed to load."""
    installed = {each.plugin for each in registry.backends}
    shipped = [name for each in SHIPPED_PLUGINS if each.distribution not in installed for name in each.flags]
    return list(dict.fromkeys([*shipped, *registry.skipped_flags]))


def _install_hint(brings_it: Callable[[ShippedPlugin], bool]) -> str:
    """Return the advice to install the first matching plugin, or "".

    It ends a message, so its command can be copied.
    """
    plugin = next(filter(brings_it, SHIPPED_PLUGINS), None)
    return f"; install {plugin.distribution} with\n{_install_command(plugin)}" if plugin else ""


def _install_command(plugin: ShippedPlugin) -> str:
    """Return a pip command that installs the plugin from where core itself came from, since neither is on an index."""
    try:
        origin = json.loads(metadata.distribution(CORE_DISTRIBUTION).read_text("direct_url.json") or "{}")
    except metadata.PackageNotFoundError:
        origin = {}
    folder, extra = f"plugins/{plugin.folder}", "[cuda]" if plugin.has_cuda_extra else ""
    if vcs := origin.get("vcs_info"):
        url = origin["url"].replace("file:///", "file://localhost/")  # Python 3.11's pip needs a host here.
        source = f"{plugin.distribution}{extra} @ {vcs['vcs']}+{url}@{vcs['commit_id']}#subdirectory={folder}"
    else:
        checkout = unquote(urlparse(origin["url"]).path) if "dir_info" in origin else "."
        source = f"{checkout}/{folder}{extra}"
    return shlex.join(["pip", "install", source])
