"""Synchronizes DP-attention groups, which schedule separately but share experts, and so must run the same passes."""

from dataclasses import replace

import numpy as np
import torch

from core.engine.step import NO_INTS, NULL_REQUEST_INDEX, Chunk, Step
from core.layers.groups import Group

_NULL_CHUNK = Chunk(NULL_REQUEST_INDEX, 0, np.zeros(1, np.int32), is_last=False, scoring=None)
_EMPTY = Step(
    admissions=[],
    new_entries=NO_INTS,
    new_pages=NO_INTS,
    decode_rows=NO_INTS,
    decode_lengths=NO_INTS,
    chunks=[],
    sampled_rows=NO_INTS,
    top_logprobs=NO_INTS,
)


def sync_dp_step(step: Step | None, cpu_group: Group, speculating: bool) -> Step | None:
    """Exchange step sizes with the other DP-attention groups, so that all run the same forward passes.

    The returned step records the largest group's sizes, which the runner and the MoE layers pad to. If only other
    groups have prompts, it also gets a dummy chunk of one token. Returns None if no group has anything to run.
    """
    step = step or _EMPTY
    own = torch.tensor([[len(step.decode_rows), sum(len(chunk.tokens) for chunk in step.chunks)]])
    decoding, prefilling = cpu_group.all_gather(own).numpy().T
    if not prefilling.any():
        return replace(step, dp_max_batch_size=int(decoding.max())) if decoding.any() else None
    # With speculative decoding, the decoding requests take a separate pass.
    tokens = np.maximum(prefilling, 1) + (0 if speculating else decoding)
    dp_max_batch_size = int(decoding.max()) if speculating else 0
    return replace(
        step, chunks=step.chunks or [_NULL_CHUNK], dp_max_batch_size=dp_max_batch_size, dp_max_tokens=int(tokens.max())
    )
