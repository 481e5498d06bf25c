"""Logprobs: computed on the device after a step's forward pass, and read on the host once the step has finished."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from core.engine.transfer import download
from core.messages import Logprob, PackedTop

_ALIGNED_LOGITS = 16


@dataclass(frozen=True, slots=True)
class PendingLogprobs:
    """The logprobs of some tokens, and the top logprobs at their positions, while they are copied to the host."""

    tokens: Tensor
    values: Tensor
    top_tokens: Tensor
    top_values: Tensor
    top_counts: list[int]
    """How many top logprobs to report at each position."""

    @classmethod
    def start(
        cls, logits: Tensor, tokens: Tensor, top_counts: list[int], batch_invariant: bool = False
    ) -> "PendingLogprobs":
        """Start computing, from `logits[i]`, the logprob of `tokens[i]` and the `top_counts[i]` top logprobs."""
        count = min(max(top_counts), logits.shape[1])
        logprobs, top_tokens = (_invariant_logprobs if batch_invariant else _logprobs)(logits, count)
        values = logprobs.gather(1, tokens.long()[:, None])[:, 0]
        top_values = logprobs.gather(1, top_tokens)
        return cls(download(tokens), download(values), download(top_tokens), download(top_values), top_counts)

    def read(self) -> list[Logprob]:
        """Return one `Logprob` for each token. The step must have finished."""
        pairs = torch.stack([self.top_tokens.int(), self.top_values.view(torch.int32)], dim=-1).numpy()
        columns = zip(self.tokens.tolist(), self.values.tolist(), pairs, self.top_counts, strict=True)
        return [
            Logprob(token, value, PackedTop(top[:count].tobytes()) if count else [])
            for token, value, top, count in columns
        ]


def _logprobs(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return all logprobs in float32, and each row's `count` likeliest tokens."""
    logprobs = torch.log_softmax(logits, dim=-1, dtype=torch.float32)
    return logprobs, logprobs.topk(count).indices


def _invariant_logprobs(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Like `_logprobs`, with a result for each row that depends neither on the other rows nor on `count`."""
    # On a GPU, torch sums a row in an order that depends on its alignment and its dtype.
    vocab = logits.shape[1]
    aligned = pad(logits, (0, -vocab % _ALIGNED_LOGITS), value=-torch.inf).float()
    logprobs = torch.log_softmax(aligned, dim=-1)[:, :vocab]
    if not count:
        return logprobs, logprobs.new_empty((len(logits), 0), dtype=torch.int64)
    # 16-bit logits often tie, and `topk` orders ties as its algorithm happens to. Here the lower token comes first.
    keys = logprobs.abs().view(torch.int32).long().mul_(vocab).add_(torch.arange(vocab, device=logits.device))
    return logprobs, keys.topk(count, largest=False).indices
