"""The n-gram speculative worker."""

import torch
from torch import Tensor

from core.api import (
    BuildContext,
    DecodeBatch,
    DraftTokens,
    PrefillBatch,
    SpeculativeNeed,
    SpeculativeWorker,
    VerifyResult,
)

_LONGEST_MATCH = 4
_WINDOW = 16384
"""How many recent tokens are searched. In a CUDA graph, a short request costs as much as one that fills this window."""
_NO_TOKEN = -1


class PromptLookup(SpeculativeWorker):
    """Proposes the tokens that followed the longest earlier match of a request's last few tokens.

    The most recent match wins a tie. With `top_k > 1`, each branch of the tree follows a different match.
    """

    def __init__(self, need: SpeculativeNeed, context: BuildContext, draft: None) -> None:
        self._need = need
        self._window = min(_WINDOW, context.context_length)
        shape = context.max_sequences + 1, context.context_length + need.depth
        self._history = torch.zeros(shape, dtype=torch.int32, device=context.device)
        self._arange = torch.arange(max(self._window, need.draft_tokens + 1, need.steps), device=context.device)
        # Nodes are numbered level by level, so dropping the last ones still leaves a valid tree.
        self._parents = (self._arange[1 : need.draft_tokens] - need.top_k).clamp(min=0).int()

    def admit(self, row: int, tokens: Tensor) -> None:
        self._history[row, : len(tokens)] = tokens

    def after_prefill(self, chunks: PrefillBatch) -> None:
        last = chunks.last_indices
        self._history[chunks.last_rows, chunks.positions[last] + 1] = chunks.following[last]

    def propose(self, requests: DecodeBatch) -> DraftTokens:
        need, branches = self._need, []
        recent = self._recent(requests)
        scores = self._match_scores(recent)
        for _ in range(need.top_k):
            branches.append(self._best_continuation(recent, scores, need.steps))
            if need.top_k > 1:
                scores.masked_fill_(recent == branches[-1][:, :1], -1)
        tokens = torch.stack(branches, dim=2).flatten(1)[:, : need.draft_tokens - 1]
        return DraftTokens(tokens, self._parents.expand_as(tokens) if need.top_k > 1 else None)

    def propose_chain(self, requests: DecodeBatch, count: int) -> Tensor:
        recent = self._recent(requests)
        return self._best_continuation(recent, self._match_scores(recent), count)

    def after_verify(self, requests: DecodeBatch, verified: VerifyResult) -> None:
        positions = requests.lengths[:, None] + self._arange[1 : verified.tokens.shape[1] + 1]
        self._history[requests.rows[:, None], positions] = verified.tokens

    def correct(self, requests: DecodeBatch, counts: Tensor) -> None:
        self._history[requests.rows, requests.lengths] = requests.last_tokens

    def _recent(self, requests: DecodeBatch) -> Tensor:
        """Return the window of tokens that ends with each request's last one."""
        positions = requests.lengths[:, None] + self._arange[: self._window] - (self._window - 1)
        return self._history[requests.rows[:, None], positions.clamp(min=0)].masked_fill_(positions < 0, _NO_TOKEN)

    def _best_continuation(self, recent: Tensor, scores: Tensor, count: int) -> Tensor:
        start = scores.argmax(dim=1, keepdim=True)
        # A continuation that reaches the end of the sequence wraps around and repeats itself.
        return recent.gather(1, start + self._arange[:count] % (self._window - start))

    def _match_scores(self, recent: Tensor) -> Tensor:
        """Score each position as the start of a continuation: by the length of the match before it, then by recency."""
        matching, lengths = recent != _NO_TOKEN, torch.zeros_like(recent)
        for back in range(1, min(_LONGEST_MATCH + 1, self._window)):
            matching = matching[:, 1:] & (recent[:, :-back] == recent[:, -back, None])
            lengths[:, back:] += matching
        scores = torch.add(self._arange[: self._window], lengths, alpha=self._window)
        return scores.masked_fill_(recent == _NO_TOKEN, -2)
