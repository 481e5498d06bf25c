"""The interface of speculative decoding. A worker proposes draft tokens; core owns the models, KV pages and graphs.

Core also verifies. It samples the target model at each draft token's position exactly as it would without speculation,
and accepts the draft token if the two are equal. A wrong draft token therefore affects only speed. This holds as long
as the worker never writes to the tensors that it is given, and builds well-formed trees; `core verify` tests both.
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
    """The requests in one speculative step, with their state at the start of that step. All tensors are int32."""

    rows: Tensor
    """The request index of each request, from 1 to `BuildContext.max_sequences`. Index 0 is padding."""
    lengths: Tensor
    """The number of positions that each request has in the target's KV cache."""
    last_tokens: Tensor
    """The last sampled token of each request. It is not yet cached, and its position is the request's length."""


@former_fields(features="hidden_states", peer_tokens="dp_max_tokens")
@dataclass(frozen=True, slots=True)
class PrefillBatch:
    """The prompt tokens of one (chunked) prefill step, flattened, after the target model has processed them."""

    positions: Tensor
    """The position of each token in its sequence."""
    slots: Tensor
    """The KV cache slot of each token."""
    sequences: AttentionBatch
    """The attention metadata of the sequences that the tokens belong to."""
    hidden_states: Tensor
    """The target's hidden states at each token, which are the input of `DraftModel.project`."""
    following: Tensor
    """The next token after each token. After a prompt's last token, it is the token that was just sampled."""
    last_indices: Tensor
    """The index in this batch of the last token of each prompt that finishes in this step."""
    last_rows: Tensor
    """The request index of each prompt in `last_indices`."""
    dp_max_tokens: int
    """The token count that the draft model pads its MoE input to, so that it matches the other DP ranks."""
    group_slots: Tensor | None = None
    """Each token's slot in every KV group, `[KV groups, tokens]`, for a draft model with sliding-window layers."""


@dataclass(frozen=True, slots=True)
class DraftTokens:
    """The draft tokens that a worker proposes for each request, as a chain or a tree."""

    tokens: Tensor
    """The draft token ids, `[requests, draft_tokens - 1]`. They are nodes 1 and up; node 0 is the last token."""
    parents: Tensor | None
    """The parent node of each draft token in a tree, with the shape of `tokens`, or None for a chain.

    A parent must be an earlier node, and no node may be more than `SpeculativeNeed.steps` levels below node 0.
    """


@former_fields(features="hidden_states")
@dataclass(frozen=True, slots=True)
class VerifyResult:
    """The result of verifying one speculative step's draft tokens with the target model.

    `depth` is `SpeculativeNeed.depth`. For an `adaptive` backend it is less after a shortened draft, and 1 after none.
    """

    tokens: Tensor
    """Each request's accepted draft tokens, then one bonus token sampled from the target: `[requests, depth]`."""
    counts: Tensor
    """How many of each request's `tokens` were generated. The rest are padding, with valid but meaningless ids."""
    hidden_states: Tensor
    """The target's hidden states at the position before each of `tokens`, `[requests, depth, width]`."""


class DraftModel(Protocol):
    """An EAGLE or MTP draft model, which core loads and passes to the worker's factory.

    At position `t` it takes the hidden states of position `t` and token `t + 1`, and returns hidden states that predict
    token `t + 2`.
    """

    @property
    def width(self) -> int:
        """The hidden size of the draft model."""

    @former_keywords(features="hidden_states")
    def project(self, hidden_states: Tensor) -> Tensor:
        """Project the target's hidden states to the draft model's hidden size."""

    @former_keywords(features="hidden_states")
    def prefill(self, chunks: PrefillBatch, hidden_states: Tensor) -> Tensor:
        """Run the draft model on a prefill batch, fill its KV cache, and return its hidden states for each token.

        `hidden_states` is the result of `project(chunks.hidden_states)`.
        """

    @former_keywords(features="hidden_states")
    def extend(
        self, requests: DecodeBatch, tokens: Tensor, hidden_states: Tensor, offset: int, tree: Tensor | None = None
    ) -> Tensor:
        """Run the draft model on `tokens`, `[requests, count]`, and return its hidden states for each token.

        The tokens are cached starting `offset` positions past each request's length. `tree` is a mask like
        `AttentionBatch.tree`, with a span of `offset + count`.
        """

    @former_keywords(features="hidden_states")
    def logits(self, hidden_states: Tensor) -> Tensor:
        """Compute logits over the draft vocabulary, which may be a subset of the target's."""

    def target_tokens(self, tokens: Tensor) -> Tensor:
        """Map token ids from the draft vocabulary to the target's. The draft model's inputs are target token ids."""


class BlockDraftModel(Protocol):
    """A draft model that predicts a whole block of tokens in one pass, such as DFlash. Core passes it to the factory.

    A block attends to a cached context, whose position `t` is computed from the target's hidden states at `t`.
    """

    @property
    def mask_token(self) -> int:
        """The id of the token that stands for each unknown token of a block."""

    def prefill_context(self, chunks: PrefillBatch) -> None:
        """Add the positions of a prefill batch to the context."""

    def extend_context(self, requests: DecodeBatch, hidden_states: Tensor) -> None:
        """Add the target's `hidden_states`, `[requests, count, width]`, to the context, from each request's length."""

    def run_block(self, requests: DecodeBatch, tokens: Tensor) -> Tensor:
        """Run the draft on `tokens`, `[requests, up to draft_tokens]`, and return its hidden states for each token.

        A block starts at its request's length, and overwrites whatever the context holds from there on.
        """

    def logits(self, hidden_states: Tensor) -> Tensor:
        """Compute logits over the target's vocabulary."""


class SpeculativeWorker(ABC):
    """The worker that a `SpeculativeBackend` implements. It proposes draft tokens, and core verifies them.

    Each speculative step calls `propose`, runs the target model, and calls `after_verify`. So that the whole step can
    be captured in a CUDA graph, every method except `admit` and `correct` must be fixed-shape tensor code that never
    synchronizes with the device. No method may write to the tensors that it is given.

    Token ids and indices are int32. Request indices run from 0, which is padding, to `BuildContext.max_sequences`.
    """

    def admit(self, row: int, tokens: Tensor) -> None:  # noqa: B027
        """Start tracking a request that was admitted at request index `row`. The default does nothing.

        `tokens` holds all of the request's tokens so far, including any cached prefix, which `after_prefill` never
        sees.
        """

    @abstractmethod
    def after_prefill(self, chunks: PrefillBatch) -> None:
        """Update the worker's state, such as the draft model's KV cache, after the target has run a prefill step."""

    @abstractmethod
    def propose(self, requests: DecodeBatch) -> DraftTokens:
        """Return the draft tokens for the target to verify, `draft_tokens - 1` for each request."""

    def propose_chain(self, requests: DecodeBatch, count: int) -> Tensor:
        """Return a shortened draft: a chain of tokens, `[requests, count]`, where `count` is from 1 to `depth - 1`.

        Core calls this in place of `propose`, and only if the backend is `adaptive`. In a step that skips its draft it
        calls neither, but still calls `after_verify`.
        """
        raise NotImplementedError(f"{type(self).__name__} is declared adaptive, so it must implement propose_chain")

    @abstractmethod
    def after_verify(self, requests: DecodeBatch, verified: VerifyResult) -> None:
        """Update the worker's state with the verified tokens. `requests` is the batch as the step began."""

    def correct(self, requests: DecodeBatch, counts: Tensor) -> None:  # noqa: B027
        """Repair the worker's state after a grammar resampled tokens that were already reported. Optional.

        Each of these requests kept only `counts` of the tokens last reported by `after_verify` or `after_prefill`, and
        the last of those was replaced by its `last_tokens`. Core calls this outside any CUDA graph, just before the
        requests' next `propose`, so the draft model may be run as in `after_verify`.

        A worker that ignores this call drafts from text that was never generated, which lowers its acceptance rate.
        """
