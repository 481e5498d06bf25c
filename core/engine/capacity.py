"""The KV pool's real size: what is free once the weights are loaded and the largest step has run."""

from collections.abc import Callable

import numpy as np
import torch

from core.engine.runner import Runner
from core.engine.step import NULL_ROW, Chunk, PromptScoring, Step
from core.errors import CoreError
from core.plan import Plan

# For what is loaded or captured after the measurement, and for fragmentation.
_SLACK_BYTES = 768 * 2**20
_GRAPH_BYTES_PER_LOGIT = 12


def measure_kv_tokens(plan: Plan, make_trial_runner: Callable[[], Runner]) -> int:
    if not plan.on_gpu:
        return plan.kv.tokens
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    make_trial_runner().launch(_largest_step(plan)).wait()
    torch.cuda.empty_cache()
    step_bytes = torch.cuda.max_memory_reserved() - torch.cuda.memory_reserved()
    graph_bytes = max(plan.graph_batch_sizes, default=0) * plan.model.vocab_size * _GRAPH_BYTES_PER_LOGIT
    free = torch.cuda.mem_get_info()[0] - step_bytes - graph_bytes - _SLACK_BYTES
    tokens = min(max(free, 0) // plan.kv.bytes_per_token, plan.kv.max_tokens)
    tokens -= tokens % plan.kv.page_size
    if tokens < plan.kv.min_tokens:
        raise CoreError(
            f"the GPU's free memory holds {tokens:,} tokens of KV cache, but one full-length request takes "
            f"{plan.kv.min_tokens:,} (the plan expected room for {plan.kv.tokens:,}); "
            "stop whatever else uses the GPU, or lower --context-length"
        )
    return tokens


def _largest_step(plan: Plan) -> Step:
    """A full batch beside a full chunk, all on the null page."""
    nothing = np.empty(0, np.int32)
    chunks = []
    for start in range(0, plan.chunk_size, plan.context_length)[: plan.max_sequences]:
        tokens = np.zeros(min(plan.context_length, plan.chunk_size - start), np.int32)
        chunks.append(Chunk(NULL_ROW, 0, tokens, is_last=False, scoring=PromptScoring(0, tokens[:512], 1)))
    rows = np.full(plan.max_sequences, NULL_ROW, np.int32)
    return Step(
        admissions=[],
        new_entries=nothing,
        new_pages=nothing,
        decode_rows=rows,
        decode_lengths=np.ones_like(rows),
        chunks=chunks,
        sampled_rows=rows,
        alternatives=np.ones_like(rows),
    )
