"""What the runner asks of speculative decoding. `core.engine.speculation` implements it."""

from collections.abc import Callable, Sequence
from typing import Protocol

from torch import Tensor

from core.engine.runner.attention_planner import AttentionPlanner
from core.engine.runner.forward import Forward, Forwarded, PrefillInputs
from core.engine.runner.sequences import Caches
from core.engine.step import Admission, Chunk, Ints


class SpeculativeDecode(Protocol):
    """Replaces the plain decode step, and hears of everything else that a draft must follow."""

    def admit(self, admissions: Sequence[Admission]) -> None: ...

    def after_prefill(self, chunks: Sequence[Chunk], inputs: PrefillInputs, result: Forwarded) -> None: ...

    def note_resampled(self, rows: Ints, counts: Tensor) -> None: ...

    def correct(self, rows: Ints, lengths: Ints) -> None: ...

    def plan(self, rows: Ints, lengths: Ints, captured: bool) -> None: ...

    def __call__(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]: ...


MakeSpeculativeDecode = Callable[[Forward, AttentionPlanner, Caches], SpeculativeDecode]
"""Takes the target's forward pass, the attention planner and the draft's KV caches."""
