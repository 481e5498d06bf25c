"""A step's results on their way to the host."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from core.engine.logprobs import PendingLogprobs
from core.engine.step import StepResult
from core.messages import Logprob


@dataclass(frozen=True, slots=True)
class PendingTokens:
    tokens: Tensor
    """`[rows, width]`"""
    counts: Tensor | None
    """None if each row has one."""
    scored_rows: list[int]
    logprobs: PendingLogprobs | None
    """`width` for each of the scored rows."""

    def read_logprobs(self) -> dict[int, list[Logprob]]:
        entries, width = self.logprobs.read() if self.logprobs else [], self.tokens.shape[1]
        return {row: entries[index * width :][:width] for index, row in enumerate(self.scored_rows)}


@dataclass(frozen=True, slots=True)
class Launched:
    parts: list[PendingTokens]
    """Together they cover the step's sampled rows, in order. The first is the widest."""
    prompt_logprobs: dict[int, list[PendingLogprobs]]
    finished: torch.cuda.Event | None

    def wait(self) -> StepResult:
        if self.finished:
            self.finished.synchronize()
        rows = sum(len(part.tokens) for part in self.parts)
        tokens, counts = np.zeros((rows, self.parts[0].tokens.shape[1]), np.int32), np.ones(rows, np.int32)
        start = 0
        logprobs: dict[int, list[Logprob]] = {}
        for part in self.parts:
            count, width = part.tokens.shape
            tokens[start : start + count, :width] = part.tokens.numpy()
            if part.counts is not None:
                counts[start : start + count] = part.counts.numpy()
            logprobs |= part.read_logprobs()
            start += count
        prompts = {row: [e for part in parts for e in part.read()] for row, parts in self.prompt_logprobs.items()}
        return StepResult(tokens, counts, logprobs, prompts)
