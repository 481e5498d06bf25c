"""The JSON record of a plan: what `--json` prints, and the part of it that `--diff` and `--expect` read back.

This is a stored format. Within a schema version, fields may be added, but none may be removed or change its meaning.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import asdict

from core.api import AttentionNeed, dtype_bytes
from core.errors import UsageError
from core.plan import ALL_TOKENS, LoRAPlan, Plan
from core.planning.explain.capacity import decode_bytes, full_length_requests
from core.planning.inputs.files import read_text
from core.planning.inputs.machine.hardware import Device
from core.planning.inputs.model.adapters import short_names
from core.planning.solve.backends.selections import BackendSelection
from core.utils.version import __version__

SCHEMA = 1
_SPECULATION = ("algorithm", "draft_kind", "steps", "top_k", "draft_tokens")
_SITE = ("role", "kind", "phase", "weight_format", "activation_quant", "backend", "plugin")


class SavedBinding(Struct):
    """One entry of a saved plan's `bindings`: the backend that was chosen for some layers."""

    role: str
    kind: str
    backend: str
    layers: list[int]
    phase: str | None = None
    weight_format: str | None = None
    activation_quant: str = "none"
    plugin: str | None = None
    head: bool = False


class SavedPlan(Struct):
    """The fields of a saved plan that are compared. Unknown fields are ignored, and missing ones are not compared."""

    ok: bool
    bindings: list[SavedBinding]
    core: str | None = None
    architecture: str | None = None
    model_impl: str | None = None
    device: str | None = None
    dtype: str | None = None
    context_length: int | None = None
    max_running_requests: int | None = None
    chunked_prefill_size: int | None = None
    graph_batch_sizes: list[int] | None = None
    overlap: bool | None = None
    prefix_cache: bool | None = None
    deterministic: bool | None = None
    kv: dict[str, Any] = {}
    layout: dict[str, Any] = {}
    memory: dict[str, Any] = {}
    speculation: dict[str, Any] | None = None
    options: dict[str, str] | None = None
    libraries: dict[str, str] | None = None


def read_saved(path: str, flag: str) -> SavedPlan:
    """Read a file written by `core plan --json`. Errors name `flag`, the flag that gave the path."""
    text = read_text(path, flag)
    fault = f"{flag} {path} is not the output of `core plan --json`"
    try:
        content = json.loads(text)
        if not isinstance(content, dict) or not isinstance(schema := content.get("schema"), int):
            raise ValueError("it has no schema")
        if schema == SCHEMA:
            return msgspec.convert(content, SavedPlan)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{fault}: {error if text.strip() else 'it is empty'}") from error
    raise UsageError(f"{flag} {path} has schema {schema}, and core {__version__} reads schema {SCHEMA}")


def record_of(
    plan: Plan, device: Device, selections: Sequence[BackendSelection], options: Mapping[str, str]
) -> dict[str, Any]:
    """Return the JSON fields that describe a plan. `options` holds the chosen backends' non-default flags."""
    kv, memory, read = plan.kv, plan.memory, 0 if plan.model.pooling else decode_bytes(plan)
    return {
        "core": __version__,
        "architecture": plan.model.architecture,
        "model_impl": plan.model.fallback or "native",
        "device": plan.device,
        "dtype": plan.dtype,
        "context_length": plan.context_length,
        "layout": asdict(plan.layout),
        "stages": [
            {
                "layers": [stage.start, stage.stop - 1],
                "weights": stage.weights,
                "kv": stage.kv.size(kv.tokens),
                "state": stage.kv.state_bytes,
                "reserve": stage.reserve,
            }
            for stage in plan.stages
        ],
        "kv": {
            "dtype": kv.dtype,
            "layout": kv.layout,
            "page_size": kv.page_size,
            "tokens": kv.tokens,
            "bytes_per_token": kv.bytes_per_token,
            "sliding": kv.sliding
            and {
                "window": kv.sliding.window,
                "tokens": kv.sliding_tokens(kv.tokens),
                "bytes_per_token": kv.sliding.bytes_per_token,
            },
            "state": kv.state and asdict(kv.state),
            "host": kv.host
            and {
                "tokens": kv.host.pages * kv.page_size,
                "sliding_tokens": kv.host.swa_pages * kv.page_size,
                "state_slots": kv.host.state_slots,
                "bytes": kv.host.size,
                "write_policy": "write_back" if kv.host.write_back else "write_through",
            },
        },
        "memory": {
            "total": memory.total,
            "weights": memory.weights,
            "draft_weights": plan.draft.weights.size if plan.draft else 0,
            "lora": plan.lora.size if plan.lora else 0,
            "kv": kv.size(kv.tokens),
            "state": kv.state_bytes,
            "reserve": memory.reserve,
        },
        "full_length_requests": full_length_requests(plan),
        "decode_floor": {"bytes": read, "seconds": read / device.bandwidth if device.bandwidth else None},
        "max_running_requests": plan.max_sequences,
        "chunked_prefill_size": plan.chunk_size,
        "graph_batch_sizes": list(plan.graph_batch_sizes),
        "prefill_graphs": plan.prefill_graphs,
        "overlap": plan.overlap,
        "prefix_cache": plan.prefix_cache,
        "deterministic": plan.deterministic,
        "speculation": plan.speculation and {key: getattr(plan.speculation.need, key) for key in _SPECULATION},
        "lora": plan.lora
        and {
            "slots": plan.lora.slots,
            "rank": plan.lora.rank,
            "target_modules": sorted(short_names(plan.lora.targeted)),
            "adapters": [each.name for each in plan.lora.adapters],
            "host_bytes": _adapter_bytes(plan.lora, plan.dtype),
        },
        "pooling": msgspec.to_builtins(plan.model.pooling),
        "disaggregation": plan.disaggregation
        and {"mode": plan.disaggregation.mode, "transfer_backend": plan.disaggregation.backend},
        "options": dict(options),
        "libraries": plan.libraries,
        "bindings": _folded_bindings(plan, selections),
    }


def _adapter_bytes(lora: LoRAPlan, dtype: str) -> int:
    """Return the host memory that the plan's adapters take, before sharding."""
    modules = (each for adapter in lora.adapters for each in adapter.modules.items())
    return sum(module.rank * sum(lora.shapes[name]) for name, module in modules) * dtype_bytes(dtype)


def _folded_bindings(plan: Plan, selections: Sequence[BackendSelection]) -> list[dict[str, Any]]:
    """Return the JSON entries for a plan's bindings, merging those that differ only in their shapes."""
    fitting = {(each.group.role, each.group.need): each.fitting for each in selections}
    models = {"target": plan.model, "draft": plan.draft.model if plan.draft else plan.model}
    outside = {role: {site.name for site in model.linears if site.layer is None} for role, model in models.items()}
    folded: dict[tuple[Any, ...], dict[str, Any]] = {}
    spans: dict[tuple[Any, ...], list[tuple[int, int]]] = {}
    for binding in plan.bindings:
        site = {name: getattr(binding, name) for name in _SITE}
        site["window"] = (binding.need.window or None) if isinstance(binding.need, AttentionNeed) else None
        fits = sorted(fitting[binding.role, binding.need], key=lambda name: name != binding.backend)
        entry = folded.setdefault(key := tuple(site.values()), site | {"layers": [], "head": False, "candidates": fits})
        spans.setdefault(key, []).append(binding.tokens)
        entry["layers"] = sorted({*entry["layers"], *binding.layers})
        entry["head"] |= not outside[binding.role].isdisjoint(binding.sites)
        entry["candidates"] = [name for name in entry["candidates"] if name in fits]
    return [entry | {"tokens": _span(spans[key])} for key, entry in folded.items()]


def _span(ranges: Sequence[tuple[int, int]]) -> list[int | None] | None:
    """Return the fewest and the most tokens of any of the ranges, as JSON. None stands for no limit."""
    low, high = min(low for low, _ in ranges), max(high for _, high in ranges)
    return None if (low, high) == ALL_TOKENS else [low, None if high == ALL_TOKENS[1] else high]
