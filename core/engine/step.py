"""What the scheduler asks the runner to do, and what comes back."""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from core.messages import Logprob, Media
from core.messages.sampling_params import SamplingParams

Ints = NDArray[np.int32]
NULL_ROW = 0
"""The row of padding. Its page table holds only the null page."""
NO_LOGPROBS = -1
SCORED_AT_ONCE = 256
"""How many prompt tokens the head scores in one call. A long prompt's logits would not fit at once."""


@dataclass(frozen=True, slots=True)
class Admission:
    """A request that has just been given a row, for the first time or after a preemption."""

    row: int
    params: SamplingParams
    seed: int
    prompt: Ints
    generated: Ints


@dataclass(frozen=True, slots=True)
class PromptScoring:
    """Log-probabilities wanted of `tokens`, which follow the chunk's tokens from `offset` on."""

    offset: int
    tokens: Ints
    top_logprobs: int


@dataclass(frozen=True, slots=True)
class Chunk:
    row: int
    start: int
    tokens: Ints
    is_last: bool
    """The last chunk of a prompt yields a token."""
    scoring: PromptScoring | None
    following: int = 0
    """The prompt's next token, unless this is its last chunk."""
    media: tuple[Media, ...] = ()
    """Those that overlap it."""

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens)


@dataclass(frozen=True, slots=True, kw_only=True)
class Step:
    admissions: list[Admission]
    new_entries: Ints
    """Flat indices into the groups' page tables, laid end to end, which now hold `new_pages`."""
    new_pages: Ints
    pages_to_zero: tuple[list[int], ...] = ()
    """For each group, the pages to zero first. A library's kernel may read past a sequence's end, at a weight of 0."""
    decode_rows: Ints
    decode_lengths: Ints
    """Upper bounds, this step's tokens included."""
    chunks: list[Chunk]
    sampled_rows: Ints
    """The decode rows, then the rows of last chunks."""
    top_logprobs: Ints
    """For each sampled row, how many top log-probabilities it wants, or `NO_LOGPROBS`."""
    dp_max_batch_size: int = 0
    """Other attention groups decode up to this many rows, so this one pads its own to as many."""
    dp_max_tokens: int = 0
    """As in `Batch`, for the pass that has the chunks."""

    def without_decoding(self) -> "Step":
        rest, none = slice(len(self.decode_rows), None), self.decode_rows[:0]
        sampled_rows, top_logprobs = self.sampled_rows[rest], self.top_logprobs[rest]
        return replace(
            self, decode_rows=none, decode_lengths=none, sampled_rows=sampled_rows, top_logprobs=top_logprobs
        )


@dataclass(frozen=True, slots=True)
class StepResult:
    tokens: Ints
    """`[sampled rows, at most the step width]`"""
    counts: Ints
    """How many of each row's tokens are real."""
    logprobs: dict[int, list[Logprob]]
    prompt_logprobs: dict[int, list[Logprob]]
    """Both by row."""

    def rows_with_nan_scores(self) -> list[int]:
        return [row for row, own in self.prompt_logprobs.items() if any(math.isnan(each.value or 0) for each in own)]
