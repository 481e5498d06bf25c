"""The EAGLE speculative worker."""

from dataclasses import replace

import torch
from torch import Tensor

from core.api import (
    BuildContext,
    DecodeBatch,
    DraftModel,
    DraftTokens,
    PrefillBatch,
    SpeculativeNeed,
    SpeculativeWorker,
    VerifyResult,
)
from core_spec_eagle.growth import grow_chain, grow_tree


class EagleWorker(SpeculativeWorker):
    """Drafts with an EAGLE or MTP model, whose KV cache it keeps in step with the target's.

    Every accepted position in the draft's cache is computed from the target's hidden states.
    """

    def __init__(self, need: SpeculativeNeed, context: BuildContext, draft: DraftModel) -> None:
        self._need = need
        self._draft = draft
        self._latest = torch.zeros((context.max_sequences + 1, draft.width), dtype=context.dtype, device=context.device)
        """The draft hidden states that predict the token after each request's last token, by request index."""
        self._inputs = self._latest.new_zeros((len(self._latest), need.depth, draft.width))
        """The projected target hidden states for each token of the latest step, by request index, for `correct`."""

    def after_prefill(self, chunks: PrefillBatch) -> None:
        inputs = self._draft.project(chunks.hidden_states)
        self._inputs[chunks.last_rows, 0] = inputs[chunks.last_indices]
        hidden_states = self._draft.prefill(chunks, inputs)
        self._latest[chunks.last_rows] = hidden_states[chunks.last_indices]

    def propose(self, requests: DecodeBatch) -> DraftTokens:
        if self._need.top_k == 1:
            return DraftTokens(self.propose_chain(requests, self._need.draft_tokens - 1), parents=None)
        return grow_tree(self._need, self._draft, requests, self._latest.index_select(0, requests.rows))

    def propose_chain(self, requests: DecodeBatch, count: int) -> Tensor:
        return grow_chain(count, self._draft, requests, self._latest.index_select(0, requests.rows))

    def after_verify(self, requests: DecodeBatch, verified: VerifyResult) -> None:
        # Accepted draft tokens were cached using the draft's hidden states, so rerun them with the target's.
        inputs = self._draft.project(verified.hidden_states)
        self._inputs[requests.rows, : inputs.shape[1]] = inputs
        hidden_states = self._draft.extend(requests, verified.tokens, inputs, offset=0)
        last = verified.counts[:, None, None].long() - 1
        self._latest[requests.rows] = hidden_states.take_along_dim(last, dim=1)[:, 0]

    def correct(self, requests: DecodeBatch, counts: Tensor) -> None:
        # Only the last cached position saw a wrong token. Repeat it to pad the batch to the shape that `after_verify`
        # runs after a whole draft, for which the kernels are sure to have been compiled.
        tokens = requests.last_tokens[:, None].repeat(1, self._need.depth)
        inputs = self._inputs[requests.rows, counts - 1][:, None].repeat(1, self._need.depth, 1)
        hidden_states = self._draft.extend(replace(requests, lengths=requests.lengths - 1), tokens, inputs, offset=0)
        self._latest[requests.rows] = hidden_states[:, 0]
