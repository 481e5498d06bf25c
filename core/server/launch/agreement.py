"""What nodes must have in common, and the words for where they differ."""

from collections.abc import Iterator
from typing import Any

import msgspec

from core.plan import Plan

# Paths and free memory are each node's own, and rank 0 tells the rest its seed.
_OWN = {
    "node",
    "weights.source",
    "speculation.draft.weights.source",
    "memory.total",
    "kv.tokens",
    "kv.max_tokens",
    "seed",
}
_MOST_NAMED = 3


def terms(plan: Plan) -> dict[str, str]:
    """By path, with the parts that operators set ahead of those that follow from them."""
    fields = msgspec.to_builtins(plan)
    first = {name: fields.pop(name) for name in ("libraries", "layout", "device", "dtype", "context_length", "options")}
    return dict(_leaves(first | fields, ""))


def differences(ours: dict[str, str], theirs: dict[str, str], node: int) -> str | None:
    paths = [path for path in ours | theirs if ours.get(path) != theirs.get(path)]
    named = [
        f"{path} is {theirs.get(path, 'absent')} there and {ours.get(path, 'absent')} on node 0"
        for path in paths[:_MOST_NAMED]
    ]
    more = f", and {len(paths) - len(named)} more" if len(paths) > len(named) else ""
    return f"node {node} differs from node 0: {'; '.join(named)}{more}" if paths else None


def _leaves(value: Any, path: str) -> Iterator[tuple[str, str]]:
    if path in _OWN:
        return
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _leaves(inner, f"{path}.{key}" if path else key)
    elif isinstance(value, list | tuple) and any(isinstance(each, dict) for each in value):
        for index, inner in enumerate(value):
            yield from _leaves(inner, f"{path}[{index}]")
    else:
        yield path, msgspec.json.encode(value).decode()
