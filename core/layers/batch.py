"""The `Batch` that a model's layers are given for one forward pass."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from core.api import AttentionBatch, Phase, QKTransform, RecurrentBatch
from core.api.models import Replacements


@dataclass(frozen=True, slots=True)
class Span:
    """The consecutive tokens of a step that belong to one phase."""

    phase: Phase
    tokens: slice
    sequences: AttentionBatch
    recurrent: RecurrentBatch[Tensor] | None = None
    """The same sequences as the recurrent layers see them, if the model has any."""
    full_page_table: Tensor | None = None
    """In the SWA group, the first cache group's page table, for a layer that has a cache in each."""


@dataclass(frozen=True, slots=True)
class StepRope:
    """A RoPE table for one forward pass, whose tokens have angles that no row of the model's own table holds."""

    cos_sin: Tensor
    rows: Tensor
    """Each token's row of `cos_sin`, which takes the place of its position."""


Attend = Callable[..., None]
"""Runs attention for one `Span`. It takes the span, then the span's slice of the output and of each input.

It must hold no activations of its own, because piecewise CUDA graphs keep it and call it again in later steps.
"""


@dataclass(frozen=True, slots=True)
class Batch:
    """The metadata of one forward pass, whose tokens lie end to end: decode tokens first, then prompt chunks."""

    positions: Tensor
    slots: Tensor
    """The KV cache slot to which each token's key and value go."""
    spans: Sequence[Span]
    caches: Mapping[str, Any]
    """This cache group's KV cache or `RecurrentState` of each site, of the type that the site's layer takes."""
    dp_max_tokens: int = 0
    """The most tokens that any DP-attention group has in this pass; 0 if all have equally many."""
    others: Sequence["Batch"] = ()
    """The same tokens with the slots, page table and caches of each further cache group."""
    replacements: Replacements | None = None
    interrupt: Callable[[Attend, Sequence[Tensor]], None] | None = None
    """Set while a piecewise CUDA graph is captured. It takes each attention call, to run it between the pieces."""
    kept: dict[str, Tensor] = field(default_factory=dict)
    """The activations that an attention layer leaves for later layers of this pass, such as an indexer's picks."""
    rope: StepRope | None = None
    """Set if the pass holds an image's tokens under M-RoPE."""
    token_types: Tensor | None = None

    @property
    def groups(self) -> tuple["Batch", ...]:
        """The batch of every cache group, starting with this one."""
        return (self, *self.others)

    def rotation(self, transform: QKTransform) -> tuple[Tensor, QKTransform]:
        """Return the positions and the transform with which a GQA layer is to rotate this pass's tokens."""
        if self.rope is None:
            return self.positions, transform
        return self.rope.rows, replace(transform, cos_sin=self.rope.cos_sin)

    def holding(self, site: str) -> "Batch":
        """Return the batch of the cache group that holds a site's cache."""
        for other in self.others:
            if site in other.caches:
                return other
        return self

    def attend(self, attend: Attend, shape: Sequence[int], *inputs: Tensor) -> Tensor:
        """Run `attend` on every span, and return the output as `[tokens, features]`. `shape` is one token's output."""
        # No span covers a graph's padding. Unless zeroed, garbage there would reach MoE routers and the null page.
        out = (inputs[0].new_zeros if self.interrupt else inputs[0].new_empty)((inputs[0].shape[0], *shape))
        (self.interrupt or self.for_each_span)(attend, (out, *inputs))
        return out.flatten(1)

    def for_each_span(self, attend: Attend, tensors: Sequence[Tensor]) -> None:
        """Call `attend` once for each span, with that span's slice of every tensor."""
        for span in self.spans:
            attend(span, *[each[span.tokens] for each in tensors])
