"""A verdict, for people and for programs."""

import shlex
import textwrap
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Any

from msgspec.structs import asdict, replace

from core.api import SpeculativeNeed
from core.plan import Layout, Plan
from core.planning.settings import Settings, to_arguments
from core.planning.verdict import Verdict
from core.planning.wording import layer_ranges, size

SCHEMA = 1
_SPECULATION = ("algorithm", "draft_kind", "steps", "top_k", "draft_tokens")


def to_json(verdict: Verdict) -> dict[str, Any]:
    report: dict[str, Any] = {"schema": SCHEMA, "ok": verdict.plan is not None}
    if plan := verdict.plan:
        report |= {
            "architecture": plan.model.architecture,
            "device": plan.device,
            "dtype": plan.dtype,
            "context_length": plan.context_length,
            "layout": asdict(plan.layout),
            "kv": {
                "dtype": plan.kv.dtype,
                "layout": plan.kv.layout,
                "page_size": plan.kv.page_size,
                "tokens": plan.kv.tokens,
                "bytes_per_token": plan.kv.bytes_per_token,
            },
            "memory": {"total": plan.memory.total, "weights": plan.memory.weights, "reserve": plan.memory.reserve},
            "max_running_requests": plan.max_sequences,
            "chunked_prefill_size": plan.chunk_size,
            "graph_batch_sizes": list(plan.graph_batch_sizes),
            "overlap": plan.overlap,
            "prefix_cache": plan.prefix_cache,
            "speculation": plan.speculation and {key: getattr(plan.speculation.need, key) for key in _SPECULATION},
        }
    return report | {
        "bindings": _folded_bindings(plan) if plan else [],
        "problems": [{"message": problem.message} for problem in verdict.problems],
        "fixes": [{"summary": fix.summary, "args": to_arguments(fix.settings)} for fix in verdict.fixes],
        "notes": list(verdict.notes),
    }


def to_text(verdict: Verdict) -> str:
    title = f"{verdict.settings.model_path} on {verdict.device}"
    if verdict.plan:
        sections = [f"Servable: {title}", "\n".join(_plan_lines(verdict.plan))]
    else:
        sections = [f"Refused: {title}", "\n".join(_bullet(problem.message) for problem in verdict.problems)]
    sections += [f"Fix: {fix.summary}\n  {command(fix.settings)}" for fix in verdict.fixes]
    if verdict.notes:
        sections.append("\n".join(["Notes", *map(_bullet, verdict.notes)]))
    return "\n\n".join(sections)


def command(settings: Settings) -> str:
    """The command that serves these settings, on the host that they describe."""
    return shlex.join(["core", "serve", *to_arguments(replace(settings, gpu=None, assume=()))])


def table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  " + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()


def _bullet(text: str) -> str:
    return "  - " + textwrap.indent(text, "      ").lstrip()


def _folded_bindings(plan: Plan) -> list[dict[str, Any]]:
    """One entry for all the bindings that differ only in their shapes."""
    keys = ("role", "kind", "phase", "weight_format", "activation_quant", "backend", "plugin")
    layers: dict[tuple[Any, ...], set[int]] = {}
    for binding in plan.bindings:
        layers.setdefault(attrgetter(*keys)(binding), set()).update(binding.layers)
    return [dict(zip(keys, group, strict=True), layers=sorted(members)) for group, members in layers.items()]


def _plan_lines(plan: Plan) -> Iterator[str]:
    yield from table(
        [
            (
                each["role"],
                each["kind"],
                each["phase"] or each["weight_format"] or "worker",
                layer_ranges(each["layers"]) or ("head" if each["weight_format"] else ""),
                each["backend"],
                f"from {each['plugin']}",
                "" if each["activation_quant"] == "none" else f"{each['activation_quant']} activations",
            )
            for each in _folded_bindings(plan)
        ]
    )
    kv, memory = plan.kv, plan.memory
    steps = [f"{plan.max_sequences} requests", f"{plan.chunk_size:,} prompt tokens"]
    steps += [f"CUDA graphs up to {plan.graph_batch_sizes[-1]}"] if plan.graph_batch_sizes else []
    steps += ["overlapped"] if plan.overlap else []
    uses = f"weights {size(memory.weights)}, KV {size(kv.tokens * kv.bytes_per_token)}"
    yield ""
    yield from table(
        [
            ("model", f"{plan.model.architecture} in {plan.dtype}, context {plan.context_length:,}"),
            *([("ranks", _ranks(plan.layout))] if plan.layout.ranks > 1 else []),
            ("KV cache", f"{kv.tokens:,} tokens in {kv.dtype}, pages of {kv.page_size}"),
            ("memory", f"{uses}, reserve {size(memory.reserve)}, of {size(memory.total)}"),
            ("a step", ", ".join(steps)),
            *([("guesses", _guesses(plan.speculation.need))] if plan.speculation else []),
        ]
    )


def _ranks(layout: Layout) -> str:
    counts = {"TP": layout.tp, "EP": layout.ep, "attention DP": layout.attention_dp, "replicas": layout.replicas}
    shown = ", ".join(f"{name} {count}" for name, count in (counts | {"nodes": layout.nodes}).items() if count > 1)
    return f"{layout.ranks} ({shown}); the figures below are each rank's"


def _guesses(need: SpeculativeNeed) -> str:
    shape = "a chain" if need.top_k == 1 else f"a tree of top {need.top_k}"
    return f"{need.algorithm}, {need.draft_tokens - 1} in {shape}, up to {need.depth - 1} ahead"
