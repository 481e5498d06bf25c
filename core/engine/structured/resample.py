"""Holds a step's tokens to their grammars, after the step and outside its graph.

A step samples every row freely. A row that has a grammar is then sampled again from the same logits, masked, and its
first tokens serve as guesses: those that the masked draws repeat are kept, with the first draw that differs. A draw
depends on the seed and the position alone, so the text is what masking inside the step would have given.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from core.engine.runner.launched import Sampled
from core.engine.runner.sequences import DeviceSequences
from core.engine.sampling.acceptance import follow
from core.engine.sampling.sampler import Sampler
from core.engine.step import Ints
from core.engine.transfer import upload, upload_ints

_NO_GUESS = -1
_BITS = 1 << np.arange(8, dtype=np.uint8)


def draft_tokens_of(part: Sampled, indices: list[int]) -> list[list[int]]:
    """Each row's tokens but the last. Only speculation has any, and only then does this wait for the device."""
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
    """Change the tokens and counts at the `chosen` indices, and what the device knows of those rows.

    `paths` are the guesses that may be kept, and `masks` hold before and after each. Returns how many tokens each
    row now has from this step, or 0 for a row that is unchanged.
    """
    device, (count, depth, _), width = part.tokens.device, masks.shape, part.tokens.shape[1]
    padded = [token for path in paths for token in path + [_NO_GUESS] * (depth - 1 - len(path))]
    indices, rows, guesses = upload_ints([chosen, part.step.sampled_rows[chosen], padded], device)
    counts = torch.ones_like(rows) if part.counts is None else part.counts[indices]
    sampler.retract(rows, part.tokens[indices], state.counting[:width] < counts[:, None])

    logits = part.logits_of(indices).view(count, width, -1)[:, :depth]
    logits = logits.masked_fill(_forbidden(masks, logits.shape[2], device), -torch.inf)
    before = state.requests(rows)
    lengths, chain = before.lengths - counts, state.counting[None, : depth - 1]
    path = follow(sampler, rows, lengths, logits, guesses.view(count, depth - 1), chain, depth)

    part.tokens[indices, :depth] = path.tokens
    if part.counts is not None:
        part.counts[indices] = path.counts
    last_tokens = path.last_tokens
    state.advance(rows, lengths + path.counts, last_tokens)
    return path.counts * ((path.counts != counts) | (last_tokens != before.last_tokens))


def _forbidden(masks: NDArray[np.uint8], vocab_size: int, device: torch.device) -> Tensor:
    bits = upload(masks, device)[..., None] & upload(_BITS, device)
    return bits.flatten(2)[:, :, :vocab_size] == 0
