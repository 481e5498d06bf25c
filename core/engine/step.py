"""The `Step` that the scheduler gives the runner, and the `StepResult` that comes back."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from core.messages import Logprob, Media
from core.messages.sampling_params import SamplingParams

Ints = NDArray[np.int32]
CacheGroup = Literal["full", "sliding", "state"]
"""The name of a cache group: full attention, sliding-window attention, or recurrent state."""
NO_INTS: Ints = np.empty(0, np.int32)
NULL_REQUEST_INDEX = 0
"""The request index that padding uses. Its page table holds only the null page."""
NULL_SLOT = 0
"""The slot of recurrent state that padding uses as scratch. It is never allocated."""
NO_ADAPTER_SLOT = -1
"""Stands for the LoRA slot of the base model's requests, and of padding."""
NO_LOGPROBS = -1
"""Stands for the number of top logprobs where a request wants no logprobs at all."""
SCORED_AT_ONCE = 256
"""How many prompt tokens get their logprobs in one LM head call. A long prompt's logits would not fit at once."""


@dataclass(frozen=True, slots=True)
class Admission:
    """A request that has just been given a request index, for the first time or after a preemption."""

    request_index: int
    params: SamplingParams
    seed: int
    prompt: Ints
    generated: Ints
    """The tokens that the request generated before it was preempted."""
    stop_tokens: Sequence[int] = ()
    adapter: int = 0
    """The id of the request's LoRA adapter, or 0 for the base model."""
    adapter_slot: int = NO_ADAPTER_SLOT


@dataclass(frozen=True, slots=True)
class PromptScoring:
    """The prompt logprobs to compute in one chunk: those of `tokens`, predicted by its positions from `offset` on."""

    offset: int
    tokens: Ints
    top_logprobs: int
    """How many top logprobs to report at each position."""


@dataclass(frozen=True, slots=True)
class Chunk:
    """The part of one request's prompt that a step prefills, beginning at position `start`."""

    request_index: int
    start: int
    tokens: Ints
    is_last: bool
    """Whether the chunk ends its prompt, in which case a token is sampled after it."""
    scoring: PromptScoring | None
    following: int = 0
    """The prompt token that follows the chunk, for a draft model. A last chunk has none."""
    media: tuple[Media, ...] = ()
    """The images and audio clips that overlap the chunk."""
    shared: int = 0
    """The length of the prefix whose KV pages the request shares. Positions below it write no KV.

    It exceeds `start` only where a recurrent state is recomputed from a snapshot that lies before the prefix's end.
    """
    rope_offset: int = 0
    """The sum of `Media.rope_offset` over the media that end before the chunk."""

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens)


@dataclass(frozen=True, slots=True)
class StateChanges:
    """What a step does with the slots of recurrent state, besides advancing each request's own."""

    slots: dict[int, int] = field(default_factory=dict)
    """The slot of each newly admitted request, by request index."""
    sources: dict[int, int] = field(default_factory=dict)
    """By request index, the slot of the snapshot from which a newly admitted request's first chunk starts."""
    copies: list[tuple[int, int]] = field(default_factory=list)
    """The source and destination of each slot copy, to be made in this order before the step runs."""
    snapshots: dict[int, list[tuple[int, int]]] = field(default_factory=dict)
    """By request index, the length and slot of each snapshot that its chunk or its accepted draft tokens may reach."""


@dataclass(frozen=True, slots=True)
class HostCopy:
    """A copy of pages and state slots between the device and the host tier."""

    to_host: bool
    device: dict[CacheGroup, Ints]
    """The pages or slots on the device, for each cache group that has any to copy."""
    host: dict[CacheGroup, Ints]
    """Their counterparts in host memory."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Step:
    """One iteration of the engine: the requests to decode, the chunks to prefill, and the page table's changes."""

    admissions: list[Admission]
    new_entries: Ints
    """The page table entries to set to `new_pages`, as flat indices into all KV groups' tables laid end to end."""
    new_pages: Ints
    pages_to_zero: tuple[list[int], ...] = ()
    """For each KV group, the pages to zero before the step runs.

    A library's kernel may read past a sequence's end with an attention weight of 0, which does not cancel NaN.
    """
    state: StateChanges | None = None
    decode_rows: Ints
    """The request indices that decode."""
    decode_lengths: Ints
    """Upper bounds on the decoding requests' lengths, this step's tokens included."""
    chunks: list[Chunk]
    sampled_rows: Ints
    """The request indices that get tokens: `decode_rows`, then those whose last chunk is in this step."""
    top_logprobs: Ints
    """For each of `sampled_rows`, how many top logprobs it wants, or `NO_LOGPROBS`."""
    logprob_temperatures: NDArray[np.float32] | None = None
    """By request index, the number that divides the logits for the logprobs of sampled tokens. None stands for ones."""
    dp_max_batch_size: int = 0
    """The largest decode batch of any DP-attention group. This group pads its own to that size."""
    dp_max_tokens: int = 0
    """`Batch.dp_max_tokens` for the forward pass that runs the chunks."""
    verify_tokens: int = 0
    """Under speculation, the tokens that the target runs for each decoding request: 1 skips the draft, and 0 stands for
    the whole draft.
    """

    @property
    def decode_batch_size(self) -> int:
        """The number of decoding requests, with the padding that other DP-attention groups call for."""
        return max(len(self.decode_rows), self.dp_max_batch_size)

    @property
    def can_share_pass(self) -> bool:
        """Whether, if they skip their drafts, the decoding requests can run in the prompt chunks' forward pass.

        They cannot where DP-attention groups share experts: each group's draft model must see as many requests.
        """
        return bool(self.chunks) and not self.dp_max_batch_size

    @property
    def has_tokens(self) -> bool:
        """Whether there is a forward pass to run. A decode worker's step may only admit requests, and has no result."""
        return bool(len(self.decode_rows) or self.chunks)

    def without_logprobs(self) -> "Step":
        """Return the step as a pipeline stage without the LM head runs it."""
        chunks = [replace(chunk, scoring=None) for chunk in self.chunks]
        return replace(self, chunks=chunks, top_logprobs=np.full_like(self.top_logprobs, NO_LOGPROBS))

    def without_decoding(self) -> "Step":
        """Return the step with only its prompt chunks, for when the decoding requests take a separate pass."""
        rest, none = slice(len(self.decode_rows), None), self.decode_rows[:0]
        sampled_rows, top_logprobs = self.sampled_rows[rest], self.top_logprobs[rest]
        return replace(
            self, decode_rows=none, decode_lengths=none, sampled_rows=sampled_rows, top_logprobs=top_logprobs
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class PackedStep:
    """One iteration of an embedding model or a cross-encoder: whole texts, or one chunk of a single long text."""

    tokens: Ints
    """The texts' tokens, end to end."""
    counts: Ints
    """How many of `tokens` each text has."""
    second_segments: Ints
    """Each text's `Request.second_segment`."""
    start: int = 0
    """The position of the first token. If it is not 0, the step continues the previous step's text."""
    is_last: bool = True
    """False if the next step is to continue this one's text."""
    zeroes_pages: bool = False
    """Whether to zero the KV pool first, because a text has left NaN in it. See `Step.pages_to_zero`."""


@dataclass(frozen=True, slots=True)
class VerifyCost:
    """The size of a speculative step, and the time that the device took for it."""

    tokens: int
    """The tokens that were verified for each request, its last real one included."""
    requests: int
    batch_size: int
    """`Step.decode_batch_size`."""
    nanoseconds: int


@dataclass(frozen=True, slots=True)
class StepResult:
    """A finished step's tokens and logprobs, on the host."""

    tokens: Ints
    """The sampled tokens, `[len(sampled_rows), at most the step width]`."""
    counts: Ints
    """How many of each request's tokens are real."""
    logprobs: dict[int, list[Logprob]]
    """The logprobs of the sampled tokens, by request index."""
    prompt_logprobs: dict[int, list[Logprob]]
    """The logprobs of the chunks' prompt tokens, by request index."""
    verify: VerifyCost | None = None
    """Set if the decoding requests took a speculative step of their own."""

    def rows_with_nan_logprobs(self) -> list[int]:
        """Return the request indices whose prompt logprobs contain NaN."""
        return [
            index for index, own in self.prompt_logprobs.items() if any(math.isnan(each.value or 0) for each in own)
        ]
