"""`Demand`, what one rank must hold in memory, and `Sizes`, the limits and pools that fit beside it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from core.api.models import ModelDescription
from core.plan import Binding, KVCost, MemoryPlan, most_verified_tokens
from core.planning.problems import Problem, Shortfall
from core.planning.solve.features.towers import Towers


@dataclass(frozen=True, slots=True, kw_only=True)
class Demand:
    """What the model and its backends ask of one rank's memory."""

    model: ModelDescription
    dtype: str
    bindings: Sequence[Binding]
    weights: int
    towers: Towers
    bytes_per_token: Mapping[int, int]
    """For each sliding-window size, or 0 for full attention, the KV bytes that a token takes in those layers."""
    page_size: int
    step_width: int
    adaptive_drafts: bool
    max_context: int
    dp_groups: int
    """The number of DP-attention groups, which divide the request and chunked-prefill limits among them."""
    prefill_graphs: bool
    samples: bool = True
    """False for a pipeline stage other than the last."""
    handed_on: int = 0
    """The bytes that a pipeline stage keeps for each token that passes between stages."""

    def whole_pages(self, tokens: float) -> int:
        """Round a number of tokens down to whole pages."""
        return max(int(tokens), 0) // self.page_size * self.page_size

    def held_by_sequence(self, context: int) -> int:
        """Return the tokens of the pool that a full-length sequence takes."""
        # A step writes up to `step_width` positions, starting no later than the last but one.
        return self.whole_pages(context + self.step_width - 1 + self.page_size - 1)

    def decoded_by(self, sequences: int) -> int:
        """Return the most tokens that this many requests decode or verify in one step."""
        whole = sequences * self.step_width
        return min(whole, most_verified_tokens(sequences)) if self.adaptive_drafts else whole


@dataclass(frozen=True, slots=True, kw_only=True)
class Sizes:
    """The step limits, memory budget and KV pool size of one rank, with any problems and notes about memory."""

    context_length: int
    max_sequences: int
    chunk_size: int
    memory: MemoryPlan
    cost: KVCost
    tokens: int
    min_tokens: int
    max_tokens: int
    problems: tuple[Problem, ...] = ()
    notes: tuple[str, ...] = ()
    pool_notes: tuple[str, ...] = ()
    """The notes, among `notes`, on the SWA ratio and the state slots, which all pipeline stages share."""
    shortfalls: tuple[Shortfall, ...] = ()
