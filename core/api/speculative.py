"""The interface of speculative workers. A worker owns the algorithm; core owns models, pages and graphs.

Every method is fixed-shape tensor code that never waits for the device, so that a whole cycle can be
captured. `rows` names the requests of a batch, as in `AttentionBatch`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from core.api.context import BuildContext
from core.api.needs import SpeculativeNeed

if TYPE_CHECKING:
    import torch
    from torch import Tensor


class ModelHandle(Protocol):
    def extend(self, rows: Tensor, tokens: Tensor, offset: int, features: Tensor | None) -> Tensor:
        """Run `[requests, width]` tokens, starting `offset` past each request's length; return features."""

    def logits(self, features: Tensor) -> Tensor: ...


class SpeculativeHandles(Protocol):
    @property
    def target(self) -> ModelHandle: ...

    @property
    def draft(self) -> ModelHandle | None:
        """None for an algorithm without a draft model."""

    def probabilities(self, rows: Tensor, logits: Tensor) -> Tensor:
        """The distributions that the sampler would draw from, under each request's own settings."""

    def move_kv(self, rows: Tensor, sources: Tensor, destinations: Tensor) -> None:
        """Copy cached positions within each request, to close the gaps that a tree's dead branches leave."""

    def request_buffer(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """A device tensor with a leading axis that `rows` indexes, for state kept between steps."""


@dataclass(frozen=True, slots=True)
class Draft:
    tokens: Tensor
    """`[requests, draft_tokens]`; the first is the token that the target sampled last."""
    parents: Tensor | None
    """For a tree, the index of each token's parent; None for a chain."""


class SpeculativeWorker(ABC):
    def __init__(self, need: SpeculativeNeed, context: BuildContext) -> None:
        self.need = need
        self.context = context

    @abstractmethod
    def after_prefill(
        self, handles: SpeculativeHandles, rows: Tensor, query_starts: Tensor, tokens: Tensor, features: Tensor
    ) -> None:
        """See a prefill chunk: the target's features, each with the token that follows it."""

    @abstractmethod
    def propose(self, handles: SpeculativeHandles, rows: Tensor) -> Draft: ...

    @abstractmethod
    def accept(
        self, handles: SpeculativeHandles, rows: Tensor, draft: Draft, features: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Given the target's features for the draft, return `tokens[requests, width]` and how many count."""
