"""Logprobs: computed on the device after a step's forward pass, and read on the host once the step has finished."""

from dataclasses import dataclass

import torch
from torch import Tensor

from core.engine.transfer import download
from core.messages import Logprob, PackedTop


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
    def start(cls, logits: Tensor, tokens: Tensor, top_counts: list[int]) -> "PendingLogprobs":
        """Start computing, from `logits[i]`, the logprob of `tokens[i]` and the `top_counts[i]` top logprobs."""
        logprobs = torch.log_softmax(logits, dim=-1, dtype=torch.float32)
        values = logprobs.gather(1, tokens.long()[:, None])[:, 0]
        top = logprobs.topk(min(max(top_counts), logits.shape[1]))
        return cls(download(tokens), download(values), download(top.indices), download(top.values), top_counts)

    def read(self) -> list[Logprob]:
        """Return one `Logprob` for each token. The step must have finished."""
        pairs = torch.stack([self.top_tokens.int(), self.top_values.view(torch.int32)], dim=-1).numpy()
        columns = zip(self.tokens.tolist(), self.values.tolist(), pairs, self.top_counts, strict=True)
        return [
            Logprob(token, value, PackedTop(top[:count].tobytes()) if count else [])
            for token, value, top, count in columns
        ]
