"""A step's results on their way to the host."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from core.engine.sampling.logprobs import PendingLogprobs
from core.engine.step import NO_LOGPROBS, Step, StepResult
from core.engine.transfer import download, upload_ints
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


@dataclass(frozen=True, slots=True)
class Sampled:
    """The tokens of one pass, for the first of the step's sampled rows."""

    step: Step
    tokens: Tensor
    """`[rows, width]`"""
    logits_of: Callable[[Tensor], Tensor]
    """From indices of rows to their logits, `width` for each."""
    counts: Tensor | None = None

    def download(self) -> PendingTokens:
        step, tokens = self.step, self.tokens
        logprobs, scored = None, np.flatnonzero(step.top_logprobs[: len(tokens)] != NO_LOGPROBS)
        if len(scored):
            (indices,) = upload_ints([scored], tokens.device)
            top_logprobs = step.top_logprobs[scored].repeat(tokens.shape[1]).tolist()
            logprobs = PendingLogprobs.start(self.logits_of(indices), tokens[indices].flatten(), top_logprobs)
        counts = None if self.counts is None else download(self.counts)
        return PendingTokens(download(tokens), counts, step.sampled_rows[scored].tolist(), logprobs)


@dataclass(frozen=True, slots=True)
class Started:
    """A step whose tokens can still be changed. The next launch may overwrite them."""

    parts: list[Sampled]
    prompt_logprobs: dict[int, list[PendingLogprobs]]

    def download(self) -> Launched:
        parts = [part.download() for part in self.parts]
        finished = torch.cuda.current_stream().record_event() if self.parts[0].tokens.is_cuda else None
        return Launched(parts, self.prompt_logprobs, finished)
