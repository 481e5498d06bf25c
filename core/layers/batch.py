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
"""Takes a `Span`, its rows of the output, and its rows of each input. It must hold no activations of its own."""


@dataclass(frozen=True, slots=True)
class Replacements:
    """What towers made of images and audio, in place of the embeddings of some of a step's tokens."""

    indices: Tensor
    embeddings: Tensor


@dataclass(frozen=True, slots=True)
class Batch:
    """One step's flat run of tokens: those being decoded first, then prompt chunks."""

    positions: Tensor
    slots: Tensor
    """Where in the cache each token's key and value go."""
    spans: Sequence[Span]
    caches: Mapping[str, Any]
    """By attention site, each of the kind that its variant takes."""
    dp_max_tokens: int = 0
    """The most that any attention group has in this pass; 0 if all have equally many."""
    sliding: "Batch | None" = None
    """The same tokens with the slots, page table and caches of the sliding layers, if those are a group apart."""
    replacements: Replacements | None = None
    interrupt: Callable[[Attend, Sequence[Tensor]], None] | None = None
    """While a graph is captured in pieces, this takes each attention, to run it between them later."""

    def holding(self, site: str) -> "Batch":
        return self.sliding if self.sliding and site in self.sliding.caches else self

    def attend(self, attend: Attend, shape: Sequence[int], *inputs: Tensor) -> Tensor:
        """`shape` is that of one token's result, which comes back flat."""
        # No span covers a graph's padding, and whatever lay in its rows would reach routers and the null page.
        out = (inputs[0].new_zeros if self.interrupt else inputs[0].new_empty)((inputs[0].shape[0], *shape))
        (self.interrupt or self.for_each_span)(attend, (out, *inputs))
        return out.flatten(1)

    def for_each_span(self, attend: Attend, tensors: Sequence[Tensor]) -> None:
        for span in self.spans:
            attend(span, *[each[span.tokens] for each in tensors])


class LanguageModel(Protocol):
    def __call__(self, tokens: Tensor, batch: Batch, aux_hidden_state_layers: Sequence[int]) -> tuple[Tensor, Tensor]:
        """The final hidden states, and the features that a draft with these `aux_hidden_state_layers` reads."""

    def logits(self, hidden_states: Tensor) -> Tensor: ...


class DraftNetwork(Protocol):
    """As `DraftModel`, over one flat run of tokens."""

    def project(self, hidden_states: Tensor) -> Tensor: ...

    def __call__(self, tokens: Tensor, hidden_states: Tensor, batch: Batch) -> Tensor: ...

    def logits(self, hidden_states: Tensor) -> Tensor: ...

    def target_tokens(self, tokens: Tensor) -> Tensor: ...
