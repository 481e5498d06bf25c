"""Warm-up steps of every size, so that nothing compiles while serving and the memory left for KV is known."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import numpy as np
import torch

from core.api import MoENeed, dtype_bytes
from core.engine.runner.runner import Runner
from core.engine.step import NULL_REQUEST_INDEX, NULL_SLOT, Chunk, PackedStep, PromptScoring, StateChanges, Step
from core.errors import CoreError
from core.messages import Media
from core.plan import Plan, most_verified_tokens

# Memory kept free for whatever is loaded or captured after the measurement.
_SLACK_BYTES = 2**30
# Steps of other sizes split the allocator's large blocks, and a split block cannot be given back to make a new one.
_FRAGMENTATION = 2
_GRAPH_BYTES_PER_LOGIT = 12
_TRIAL_PREFIX = 8192


def warm_up_and_measure(plan: Plan, make_trial_runner: Callable[[], Runner], largest_media: Iterable[Media]) -> int:
    """Run the warm-up steps on a GPU, and return how many tokens of KV cache fit in the memory that they leave."""
    if not plan.on_gpu:
        return plan.kv.tokens
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    text_peak = _run_trials(make_trial_runner(), plan, largest_media)
    torch.cuda.empty_cache()
    step_bytes = torch.cuda.max_memory_reserved() - torch.cuda.memory_reserved()
    step_bytes += _skewed_dispatch_bytes(plan)
    text_bytes = text_peak - torch.cuda.memory_reserved()  # No graph holds a tower's activations.
    graph_tokens = max(plan.graph_batch_sizes, default=0) * plan.step_width
    if plan.speculation and plan.speculation.adaptive:  # The graphs of all draft lengths share their memory.
        graph_tokens = min(graph_tokens, most_verified_tokens(plan.max_sequences))
    graph_logits = graph_tokens * plan.model.vocab_size
    graph_bytes = graph_logits * _GRAPH_BYTES_PER_LOGIT if plan.is_last_stage else 0
    graph_bytes += _FRAGMENTATION * text_bytes * max(plan.graph_token_counts, default=0) // plan.max_step_tokens
    free = torch.cuda.mem_get_info()[0] - _FRAGMENTATION * step_bytes - graph_bytes - _SLACK_BYTES
    free -= 2 * plan.kv.host.staging_bytes if plan.kv.host else 0
    tokens = min(plan.kv.tokens_within(free - plan.kv.state_bytes), plan.kv.max_tokens)
    if tokens < plan.kv.min_tokens:
        flags = "--context-length or --max-mamba-cache-size" if plan.kv.state else "--context-length"
        raise CoreError(
            f"the GPU's free memory holds {tokens:,} tokens of KV cache, but one full-length request takes "
            f"{plan.kv.min_tokens:,} (the plan expected room for {plan.kv.tokens:,}); "
            f"stop whatever else uses the GPU, or lower {flags}"
        )
    return tokens


def _skewed_dispatch_bytes(plan: Plan) -> int:
    """Estimate what a step takes beyond the trials if a dispatch brings every rank's tokens to this one."""
    dispatched = {each.role for each in plan.bindings if each.kind == "dispatch"}
    sizes = [0.0]
    for each in plan.bindings:
        if isinstance(need := each.need, MoENeed) and each.role in dispatched:
            usually_absent = (1 - 1 / need.ep_size) ** need.top_k
            values = need.top_k * (need.hidden + need.gate_up_rows) + 3 * need.hidden
            sizes.append(usually_absent * plan.max_step_tokens * plan.layout.attention_dp * values)
    return int(max(sizes)) * dtype_bytes(plan.dtype)


def _run_trials(runner: Runner, plan: Plan, largest_media: Iterable[Media]) -> int:
    """Run the steps of text, and then each tower's. Returns the peak of reserved memory before the towers ran."""
    for step in _trial_steps(plan):
        runner.launch(step).wait()
    text_peak = torch.cuda.max_memory_reserved()
    for media in largest_media:
        step = _null_step(plan, 0, 1, cached=0)
        runner.launch(replace(step, chunks=[replace(step.chunks[0], media=(media,))])).wait()
    return text_peak


def _trial_steps(plan: Plan) -> Iterator[Step]:
    """Yield steps of every kernel variant's size. The largest comes first, so that the others reuse its memory."""
    prefix = min(_TRIAL_PREFIX, plan.context_length // 2)
    yield _null_step(plan, plan.max_sequences, plan.chunk_size, cached=0)
    for power in range(plan.chunk_size.bit_length()):
        yield _null_step(plan, 0, 2**power, cached=0)
        yield _null_step(plan, 0, 2**power, cached=prefix)
    if (state := plan.kv.state) and state.track_interval:
        yield from _snapshot_steps(plan)
    for tokens, limit in plan.verify_limits.items():
        powers = {2**power for power in range(limit.bit_length())}
        # The first step has had the most requests, but only at the least number of tokens.
        sizes = sorted(powers | {limit} if tokens > min(plan.verify_limits) else powers, reverse=True)
        steps = [_null_step(plan, size, 0, cached=0) for size in sizes]
        steps.append(_null_step(plan, 1, 0, cached=prefix))  # Outside a graph, short sequences may skip a kernel.
        yield from (replace(step, verify_tokens=tokens) for step in steps)
    # cuBLAS has a kernel for every few sizes in between, and takes milliseconds to load each.
    for power in range(4, plan.chunk_size.bit_length() - 1):
        for quarters in (5, 6, 7):
            yield _null_step(plan, 0, 2**power * quarters // 4, cached=0)


def packed_trial_steps(plan: Plan) -> Iterator[PackedStep]:
    """Yield an embedding model's warm-up steps: of every power of two in tokens, and of several texts."""
    longest = min(plan.chunk_size, plan.context_length)
    lengths = [[2**power] for power in range(longest.bit_length())]
    most = min(plan.chunk_size // longest, plan.kv.tokens // plan.kv.min_tokens, plan.max_sequences)
    for own in ([longest] * most, *lengths):
        counts = np.array(own, np.int32)
        tokens = np.arange(counts.sum(), dtype=np.int32) % plan.model.vocab_size
        yield PackedStep(tokens=tokens, counts=counts, second_segments=counts // 2)


def _snapshot_steps(plan: Plan) -> Iterator[Step]:
    """Yield steps of every size that also take snapshots of recurrent state, at lengths that they never reach."""
    for count in (1, 2, 16):  # Triton compiles a variant for an integer that is 1, or a multiple of 16.
        changes = StateChanges(snapshots={NULL_REQUEST_INDEX: [(0, NULL_SLOT)] * count})
        for power in range(plan.chunk_size.bit_length()):
            yield replace(_null_step(plan, 0, 2**power, cached=0), state=changes)
        for power in range(plan.max_sequences.bit_length()) if plan.speculation and count == 1 else ():
            yield replace(_null_step(plan, 2**power, 0, cached=0), state=changes)


def _null_step(plan: Plan, decoding: int, prompt_tokens: int, cached: int) -> Step:
    """Build a dummy step in which every request reads and writes the null page."""
    nothing, room = np.empty(0, np.int32), plan.context_length - cached
    chunks = []
    for start in range(0, prompt_tokens, room)[: plan.max_sequences]:
        tokens = np.arange(min(room, prompt_tokens - start), dtype=np.int32) % plan.model.vocab_size
        scoring = PromptScoring(0, tokens[:512], 1)
        chunks.append(Chunk(NULL_REQUEST_INDEX, cached, tokens, is_last=False, scoring=scoring))
    rows = np.full(decoding, NULL_REQUEST_INDEX, np.int32)
    return Step(
        admissions=[],
        new_entries=nothing,
        new_pages=nothing,
        decode_rows=rows,
        decode_lengths=np.full_like(rows, cached + plan.step_width),
        chunks=chunks,
        sampled_rows=rows,
        top_logprobs=np.ones_like(rows),
        verify_tokens=min(plan.verify_limits),
    )
