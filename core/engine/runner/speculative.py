"""What the runner asks of speculative decoding. `core.engine.speculation` implements it."""

from collections.abc import Callable, Sequence
from typing import Protocol

from torch import Tensor

from core.engine.runner.attention_planner import AttentionPlanner
from core.engine.runner.forward import Forward, ForwardOutput, PrefillInputs
from core.engine.runner.sequences import Caches
from core.engine.step import Admission, Chunk, Ints


class SpeculativeDecode(Protocol):
    """Replaces the plain decode step, and is told of everything else that a draft must keep up with."""

    def admit(self, admissions: Sequence[Admission]) -> None:
        """Tell the speculative worker of newly admitted requests."""

    def after_prefill(self, chunks: Sequence[Chunk], inputs: PrefillInputs, result: ForwardOutput) -> None:
        """Give the speculative worker the target's hidden states for a step's prompt chunks."""

    def note_resampled(self, rows: Ints, counts: Tensor) -> None:
        """Remember which requests had their tokens changed by a grammar."""

    def correct(self, rows: Ints, lengths: Ints) -> None:
        """Tell the speculative worker which of the requests that are about to decode were resampled."""

    def plan(self, rows: Ints, lengths: Ints, captured: bool) -> None:
        """Have the attention backends prepare for a speculative step."""

    def __call__(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Run one speculative step. Returns its tokens, their hidden states, and each request's token count."""


MakeSpeculativeDecode = Callable[[Forward, AttentionPlanner, Caches], SpeculativeDecode]
"""Makes the speculative step from the target's forward pass, the attention planner and the draft's KV caches."""
