"""The two tables in a servable plan's report: the backend of each site, and the memory and limits that result."""

from collections.abc import Iterator, Mapping
from itertools import accumulate, pairwise
from typing import Any

from core.api.models import Pooling
from core.plan import Layout, Plan, SpeculationPlan, StatePlan
from core.planning.inputs.machine.hardware import Device
from core.planning.settings import flag
from core.planning.wording import counted, layer_ranges, ranges, size, table, token_range

_BAR_CELLS = 60


def binding_table(record: Mapping[str, Any]) -> Iterator[str]:
    """Yield the lines of the table that shows which backend runs each site."""
    rows: dict[tuple[str, ...], list[str]] = {}
    for each in record["bindings"]:
        layers = ", ".join(filter(None, [ranges(each["layers"]), "head" if each["head"] else ""]))
        rounding = "" if each["activation_quant"] == "none" else each["activation_quant"]
        detail = f"window {each['window']}" if each["window"] else each["weight_format"] or ""
        steps = token_range(*each["tokens"]) if each["tokens"] else ""
        choice = each["backend"], each["plugin"], rounding, ", ".join(each["candidates"][1:])
        rows.setdefault((each["role"], each["kind"], detail, steps, layers, *choice), []).append(each["phase"])
    phases = {(each["role"], each["phase"]) for each in record["bindings"] if each["phase"]}
    cells = []
    for (role, kind, detail, steps, *rest), covered in rows.items():
        every_phase = all(phase in covered for owner, phase in phases if owner == role)
        site = " ".join(filter(None, [kind, *([] if every_phase else covered), detail]))
        cells.append((role, f"{site}, {steps}" if steps else site, *rest))
    return table(cells, ["role", "site", "layers", "backend", "plugin", "inputs", "also fits"])


def fact_table(plan: Plan, record: Mapping[str, Any], device: Device) -> Iterator[str]:
    """Yield the lines of the table that shows the model, parallel sizes, memory, KV cache and limits."""
    kv, floor = plan.kv, record["decode_floor"]
    pool = f"{kv.tokens:,} tokens in {kv.dtype}, pages of {kv.page_size}"
    if kv.sliding:
        pool += f"; {kv.sliding_tokens(kv.tokens):,} for layers with a window of {kv.sliding.window}"
    steps = [f"up to {counted(plan.max_sequences, 'request')} and {plan.chunk_size:,} prompt tokens"]
    steps += [f"CUDA graphs up to {plan.graph_batch_sizes[-1]}"] if plan.graph_batch_sizes else []
    steps += ["overlapped"] if plan.overlap else []
    bar, legend = _memory(record["memory"])
    reading = f"to read {size(floor['bytes'])} of weights at {device.bandwidth / 1e12:.2g} TB/s"
    fallback = f", through the {plan.model.fallback} fallback" if plan.model.fallback else ""
    facts = [
        ("model", f"{plan.model.architecture} in {plan.dtype}{fallback}"),
        ("options", " ".join(f"{flag(name)} {value}" for name, value in record["options"].items())),
        ("output", _pooling(plan.model.pooling, plan.model.hidden_size) if plan.model.pooling else ""),
        ("drafting", _speculation(plan.speculation) if plan.speculation else ""),
        ("LoRA", _lora(record["lora"]) if record["lora"] else ""),
        ("role", f"{role.mode} worker, moving KV by {role.backend}" if (role := plan.disaggregation) else ""),
        ("ranks", _ranks(plan.layout) if plan.layout.ranks > 1 else ""),
        *(("" if index else "stages", _stage(stage)) for index, stage in enumerate(record["stages"])),
        ("memory", bar),
        ("", legend),
        ("KV cache", pool),
        ("state", _state(kv.state, plan.max_sequences) if kv.state else ""),
        ("host tier", _host_tier(record["kv"]["host"]) if kv.host else ""),
        ("a step", ", ".join(steps)),
        ("context", f"{plan.context_length:,} tokens; {_capacity(plan, record['full_length_requests'])}"),
        ("decoding", f"at least {floor['seconds'] * 1000:.2f} ms a step, {reading}" if floor["seconds"] else ""),
    ]
    return table([fact for fact in facts if fact[1]])


def _memory(memory: Mapping[str, int]) -> tuple[str, str]:
    """Return a bar that shows how the device's memory is used, and its legend."""
    draft = memory["draft_weights"]
    parts = {
        "# weights": memory["weights"] - draft - memory["lora"],
        "+ draft": draft,
        "~ LoRA": memory["lora"],
        "= KV": memory["kv"],
        "* state": memory["state"],
        ": reserve": memory["reserve"],
    }
    parts = {label: count for label, count in parts.items() if count}
    ends = [0, *(round(_BAR_CELLS * used / memory["total"]) for used in accumulate(parts.values()))]
    cells = [max(end - start, 1) for start, end in pairwise(ends)]  # The smallest part still shows.
    cells[cells.index(max(cells))] -= max(sum(cells) - _BAR_CELLS, 0)
    bar = "".join(label[0] * count for label, count in zip(parts, cells, strict=True))
    legend = "   ".join(f"{label} {size(count)}" for label, count in parts.items())
    return f"[{bar:{_BAR_CELLS}}] {size(memory['total'])}", legend


def _lora(lora: Mapping[str, Any]) -> str:
    slots = f"{counted(lora['slots'], 'slot')} of rank {lora['rank']} for {', '.join(lora['target_modules'])}"
    loaded = f"; {counted(len(lora['adapters']), 'adapter')} in {size(lora['host_bytes'])} of host memory"
    return slots + loaded * bool(lora["adapters"])


def _pooling(pooling: Pooling, hidden_size: int) -> str:
    if pooling.scores:
        return f"a score for each query and document{', through a sigmoid' * pooling.sigmoid}"
    size, modes = hidden_size * len(pooling.modes), " and ".join(pooling.modes)
    return f"embeddings of {size:,} dimensions, by {modes} pooling{', normalized' * pooling.normalize}"


def _state(state: StatePlan, sequences: int) -> str:
    pool = f"{counted(state.slots, 'slot')} of {size(state.bytes_per_slot)}, for up to {counted(sequences, 'request')}"
    return (
        f"{pool}; snapshots take the others, every {state.track_interval} tokens of a reply"
        if state.track_interval
        else pool
    )


def _host_tier(host: Mapping[str, Any]) -> str:
    held = [f"{host['tokens']:,} tokens"]
    held += [f"{host['sliding_tokens']:,} for windows"] if host["sliding_tokens"] else []
    held += [counted(host["state_slots"], "snapshot")] if host["state_slots"] else []
    return f"{size(host['bytes'])} of host memory, {host['write_policy']}: {', '.join(held)}"


def _capacity(plan: Plan, requests: int) -> str:
    pools = plan.layout.attention_dp * plan.layout.replicas
    spread = f", {requests // pools:,} in each of {pools} pools" if pools > 1 else ""
    return f"{counted(requests, 'full-length request')} fit{'s' * (requests == 1)} at once{spread}"


def _ranks(layout: Layout) -> str:
    counts = {"TP": layout.tp, "PP": layout.pp, "EP": layout.ep, "attention DP": layout.attention_dp}
    counts |= {"replicas": layout.replicas, "nodes": layout.nodes}
    shown = ", ".join(f"{name} {count}" for name, count in counts.items() if count > 1)
    return f"{shown}; memory, cache and step are each rank's{', in the fullest stage' * (layout.pp > 1)}"


def _stage(stage: Mapping[str, Any]) -> str:
    first, last = stage["layers"]
    parts = {"weights": stage["weights"], "KV": stage["kv"], "state": stage["state"], "reserve": stage["reserve"]}
    held = ", ".join(f"{name} {size(count)}" for name, count in parts.items() if count)
    return f"{layer_ranges(range(first, last + 1))}: {held}"


def _speculation(speculation: SpeculationPlan) -> str:
    need, adaptive = speculation.need, ", or fewer when that is faster" if speculation.adaptive else ""
    shape = "a chain" if need.top_k == 1 else f"a tree of top {need.top_k}"
    drafted = counted(need.draft_tokens - 1, "draft token")
    return f"{need.algorithm}, {drafted} in {shape}, up to {need.depth - 1} ahead{adaptive}"
