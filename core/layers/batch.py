"""The `Batch` that a model's layers are given for one forward pass, and the interfaces of models."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from core.api import AttentionBatch, Phase


@dataclass(frozen=True, slots=True)
class Span:
    """The consecutive tokens of a step that belong to one phase."""

    phase: Phase
    tokens: slice
    sequences: AttentionBatch


Attend = Callable[..., None]
"""Runs attention for one `Span`. It takes the span, then the span's slice of the output and of each input.

It must hold no activations of its own, because piecewise CUDA graphs keep it and call it again in later steps.
"""


@dataclass(frozen=True, slots=True)
class Replacements:
    """The vision and audio encoders' outputs, which replace the embeddings of the step's tokens at `indices`."""

    indices: Tensor
    embeddings: Tensor


@dataclass(frozen=True, slots=True)
class Batch:
    """The metadata of one forward pass, whose tokens lie end to end: decode tokens first, then prompt chunks."""

    positions: Tensor
    slots: Tensor
    """The KV cache slot to which each token's key and value go."""
    spans: Sequence[Span]
    caches: Mapping[str, Any]
    """The KV cache of each attention site, of the type that the site's attention variant takes."""
    dp_max_tokens: int = 0
    """The most tokens that any DP-attention group has in this pass; 0 if all have equally many."""
    sliding: "Batch | None" = None
    """The same tokens with the SWA layers' slots, page table and caches, if those layers have their own KV pool."""
    replacements: Replacements | None = None
    interrupt: Callable[[Attend, Sequence[Tensor]], None] | None = None
    """Set while a piecewise CUDA graph is captured. It takes each attention call, to run it between the pieces."""

    def holding(self, site: str) -> "Batch":
        """Return the batch whose KV group holds a site's cache: `sliding`, or this one."""
        return self.sliding if self.sliding and site in self.sliding.caches else self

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


class LanguageModel(Protocol):
    """What the runner needs of a target model."""

    def __call__(self, tokens: Tensor, batch: Batch, aux_hidden_state_layers: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Run the model. Returns the final hidden states, and the auxiliary hidden states that a draft model reads.

        The latter are the inputs of the listed layers, concatenated, or the final hidden states if none is listed.
        """

    def logits(self, hidden_states: Tensor) -> Tensor:
        """Apply the LM head to final hidden states."""


class DraftNetwork(Protocol):
    """A draft model's network. Its methods are like those of `DraftModel`, but take one flat run of tokens."""

    def project(self, hidden_states: Tensor) -> Tensor: ...

    def __call__(self, tokens: Tensor, hidden_states: Tensor, batch: Batch) -> Tensor: ...

    def logits(self, hidden_states: Tensor) -> Tensor: ...

    def target_tokens(self, tokens: Tensor) -> Tensor: ...
