"""The interface of speculative workers. A worker guesses; core owns the models, the pages and the graphs.

Core also verifies. It samples the target at a guess's position just as it would without speculation, and keeps the
guess if the two agree. So a wrong guess changes only how soon tokens come. That holds as long as a worker writes to
none of the tensors that it is given, and makes well-formed trees; `core verify` tests its output for both.

Except for `admit` and `correct`, every method is fixed-shape tensor code that never waits for the device, so that a
whole cycle can be captured. Tokens and indices are int32.
Rows run from 0, which is padding, to `BuildContext.max_sequences`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from core.api.aliases import former_fields, former_keywords
from core.api.attention import AttentionBatch

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, slots=True)
class DecodeBatch:
    """Those of one cycle, as they were at its start."""

    rows: Tensor
    lengths: Tensor
    """How many positions the target has cached."""
    last_tokens: Tensor
    """Sampled, but not yet cached: each belongs at its request's length."""


@former_fields(features="hidden_states", peer_tokens="dp_max_tokens")
@dataclass(frozen=True, slots=True)
class PrefillBatch:
    """The prompt tokens of one step, after the target has seen them."""

    positions: Tensor
    slots: Tensor
    sequences: AttentionBatch
    hidden_states: Tensor
    """What the draft reads of the target, at each token."""
    following: Tensor
    """The token after each; after a prompt's last, the one that was just sampled."""
    last_indices: Tensor
    """Where prompts end among these tokens."""
    last_rows: Tensor
    dp_max_tokens: int
    """For the draft, which pads its experts' input to match other ranks'."""


@dataclass(frozen=True, slots=True)
class DraftTokens:
    tokens: Tensor
    """`[requests, draft_tokens - 1]`. They are nodes 1 and up; node 0 is the request's last token."""
    parents: Tensor | None
    """For a tree, the node that each follows: an earlier one, within `steps` of node 0. None for a chain."""


@former_fields(features="hidden_states")
@dataclass(frozen=True, slots=True)
class VerifyResult:
    tokens: Tensor
    """`[requests, depth]`: the guesses that held, and then one token of the target's own."""
    counts: Tensor
    """How many of them are real. The rest are valid token ids that mean nothing."""
    hidden_states: Tensor
    """`[requests, depth, width]`: the target's, at the position before each token."""


class DraftModel(Protocol):
    """Its position `t` takes features of position `t` and token `t + 1`, and gives features that predict `t + 2`."""

    @property
    def width(self) -> int:
        """Of its own features."""

    @former_keywords(features="hidden_states")
    def project(self, hidden_states: Tensor) -> Tensor:
        """From the target's features to its own."""

    @former_keywords(features="hidden_states")
    def prefill(self, chunks: PrefillBatch, hidden_states: Tensor) -> Tensor: ...

    @former_keywords(features="hidden_states")
    def extend(
        self, requests: DecodeBatch, tokens: Tensor, hidden_states: Tensor, offset: int, tree: Tensor | None = None
    ) -> Tensor:
        """Run `[requests, count]` tokens, and cache them from `offset` past each request's length.

        `tree` is as in `AttentionBatch`, with a span of `offset + count`.
        """

    @former_keywords(features="hidden_states")
    def logits(self, hidden_states: Tensor) -> Tensor:
        """Over its own vocabulary, which may be a part of the target's."""

    def target_tokens(self, tokens: Tensor) -> Tensor:
        """From its own vocabulary to the target's, which is the one that it reads."""


class SpeculativeWorker(ABC):
    def admit(self, row: int, tokens: Tensor) -> None:  # noqa: B027
        """A request takes a row, with all its tokens so far. A cached prefix never reaches `after_prefill`."""

    @abstractmethod
    def after_prefill(self, chunks: PrefillBatch) -> None: ...

    @abstractmethod
    def propose(self, requests: DecodeBatch) -> DraftTokens: ...

    @abstractmethod
    def after_verify(self, requests: DecodeBatch, verified: VerifyResult) -> None: ...

    def correct(self, requests: DecodeBatch, counts: Tensor) -> None:  # noqa: B027
        """Learn that a grammar changed the tokens that `after_verify` or `after_prefill` last reported. Optional.

        Each of these requests kept only `counts` of those tokens, and the last that it kept is now its `last_tokens`.
        Core calls this outside any graph, just before their next `propose`, so the draft may run as in `after_verify`.
        A worker that ignores it proposes from text that was never generated, and fewer of its draft tokens hold.
        """
