"""Compares a plan with a saved one, for `--diff` and `--expect`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, get_args

import msgspec

from core.api import Kind
from core.planning.explain.record import SavedBinding, SavedPlan
from core.planning.problems import Edit, Problem
from core.planning.settings import flag, setting_infos
from core.planning.wording import layer_ranges, size

_HEAD = -1
"""The layer number that stands for sites outside the layers, such as the LM head."""
_ABSENT = "none"
_SPECULATION = "speculation"
_SPECULATIVE_SIZES = {
    "steps": "speculative_num_steps",
    "top_k": "speculative_eagle_topk",
    "draft_tokens": "speculative_num_draft_tokens",
}


@dataclass(frozen=True, slots=True)
class Change:
    """One difference between a saved plan and the current one."""

    subject: str
    before: str
    after: str
    of_stack: bool
    """Whether the change affects what runs (the stack), so that `--expect` refuses it.

    Other changes are to estimates, limits and versions, which differ from host to host.
    """
    undo: tuple[Edit, ...] = ()
    """Edits that might restore the saved value."""

    def __str__(self) -> str:
        return f"{self.subject}: {self.before} -> {self.after}"

    def as_problem(self, path: str) -> Problem:
        """Word the change as a refusal by `--expect`, whose file is `path`."""
        message = f"{self.subject}: --expect {path} has {self.before}, but this plan has {self.after}"
        return Problem(message, self.undo)


def changes_since(saved: SavedPlan, record: Mapping[str, Any]) -> list[Change]:
    """List the differences between a saved plan and `record`, the JSON of the current one.

    The subjects of changes appear in the JSON of `--diff`, where programs may match them, so they keep their spelling.
    """
    now = msgspec.convert({"ok": False, "bindings": []} | dict(record), SavedPlan)
    if not (saved.ok and now.ok):
        results = ["servable" if each.ok else "refused" for each in (saved, now)]
        return [Change("verdict", results[0], results[1], True)] if saved.ok != now.ok else []
    changes = [*_global_changes(saved, now), *_binding_changes(saved, now), *_informational_changes(saved, now)]
    return [each for each in changes if each.before != each.after]


def causes_among(changes: Sequence[Change]) -> list[Change]:
    """Return the changes that `--expect` reports as problems: those that affect the stack.

    If speculation was turned on or off, the sites that appear or vanish with it are omitted, as they are only effects.
    """
    one_sided = [each for each in changes if _ABSENT in (each.before, each.after)]
    is_switched = any(each.subject == _SPECULATION for each in one_sided)
    following = [each for each in one_sided if is_switched and each.subject != _SPECULATION]
    return [each for each in changes if each.of_stack and each not in following]


def _global_changes(old: SavedPlan, new: SavedPlan) -> Iterator[Change]:
    for subject, before, after, setting in [
        ("architecture", old.architecture, new.architecture, None),
        ("model code", old.model_impl, new.model_impl, None),
        ("device", old.device, new.device, None),
        ("dtype", old.dtype, new.dtype, "dtype"),
        ("context", old.context_length, new.context_length, "context_length"),
        ("KV dtype", old.kv.get("dtype"), new.kv["dtype"], "kv_cache_dtype"),
        ("KV layout", old.kv.get("layout"), new.kv["layout"], None),
        ("page size", old.kv.get("page_size"), new.kv["page_size"], "page_size"),
        ("TP size", old.layout.get("tp"), new.layout["tp"], "tp_size"),
        ("PP size", old.layout.get("pp", 1) if old.layout else None, new.layout["pp"], "pp_size"),
        ("EP size", old.layout.get("ep"), new.layout["ep"], "ep_size"),
        ("attention groups", old.layout.get("attention_dp"), new.layout["attention_dp"], "attn_dp_size"),
        ("replicas", old.layout.get("replicas"), new.layout["replicas"], "dp_size"),
        ("nodes", old.layout.get("nodes"), new.layout["nodes"], "nnodes"),
    ]:
        if before is not None:
            yield Change(subject, str(before), str(after), True, Edit.if_valid(setting, before) if setting else ())
    yield Change(_SPECULATION, _speculation(old), _speculation(new), True, _speculation_edits(old))
    if old.options is not None and new.options is not None:
        for name in sorted(old.options | new.options):
            before, after = (each.get(name, "its default") for each in (old.options, new.options))
            undo = () if name in setting_infos() else (Edit(name, old.options.get(name)),)
            yield Change(flag(name), before, after, True, undo)


def _speculation_edits(saved: SavedPlan) -> tuple[Edit, ...]:
    fields = saved.speculation or {}
    sizes = tuple(
        edit for key, name in _SPECULATIVE_SIZES.items() if key in fields for edit in Edit.if_valid(name, fields[key])
    )
    algorithms = Edit.if_valid("speculative_algorithm", fields.get("algorithm"))
    return tuple(replace(each, along=sizes) for each in algorithms)


def _speculation(plan: SavedPlan) -> str:
    fields = plan.speculation or {}
    sizes = (f"{key} {fields.get(key)}" for key in _SPECULATIVE_SIZES)
    return f"{fields.get('algorithm')} with {', '.join(sizes)}" if fields else _ABSENT


def _binding_changes(old: SavedPlan, new: SavedPlan) -> Iterator[Change]:
    """Compare the backends layer by layer, and merge the layers that changed in the same way."""
    before, after = _by_layer(old), _by_layer(new)
    # A plan that was saved before a kind of backend existed says nothing about it, so its sites are only noted.
    compared_kinds = {*get_args(Kind), *(each.kind for each in old.bindings)}
    folded: dict[tuple[str, str, str, str, str], tuple[list[int], list[Edit]]] = {}
    for role, kind, part, layer in before | after:
        was, now = (each.get((role, kind, part, layer), []) for each in (before, after))
        with_plugin = all(each.plugin for each in was)
        texts = (" and ".join(sorted({_backend(each, with_plugin) for each in side})) or _ABSENT for side in (was, now))
        layers, undo = folded.setdefault((role, kind, part, next(texts), next(texts)), ([], []))
        layers.append(layer)
        newcomers = sorted({each.backend for each in now} - {each.backend for each in was}) if was else []
        undo += [Edit("exclude_backend", (f"{kind}:{name}",)) for name in newcomers]
    for (role, kind, part, was_text, now_text), (layers, undo) in folded.items():
        places = [layer_ranges(set(layers) - {_HEAD}), "head" if _HEAD in layers and kind == "quant" else ""]
        place = " ".join([role, " and ".join(filter(None, places))]).strip()
        subject = f"{place}, {kind} ({part})" if part else f"{place}, {kind}"
        yield Change(subject, was_text, now_text, kind in compared_kinds, tuple(dict.fromkeys(undo)))


def _by_layer(plan: SavedPlan) -> dict[tuple[str, str, str, int], list[SavedBinding]]:
    """Index a plan's bindings by role, kind, phase or weight format, and layer.

    Two plans can then be compared however their layers were grouped, and however one backend's sites were split.
    """
    sites: dict[tuple[str, str, str, int], list[SavedBinding]] = {}
    for each in plan.bindings:
        for layer in each.layers + [_HEAD] * (each.head or not each.layers):
            sites.setdefault((each.role, each.kind, each.phase or each.weight_format or "", layer), []).append(each)
    return sites


def _backend(binding: SavedBinding, with_plugin: bool) -> str:
    rounding = "" if binding.activation_quant == "none" else f" on {binding.activation_quant} activations"
    return binding.backend + (f" from {binding.plugin}" if with_plugin else "") + rounding


def _informational_changes(old: SavedPlan, new: SavedPlan) -> Iterator[Change]:
    """Compare the estimates, limits and library versions, which are reported but never refused."""
    before, after = _figures(old), _figures(new)
    yield from (Change(subject, text, after[subject], False) for subject, text in before.items())
    if old.libraries is not None and new.libraries is not None:
        for name in sorted(old.libraries | new.libraries):
            yield Change(name, old.libraries.get(name, "unused"), new.libraries.get(name, "unused"), False)


def _figures(plan: SavedPlan) -> dict[str, str]:
    sizes = {name: plan.memory.get(name) for name in ("weights", "reserve")}
    figures = {
        "core": plan.core,
        **{name: size(count) for name, count in sizes.items() if isinstance(count, int)},
        "KV tokens": plan.kv.get("tokens"),
        "running requests": plan.max_running_requests,
        "prompt tokens in a step": plan.chunked_prefill_size,
        "largest CUDA graph": None if plan.graph_batch_sizes is None else max(plan.graph_batch_sizes, default=_ABSENT),
        "overlap": plan.overlap,
        "prefix cache": plan.prefix_cache,
        "deterministic": plan.deterministic,
    }
    return {
        name: f"{v:,}" if type(v) is int else str(v).lower() if type(v) is bool else str(v)
        for name, v in figures.items()
        if v is not None
    }
