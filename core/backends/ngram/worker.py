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
"""How far back it looks. A captured search takes as long for a short request as for one that fills this."""
_NO_TOKEN = -1


class PromptLookup(SpeculativeWorker):
    """Follows the longest earlier match of the last few tokens, the latest among equals. A tree follows several."""

    def __init__(self, need: SpeculativeNeed, context: BuildContext, draft: None) -> None:
        self._need = need
        self._window = min(_WINDOW, context.context_length)
        shape = context.max_sequences + 1, context.context_length + need.depth
        self._history = torch.zeros(shape, dtype=torch.int32, device=context.device)
        self._counting = torch.arange(max(self._window, need.draft_tokens + 1, need.steps), device=context.device)
        # Nodes go level by level, so that leaving out the last ones keeps a tree.
        self._parents = (self._counting[1 : need.draft_tokens] - need.top_k).clamp(min=0).int()

    def admit(self, row: int, tokens: Tensor) -> None:
        self._history[row, : len(tokens)] = tokens

    def after_prefill(self, chunks: PrefillBatch) -> None:
        last = chunks.last_indices
        self._history[chunks.last_rows, chunks.positions[last] + 1] = chunks.following[last]

    def propose(self, requests: DecodeBatch) -> DraftTokens:
        need, branches = self._need, []
        positions = requests.lengths[:, None] + self._counting[: self._window] - (self._window - 1)
        recent = self._history[requests.rows[:, None], positions.clamp(min=0)].masked_fill_(positions < 0, _NO_TOKEN)
        merits = self._merits(recent)
        for _ in range(need.top_k):
            start = merits.argmax(dim=1, keepdim=True)
            # A continuation that reaches the present goes on by repeating itself.
            branches.append(recent.gather(1, start + self._counting[: need.steps] % (self._window - start)))
            if need.top_k > 1:
                merits.masked_fill_(recent == branches[-1][:, :1], -1)
        tokens = torch.stack(branches, dim=2).flatten(1)[:, : need.draft_tokens - 1]
        return DraftTokens(tokens, self._parents.expand_as(tokens) if need.top_k > 1 else None)

    def after_verify(self, requests: DecodeBatch, verified: VerifyResult) -> None:
        places = requests.lengths[:, None] + self._counting[1 : self._need.depth + 1]
        self._history[requests.rows[:, None], places] = verified.tokens

    def correct(self, requests: DecodeBatch, counts: Tensor) -> None:
        self._history[requests.rows, requests.lengths] = requests.last_tokens

    def _merits(self, recent: Tensor) -> Tensor:
        """Of each place as the start of a continuation. It depends on the tokens just before."""
        matching, lengths = recent != _NO_TOKEN, torch.zeros_like(recent)
        for back in range(1, min(_LONGEST_MATCH + 1, self._window)):
            matching = matching[:, 1:] & (recent[:, :-back] == recent[:, -back, None])
            lengths[:, back:] += matching
        merits = torch.add(self._counting[: self._window], lengths, alpha=self._window)
        return merits.masked_fill_(recent == _NO_TOKEN, -2)
