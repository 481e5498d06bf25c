from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from core.api import AttentionBatch, KVCache, Phase


@dataclass(frozen=True, slots=True)
class Span:
    """The consecutive tokens of a step that belong to one phase."""

    phase: Phase
    tokens: slice
    sequences: AttentionBatch


@dataclass(frozen=True, slots=True)
class Batch:
    """One step's flat run of tokens: those being decoded first, then prompt chunks."""

    positions: Tensor
    slots: Tensor
    """Where in the cache each token's key and value go."""
    spans: Sequence[Span]
    caches: Mapping[str, KVCache]
    """By attention site."""


class LanguageModel(Protocol):
    def hidden_states(self, tokens: Tensor, batch: Batch) -> Tensor: ...

    def logits(self, hidden_states: Tensor) -> Tensor: ...
