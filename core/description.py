"""A model as pure data: every site that needs a backend, and every tensor that must be on disk."""

from typing import Any

from msgspec import Struct


class Part(Struct, frozen=True):
    """One on-disk module of a joined linear layer."""

    name: str
    rows: int


class LinearSite(Struct, frozen=True, kw_only=True):
    name: str
    layer: int | None
    parts: tuple[Part, ...]
    """Stacked along the rows, in this order."""
    columns: int
    bias: bool = False

    @property
    def rows(self) -> int:
        return sum(part.rows for part in self.parts)


class AttentionSite(Struct, frozen=True, kw_only=True):
    name: str
    layer: int
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    window: int


class ModelDescription(Struct, frozen=True, kw_only=True):
    architecture: str
    factory: str
    """`module:attribute` of the torch model, called with `(config, builder)`."""
    config: dict[str, Any]
    layers: int
    hidden_size: int
    vocab_size: int
    max_context: int
    linears: tuple[LinearSite, ...]
    attentions: tuple[AttentionSite, ...]
    tensors: dict[str, tuple[int, ...]]
    """The shapes of embeddings, norms and whatever else no backend holds."""
    unused_suffixes: tuple[str, ...]
    """Of tensors that some exporters write and that no forward pass reads."""
