"""A step's results on their way to the host: `Started`, then `Launched`, then `StepResult`."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from core.engine.runner.timer import DeviceTimer
from core.engine.sampling.logprobs import PendingLogprobs
from core.engine.step import NO_LOGPROBS, Step, StepResult, VerifyCost
from core.engine.transfer import download, upload, upload_ints
from core.messages import Logprob


@dataclass(frozen=True, slots=True)
class PendingTokens:
    """The tokens and logprobs of one forward pass, while they are being copied to the host."""

    tokens: Tensor
    """The sampled tokens, `[requests, width]`."""
    counts: Tensor | None
    """How many of each request's tokens are real; None if each request has one."""
    scored_rows: list[int]
    """The request indices that asked for logprobs."""
    logprobs: PendingLogprobs | None
    """The logprobs: `width` entries for each of `scored_rows`."""

    def read_logprobs(self) -> dict[int, list[Logprob]]:
        """Return the logprobs by request index. The step must have finished."""
        entries, width = self.logprobs.read() if self.logprobs else [], self.tokens.shape[1]
        return {request_index: entries[index * width :][:width] for index, request_index in enumerate(self.scored_rows)}


@dataclass(frozen=True, slots=True)
class PendingCost:
    """The cost of a speculative step that the device may not have finished."""

    step: Step
    tokens: int
    timer: DeviceTimer

    def read(self) -> VerifyCost:
        return VerifyCost(
            self.tokens, len(self.step.decode_rows), self.step.decode_batch_size, self.timer.nanoseconds()
        )


@dataclass(frozen=True, slots=True)
class Launched:
    """A step whose results are being copied to the host."""

    parts: list[PendingTokens]
    """One part for each forward pass, the widest first. Together they cover `Step.sampled_rows`, in order."""
    prompt_logprobs: dict[int, list[PendingLogprobs]]
    finished: torch.cuda.Event | None
    verify: PendingCost | None = None

    def wait(self) -> StepResult:
        """Block until the device has finished the step, and return its results."""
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
        prompts = {index: [e for part in parts for e in part.read()] for index, parts in self.prompt_logprobs.items()}
        return StepResult(tokens, counts, logprobs, prompts, self.verify.read() if self.verify else None)


@dataclass(frozen=True, slots=True)
class Sampled:
    """The tokens of one forward pass, still on the device. They belong to the leading `step.sampled_rows`."""

    step: Step
    tokens: Tensor
    """The sampled tokens, `[requests, width]`."""
    logits_of: Callable[[Tensor], Tensor]
    """Takes indices into `tokens`, and returns those requests' logits: `width` vectors for each."""
    counts: Tensor | None = None

    def download(self, batch_invariant: bool) -> PendingTokens:
        """Compute any logprobs that were asked for, and start copying the results to the host."""
        step, tokens = self.step, self.tokens
        logprobs, scored = None, np.flatnonzero(step.top_logprobs[: len(tokens)] != NO_LOGPROBS)
        if len(scored):
            (indices,) = upload_ints([scored], tokens.device)
            top_logprobs = step.top_logprobs[scored].repeat(tokens.shape[1]).tolist()
            logits = self.logits_of(indices)
            if step.logprob_temperatures is not None:
                temperatures = step.logprob_temperatures[step.sampled_rows[scored]].repeat(tokens.shape[1])
                if (temperatures != 1).any():
                    logits = logits / upload(temperatures, tokens.device)[:, None]  # The result is float32.
            logprobs = PendingLogprobs.start(logits, tokens[indices].flatten(), top_logprobs, batch_invariant)
        counts = None if self.counts is None else download(self.counts)
        return PendingTokens(download(tokens), counts, step.sampled_rows[scored].tolist(), logprobs)


@dataclass(frozen=True, slots=True)
class Started:
    """A step whose tokens are still on the device, where they can be resampled. The next step may overwrite them."""

    parts: list[Sampled]
    prompt_logprobs: dict[int, list[PendingLogprobs]]
    batch_invariant: bool = False
    verify: PendingCost | None = None

    def download(self) -> Launched:
        """Start copying the step's results to the host, without waiting for them."""
        parts = [part.download(self.batch_invariant) for part in self.parts]
        finished = torch.cuda.current_stream().record_event() if self.parts[0].tokens.is_cuda else None
        return Launched(parts, self.prompt_logprobs, finished, self.verify)
