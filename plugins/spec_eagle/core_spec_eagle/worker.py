import torch

from core.api import BuildContext, Chunks, DraftModel, Guesses, Requests, SpeculativeNeed, SpeculativeWorker, Verified
from core_spec_eagle.growth import grow_chain, grow_tree


class EagleWorker(SpeculativeWorker):
    """Keeps the draft's cache as long as the target's, and made from the target's own features."""

    def __init__(self, need: SpeculativeNeed, context: BuildContext, draft: DraftModel) -> None:
        self._need = need
        self._draft = draft
        self._latest = torch.zeros((context.max_sequences + 1, draft.width), dtype=context.dtype, device=context.device)
        """By row, the draft's features that predict what follows the request's last token."""

    def after_prefill(self, chunks: Chunks) -> None:
        features = self._draft.prefill(chunks, self._draft.project(chunks.features))
        self._latest[chunks.last_rows] = features[chunks.last_indices]

    def propose(self, requests: Requests) -> Guesses:
        grow = grow_chain if self._need.top_k == 1 else grow_tree
        return grow(self._need, self._draft, requests, self._latest.index_select(0, requests.rows))

    def after_verify(self, requests: Requests, verified: Verified) -> None:
        # The guesses that held were cached with the draft's own features, so they are run again.
        features = self._draft.extend(requests, verified.tokens, self._draft.project(verified.features), offset=0)
        last = verified.counts[:, None, None].long() - 1
        self._latest[requests.rows] = features.take_along_dim(last, dim=1)[:, 0]
