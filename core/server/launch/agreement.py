"""Checks that all nodes made the same plan, and describes where they differ."""

import re
from collections.abc import Iterator
from typing import Any

import msgspec

from core.plan import Plan

# Plan fields that may differ between nodes: paths and free memory are local, and rank 0 broadcasts its seed.
_NODE_LOCAL = {
    "node",
    "weights.source",
    "speculation.draft.weights.source",
    "lora.adapters.source",
    "lora.adapters.path",
    "memory.total",
    "kv.tokens",
    "kv.max_tokens",
    "seed",
    "disaggregation.host",
}
_MAX_NAMED = 3


def shared_plan_fields(plan: Plan) -> dict[str, str]:
    """Flatten the plan fields that must match on every node into a map from dotted path to JSON value.

    Fields that operators set come before those derived from them, so that a mismatch report starts with the cause.
    """
    fields = msgspec.to_builtins(plan)
    first = {name: fields.pop(name) for name in ("libraries", "layout", "device", "dtype", "context_length", "options")}
    return dict(_leaves(first | fields, ""))


def differences(ours: dict[str, str], theirs: dict[str, str], node: int) -> str | None:
    """Describe the first few differences between node 0's plan fields and another node's, or return None."""
    paths = [path for path in ours | theirs if ours.get(path) != theirs.get(path)]
    named = [
        f"{path} is {theirs.get(path, 'absent')} there and {ours.get(path, 'absent')} on node 0"
        for path in paths[:_MAX_NAMED]
    ]
    more = f", and {len(paths) - len(named)} more" if len(paths) > len(named) else ""
    return f"node {node} differs from node 0: {'; '.join(named)}{more}" if paths else None


def _leaves(value: Any, path: str) -> Iterator[tuple[str, str]]:
    if re.sub(r"\[\d+]", "", path) in _NODE_LOCAL:
        return
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _leaves(inner, f"{path}.{key}" if path else key)
    elif isinstance(value, list | tuple) and any(isinstance(each, dict) for each in value):
        for index, inner in enumerate(value):
            yield from _leaves(inner, f"{path}[{index}]")
    else:
        yield path, msgspec.json.encode(value).decode()
