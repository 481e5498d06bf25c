"""Builds, traces and rewrites a model. The planner and the engine both do so, and get the same graph."""

import json
from dataclasses import dataclass
from functools import lru_cache
from threading import Lock
from typing import Any

import torch

from core.api.models import Config
from core.models.fallback.graph import Node
from core.models.fallback.passes import run_passes
from core.models.fallback.tracing.skeleton import build_skeleton, contained, for_transformers, max_context
from core.models.fallback.tracing.trace import trace

_BUILDING = Lock()
"""transformers changes process-wide settings while it builds a model, and ranks may be threads."""


@dataclass(frozen=True, slots=True)
class Analysis:
    """A model as the fallback runs it."""

    skeleton: Any
    """transformers' model, without weights."""
    logits: Node
    head: Node
    max_context: int


def analyze(config: Config) -> Analysis:
    """Return the graph of the model that a config describes. Raises `UnsupportedError` if it cannot be served."""
    with _BUILDING:
        return _analyze(config.architecture, json.dumps(for_transformers(config.values), sort_keys=True))


@lru_cache(maxsize=1)  # A process that embeds the engine both plans and builds.
def _analyze(architecture: str, config: str) -> Analysis:
    with contained(), torch.inference_mode():
        skeleton = build_skeleton(architecture, json.loads(config, object_hook=_special_float))
        context = max_context(skeleton)
        logits = trace(skeleton, context)
        return Analysis(skeleton, logits, run_passes(logits, context), context)


def _special_float(fields: dict[str, Any]) -> Any:
    """Read an infinity as transformers saves it, since JSON has none."""
    return float(fields["__float__"]) if fields.keys() == {"__float__"} else fields
