"""The DFlash speculative worker."""

from torch import Tensor
from torch.nn.functional import pad

from core.api import (
    BlockDraftModel,
    BuildContext,
    DecodeBatch,
    DraftTokens,
    PrefillBatch,
    SpeculativeNeed,
    SpeculativeWorker,
    VerifyResult,
)


class DFlashWorker(SpeculativeWorker):
    """Drafts a chain in one pass, over a block of the last token and then mask tokens.

    Its only state is the draft's KV cache. No position there depends on a token that a grammar may still resample, so
    it needs no `correct`.
    """

    def __init__(self, need: SpeculativeNeed, context: BuildContext, draft: BlockDraftModel) -> None:
        self._masks = need.draft_tokens - 1
        self._draft = draft

    def after_prefill(self, chunks: PrefillBatch) -> None:
        self._draft.prefill_context(chunks)

    def propose(self, requests: DecodeBatch) -> DraftTokens:
        return DraftTokens(self.propose_chain(requests, self._masks), parents=None)

    def propose_chain(self, requests: DecodeBatch, count: int) -> Tensor:
        block = pad(requests.last_tokens[:, None], (0, count), value=self._draft.mask_token)
        # Each mask predicts the token at its own position, not the next one.
        hidden_states = self._draft.run_block(requests, block)[:, 1:]
        return self._draft.logits(hidden_states).argmax(dim=-1).int()

    def after_verify(self, requests: DecodeBatch, verified: VerifyResult) -> None:
        # Rejected positions are written too, to keep the shapes fixed. The next block overwrites them.
        self._draft.extend_context(requests, verified.hidden_states)
