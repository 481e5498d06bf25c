"""Log-probabilities: computed behind a step on the device, and read once it has finished."""

from dataclasses import dataclass

import torch
from torch import Tensor

from core.engine.transfer import download
from core.messages import Logprob


@dataclass(frozen=True, slots=True)
class PendingLogprobs:
    tokens: Tensor
    values: Tensor
    top_tokens: Tensor
    top_values: Tensor
    top_logprobs: list[int]

    @classmethod
    def start(cls, logits: Tensor, tokens: Tensor, top_logprobs: list[int]) -> "PendingLogprobs":
        """Row `i` scores `tokens[i]`, and lists its `alternatives[i]` likeliest tokens."""
        logprobs = torch.log_softmax(logits, dim=-1, dtype=torch.float32)
        values = logprobs.gather(1, tokens.long()[:, None])[:, 0]
        top = logprobs.topk(min(max(top_logprobs), logits.shape[1]))
        return cls(download(tokens), download(values), download(top.indices), download(top.values), top_logprobs)

    def read(self) -> list[Logprob]:
        columns = (each.tolist() for each in (self.tokens, self.values, self.top_tokens, self.top_values))
        return [
            Logprob(token, value, list(zip(top_tokens[:count], top_values[:count], strict=True)))
            for count, token, value, top_tokens, top_values in zip(self.top_logprobs, *columns, strict=True)
        ]
