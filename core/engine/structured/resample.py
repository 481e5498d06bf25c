"""Enforces grammars on a step's tokens by resampling them, after the step and outside its CUDA graph.

A step samples every request without a mask. A request with a grammar is then sampled again from the same logits,
masked, and its original tokens serve as draft tokens: those that the masked samples repeat are kept, along with the
first sample that differs. A sample depends only on the seed and the position, so the text is what masking inside the
step would have given.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from core.engine.runner.launched import Sampled
from core.engine.runner.sequences import DeviceSequences
from core.engine.sampling.acceptance import accept_draft_tokens
from core.engine.sampling.sampler import Sampler
from core.engine.step import Ints
from core.engine.transfer import upload, upload_ints

_NO_DRAFT_TOKEN = -1
_BITS = 1 << np.arange(8, dtype=np.uint8)


def draft_tokens_of(part: Sampled, indices: list[int]) -> list[list[int]]:
    """Return each chosen request's tokens but the last. Only speculation has any, and only then does this sync."""
    if part.counts is None:
        return [[] for _ in indices]
    tokens, counts = part.tokens.cpu().numpy(), part.counts.cpu().numpy()
    return [tokens[index, : counts[index] - 1].tolist() for index in indices]


def resample(
    part: Sampled,
    chosen: Ints,
    paths: list[list[int]],
    masks: NDArray[np.uint8],
    sampler: Sampler,
    state: DeviceSequences,
) -> Tensor:
    """Resample the requests at the `chosen` indices of `part`, updating its tokens and the device's state in place.

    `paths` are the draft tokens that may be kept, and `masks` has the grammar's mask before and after each. Returns how
    many tokens each request now has from this step, or 0 for a request that is unchanged.
    """
    device, (count, depth, _), width = part.tokens.device, masks.shape, part.tokens.shape[1]
    padded = [token for path in paths for token in path + [_NO_DRAFT_TOKEN] * (depth - 1 - len(path))]
    indices, rows, draft_tokens = upload_ints([chosen, part.step.sampled_rows[chosen], padded], device)
    counts = torch.ones_like(rows) if part.counts is None else part.counts[indices]
    sampler.retract(rows, part.tokens[indices], state.arange[:width] < counts[:, None])

    logits = part.logits_of(indices).view(count, width, -1)[:, :depth]
    logits = logits.masked_fill(_forbidden(masks, logits.shape[2], device), -torch.inf)
    before = state.requests(rows)
    lengths, chain = before.lengths - counts, state.arange[None, : depth - 1]
    path = accept_draft_tokens(sampler, rows, lengths, logits, draft_tokens.view(count, depth - 1), chain, depth)

    part.tokens[indices, :depth] = path.tokens
    if part.counts is not None:
        part.counts[indices] = path.counts
    last_tokens = path.last_tokens
    state.advance(rows, lengths + path.counts, last_tokens)
    return path.counts * ((path.counts != counts) | (last_tokens != before.last_tokens))


def _forbidden(masks: NDArray[np.uint8], vocab_size: int, device: torch.device) -> Tensor:
    """Unpack bitmasks of the allowed tokens into a boolean tensor of the forbidden ones."""
    bits = upload(masks, device)[..., None] & upload(_BITS, device)
    return bits.flatten(2)[:, :, :vocab_size] == 0
