"""What a family's factory returns: a `Model` with its layers, or a `DraftNetwork`.

Core runs the loop over a model's layers, and captures it in CUDA graphs. So no method here may synchronize with the
device, branch on a tensor's values, or keep anything from one call to the next.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from core.api.models.layers import Batch, Embedding

if TYPE_CHECKING:
    from torch import Tensor

Capture = Callable[["Tensor"], None]
"""The function to which a layer gives its input, when a draft model reads that as an auxiliary hidden state."""


class Layer(Protocol):
    """One decoder layer of a `Model`."""

    def __call__(self, x: Tensor, carried: Any, batch: Batch, capture: Capture | None, /) -> Tensor:
        """Take the previous layer's result `x`, and return the next layer's. `carried` comes from `Model.embed`.

        If `capture` is given, call it with the residual stream as it enters this layer: `[tokens, hidden]`, summed over
        the ranks, in a tensor that nothing will overwrite. EAGLE3 drafts need this. Under hyper-connections, it is
        the mean of the streams.
        """


@runtime_checkable
class SelectsTokens(Protocol):
    """A `Layer` that can compute its result for only some tokens. Core uses this on a model's last layer.

    After that layer's attention, a prompt token matters only if a token is sampled after it. So a prefill can skip the
    last MLP for nearly all of its tokens.
    """

    def for_tokens(self, indices: Tensor, x: Tensor, carried: Any, batch: Batch, /) -> tuple[Tensor, Any]:
        """Run the layer, caching every token's KV or state. Return its result and `carried` for those at `indices`."""


class Model(Protocol):
    """A target model. A forward pass calls `embed`, then each of `layers` in turn, and then `finish`."""

    @property
    def embedding(self) -> Embedding:
        """The token embedding, which a draft model may share."""

    @property
    def layers(self) -> Sequence[Layer]:
        """The decoder layers in `Builder.layers`, in order."""

    def embed(self, tokens: Tensor, batch: Batch, /) -> tuple[Tensor, Any]:
        """Return the first layer's `x`, and `carried`, which every layer gets: a tensor, a tuple of them, or None.

        A pre-norm model carries its residual stream, which the layers update in place. Nothing but these two values may
        pass from one layer to another.
        """

    def finish(self, x: Tensor, carried: Any, /) -> tuple[Tensor, Tensor]:
        """Take the last layer's result. Return the hidden states after the final norm, and those before it."""

    def logits(self, hidden_states: Tensor, /) -> Tensor:
        """Apply the LM head to hidden states that have had the final norm."""


class DraftNetwork(Protocol):
    """A draft model's network. Its methods are like those of `DraftModel`, but take one flat run of tokens."""

    def project(self, hidden_states: Tensor, /) -> Tensor:
        """Project the target's hidden states to the draft's hidden size."""

    def __call__(self, tokens: Tensor, hidden_states: Tensor, batch: Batch, /) -> Tensor:
        """Run the draft on each position's hidden states and following token, and return its own hidden states."""

    def logits(self, hidden_states: Tensor, /) -> Tensor:
        """Compute logits over the draft's vocabulary."""

    def target_tokens(self, tokens: Tensor, /) -> Tensor:
        """Map token ids from the draft's vocabulary to the target's."""


class BlockDraftNetwork(Protocol):
    """The network of a block draft, whose description has a `block_size`. Workers get it as a `BlockDraftModel`.

    Its KV cache holds a context that is computed from the target's hidden states alone, position by position. So its
    attention runs only on blocks, in the verify phase.
    """

    @property
    def mask_token(self) -> int:
        """The id of the token that stands for each unknown token of a block."""

    def write_context(self, hidden_states: Tensor, batch: Batch, /) -> None:
        """Cache every layer's keys and values for the target's hidden states, through `Builder.kv_writer`."""

    def __call__(self, tokens: Tensor, batch: Batch, /) -> Tensor:
        """Run the draft on the requests' blocks, laid end to end, and return each token's hidden states."""

    def logits(self, hidden_states: Tensor, /) -> Tensor:
        """Compute logits over the target's vocabulary."""
