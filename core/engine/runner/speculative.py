"""What the runner asks of speculative decoding. `core.engine.speculation` implements it."""

from collections.abc import Callable, Sequence
from typing import Protocol

from torch import Tensor

from core.api import DecodeBatch
from core.engine.runner.attention_planner import AttentionPlanner
from core.engine.runner.forward import Forward, ForwardOutput, PrefillInputs
from core.engine.runner.sequences import Caches
from core.engine.step import Admission, Chunk, Ints


class SpeculativeDecode(Protocol):
    """Replaces the plain decode step, and is told of everything else that a draft must keep up with."""

    def admit(self, admissions: Sequence[Admission]) -> None:
        """Tell the speculative worker of newly admitted requests."""

    def before_shared_pass(self, rows: Ints, lengths: Ints, on_device: Tensor) -> DecodeBatch:
        """Prepare for requests that decode without a draft, in the prompt chunks' pass. Returns their state so far."""

    def after_shared_pass(self, requests: DecodeBatch, result: ForwardOutput) -> None:
        """Give the speculative worker the token that each of those requests gained."""

    def after_prefill(self, chunks: Sequence[Chunk], inputs: PrefillInputs, result: ForwardOutput) -> None:
        """Give the speculative worker the target's hidden states for a step's prompt chunks."""

    def note_resampled(self, rows: Ints, counts: Tensor) -> None:
        """Remember which requests had their tokens changed by a grammar."""

    def correct(self, rows: Ints, lengths: Ints) -> None:
        """Tell the speculative worker which of the requests that are about to decode were resampled."""

    def plan(self, rows: Ints, lengths: Ints, captured: bool) -> None:
        """Have the attention backends prepare for a speculative step."""

    def __call__(self, rows: Tensor, width: int) -> tuple[Tensor, Tensor, Tensor]:
        """Verify `width` tokens a request. Returns the new tokens, their hidden states, and each request's count."""


MakeSpeculativeDecode = Callable[[Forward, AttentionPlanner, Caches], SpeculativeDecode]
"""Makes the speculative step from the target's forward pass, the attention planner and the draft's KV caches."""
