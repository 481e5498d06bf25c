"""The step sizes at which start-up compares each kernel with the reference.

Kernels choose their tiles and variants by the size of a step, nearly always at powers of two. So sizes are grouped into
buckets (1, 2, 3 to 4, 5 to 8, ...), and each bucket is checked at both ends: with a barely begun tile and a full one.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import cycle, islice
from typing import cast

from core.api import AttentionNeed, BuildContext, RecurrentNeed
from core.api.models import LM_HEAD
from core.engine.step import SCORED_AT_ONCE
from core.kernel_checks.attention.pages import SHARED_PREFIX, sharing_shapes
from core.plan import Binding, Plan

Shape = tuple[int, int]
"""One sequence's number of queries, and its whole length."""

_PhasedNeed = AttentionNeed | RecurrentNeed
_QUICK_TOKENS = 3
_SHORT_LENGTHS = (38, 5, 129, 64, 1, 17, 200)
_SHARING_SEQUENCES = 16
_LONGEST_SEQUENCE = 12_288
"""The reference's cost grows with the square of a length, so a larger step is made of several sequences."""


@dataclass(frozen=True, slots=True)
class _Limits:
    tokens: int
    sequences: int
    long_context: int
    """Each attention probe's long sequence is 1.5 times the largest of this, the window and the sparse top-k."""


_GPU_LIMITS = _Limits(tokens=2**31, sequences=2**31, long_context=2048)
_CPU_LIMITS = _Limits(tokens=128, sequences=8, long_context=64)  # Large steps of a real model take minutes there.


@dataclass(frozen=True, slots=True)
class MatrixProbe:
    """One step of a linear, MoE or LoRA kernel, or of a dispatcher."""

    tokens: int

    def __str__(self) -> str:
        return f"steps of {_bucket(self.tokens, 'token')}"


@dataclass(frozen=True, slots=True)
class SequenceProbe:
    """One step of an attention or recurrent kernel."""

    shapes: tuple[Shape, ...]
    is_prefill: bool
    tree: bool = False
    """Whether the queries form a tree of draft tokens."""
    captured: bool = False
    """Whether the step is replayed from a CUDA graph, for which a library may use other kernels."""
    shared_prefix: int = 0
    """How many positions the longer sequences have in common, for which a backend may use other kernels too."""

    def __str__(self) -> str:
        if self.is_prefill:
            return f"steps of {_bucket(sum(queries for queries, _ in self.shapes), 'token')}"
        details = [f"{self.shapes[0][0]} queries each"] * (self.shapes[0][0] > 1)
        details += ["in a tree"] * self.tree + ["with a shared prefix"] * bool(self.shared_prefix)
        details += ["in a CUDA graph"] * self.captured
        return ", ".join([f"batches of {_bucket(len(self.shapes), 'sequence')}", *details])


Probe = MatrixProbe | SequenceProbe


def quick_matrix_probe(binding: Binding, plan: Plan) -> Probe:
    """The one small step of a linear or MoE kernel that every start tries."""
    low, high = binding.tokens
    return MatrixProbe(min(max(_QUICK_TOKENS, low), high, plan.max_step_tokens))


def matrix_probes(binding: Binding, plan: Plan, context: BuildContext) -> list[Probe]:
    """Steps of every bucket that the plan can give a linear or MoE kernel, the smallest first."""
    return [MatrixProbe(tokens) for tokens in token_counts(binding, plan, context) if tokens <= _limits(plan).tokens]


def quick_sequence_probe(binding: Binding, plan: Plan) -> SequenceProbe:
    """The one small step of an attention or recurrent kernel that every start tries."""
    need = cast(_PhasedNeed, binding.need)
    queries = min({"prefill": _QUICK_TOKENS, "decode": 1, "verify": 2}[need.phase], plan.context_length)
    selected = need.selected_tokens if isinstance(need, AttentionNeed) else 0
    lengths = [min(length, plan.context_length) for length in (selected * 3 // 2 + 38, 5)]
    shapes = tuple((queries, length) for length in lengths[: plan.max_sequences])
    return SequenceProbe(shapes, need.phase == "prefill", tree=need.mask == "tree")


def sequence_probes(binding: Binding, plan: Plan, context: BuildContext) -> list[Probe]:
    """Steps of every bucket that the plan can give an attention or recurrent kernel, the smallest first."""
    need, limits = cast(_PhasedNeed, binding.need), _limits(plan)
    selected = max(need.window, need.selected_tokens) if isinstance(need, AttentionNeed) else 0
    reach = max(limits.long_context, selected)
    long = min(reach * 3 // 2 + 38, _LONGEST_SEQUENCE, plan.context_length)
    if need.phase == "prefill":
        return list(dict.fromkeys(_prefill_probes(binding, plan, min(plan.chunk_size, limits.tokens), long)))
    return list(_batch_probes(binding, need, plan, min(plan.max_sequences, limits.sequences), long))


def within_limit(plan: Plan, tokens: int) -> int:
    """Return `tokens`, or the most that a probe has on this device."""
    return min(tokens, _limits(plan).tokens)


def _limits(plan: Plan) -> _Limits:
    return _GPU_LIMITS if plan.on_gpu else _CPU_LIMITS


def token_counts(binding: Binding, plan: Plan, context: BuildContext) -> list[int]:
    """For a linear or MoE kernel: both ends of each bucket in its range, and the sizes that graphs pad steps to."""
    most = context.max_tokens
    if binding.sites == (LM_HEAD,):  # The head sees only the tokens that are sampled from or scored.
        most = min(most, max(plan.max_sequences * plan.step_width, SCORED_AT_ONCE))
    gathered = context.max_tokens // plan.max_step_tokens
    limits = {1: plan.max_sequences} | plan.verify_limits
    graphed = {min(size, limits[width]) * width * gathered for size in plan.graph_batch_sizes for width in limits}
    low, high = binding.tokens
    counts = {*_bucket_ends(most), *graphed, *plan.graph_token_counts, low, high}
    return sorted(count for count in counts if low <= count <= min(high, most))


def _prefill_probes(binding: Binding, plan: Plan, most: int, long: int) -> Iterator[SequenceProbe]:
    """Yield prefill probes. Each size comes as new prompts, and as a mix with a chunk after a long cached prefix."""
    longest = min(_LONGEST_SEQUENCE, plan.context_length)
    low, high = binding.tokens
    for tokens in (each for each in _bucket_ends(most) if low <= each <= high):
        continued = min(tokens - tokens // 3, long)
        for first in ([], [(continued, long)]):
            fresh = tokens - sum(queries for queries, _ in first)
            prompts = [min(longest, fresh - start) for start in range(0, fresh, longest)]
            shapes = (*first, *zip(prompts, prompts, strict=True))
            yield SequenceProbe(shapes[: plan.max_sequences], is_prefill=True)


def _batch_probes(binding: Binding, need: _PhasedNeed, plan: Plan, most: int, long: int) -> Iterator[SequenceProbe]:
    """Decode and verify batches, each of one long sequence and many short ones."""
    # The largest graph of each bucket stands for the others.
    captured = {(size - 1).bit_length(): size for size in plan.graph_batch_sizes}.values()
    for size in sorted({*_bucket_ends(most), *captured}):
        for queries in _query_counts(binding, plan):
            lengths = [long, *islice(cycle(_SHORT_LENGTHS), size - 1)]
            shapes = tuple((queries, max(min(length, long), queries)) for length in lengths)
            for tree in (False, True)[: 1 + (need.mask == "tree" and queries > 1)]:
                yield SequenceProbe(shapes, is_prefill=False, tree=tree)
                if size in captured:
                    yield SequenceProbe(shapes, is_prefill=False, tree=tree, captured=True)
    if isinstance(need, AttentionNeed) and need.allows_cascade and long > 2 * SHARED_PREFIX:
        for size in sorted({min(_SHARING_SEQUENCES, most), most}):
            shapes = tuple(sharing_shapes(size))
            yield SequenceProbe(shapes, is_prefill=False, captured=size in captured, shared_prefix=SHARED_PREFIX)


def _query_counts(binding: Binding, plan: Plan) -> list[int]:
    """Return the query counts to probe. The target and a block draft take each draft length; other drafts vary."""
    if binding.phase == "decode" or plan.speculation is None:
        return [1]
    need = plan.speculation.need
    if binding.role == "target" or (plan.draft and plan.draft.model.block_size):
        return sorted(plan.verify_limits)
    counts = _bucket_ends(min(max(need.draft_tokens, need.top_k), need.width))
    return counts if plan.speculation.adaptive else counts[1:]


def _bucket_ends(most: int) -> list[int]:
    ends = {2**power + extra for power in range(most.bit_length()) for extra in (0, 1)}
    return sorted({end for end in ends if end < most} | {most})


def _bucket(size: int, noun: str) -> str:
    if size <= 2:
        return f"{size} {noun}{'s' * (size > 1)}"
    top = 1 << (size - 1).bit_length()
    return f"{top // 2 + 1:,} to {top:,} {noun}s (tried with {size:,})"
