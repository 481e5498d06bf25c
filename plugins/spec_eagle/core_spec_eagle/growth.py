"""Builds a chain or a tree of draft tokens, starting from the draft hidden states that predict the next token."""

import math

import torch
from torch import Tensor

from core.api import DecodeBatch, DraftModel, DraftTokens, SpeculativeNeed


def grow_chain(count: int, draft: DraftModel, requests: DecodeBatch, hidden_states: Tensor) -> Tensor:
    """Draft a chain of `count` tokens by greedy decoding with the draft model."""
    hidden_states = hidden_states[:, None]
    tokens = [draft.target_tokens(_argmax(draft.logits(hidden_states)))]
    for step in range(count - 1):
        hidden_states = draft.extend(requests, tokens[-1], hidden_states, offset=step)
        tokens.append(draft.target_tokens(_argmax(draft.logits(hidden_states))))
    return torch.cat(tokens, dim=1)


def _argmax(logits: Tensor) -> Tensor:
    """Compute argmax in two stages. Torch uses one thread block per row, which takes 37 µs for a real vocabulary."""
    width = math.gcd(logits.shape[-1], 128)
    maxima, indices = torch.unflatten(logits, -1, (-1, width)).max(dim=-1)
    best = maxima.argmax(dim=-1, keepdim=True)
    return torch.add(indices.gather(-1, best), best, alpha=width)[..., 0]


def grow_tree(need: SpeculativeNeed, draft: DraftModel, requests: DecodeBatch, hidden_states: Tensor) -> DraftTokens:
    """Draft a tree of tokens by beam search, keeping the candidates with the highest cumulative logprobs."""
    k, count = need.top_k, len(hidden_states)
    hidden_states, beam_scores = hidden_states[:, None], hidden_states.new_zeros((count, 1), dtype=torch.float32)
    # Candidates are numbered from 1 in the order that they are generated; 0 is the root.
    beam = torch.zeros_like(beam_scores, dtype=torch.int64)
    visible = torch.zeros((count, 1, 0), dtype=torch.bool, device=hidden_states.device)
    itself = torch.eye(k, dtype=torch.bool, device=hidden_states.device).expand(count, k, k)
    tokens: list[Tensor] = []
    scores: list[Tensor] = []
    parents: list[Tensor] = []
    for step in range(need.depth - 1):
        first = 1 + sum(each.shape[1] for each in tokens)
        best = draft.logits(hidden_states).log_softmax(dim=-1, dtype=torch.float32).topk(k)
        tokens.append(draft.target_tokens(best.indices.flatten(1)))
        # A NaN would sort a child ahead of its parent.
        scores.append((beam_scores[:, :, None] + best.values.nan_to_num(nan=-1e9)).flatten(1))
        parents.append(beam.repeat_interleave(k, dim=1))
        if step < need.depth - 2:
            beam_scores, chosen = scores[-1].topk(k)
            beam, origins = first + chosen, chosen[:, :, None] // k
            visible = torch.cat([visible.gather(1, origins.expand(-1, -1, step * k)), itself], dim=2)
            hidden_states = hidden_states.take_along_dim(origins, dim=1)
            hidden_states = draft.extend(requests, tokens[-1].gather(1, chosen), hidden_states, step * k, visible)
    return _likeliest(need.draft_tokens - 1, *(torch.cat(each, dim=1) for each in (tokens, scores, parents)))


def _likeliest(count: int, tokens: Tensor, scores: Tensor, parents: Tensor) -> DraftTokens:
    """Keep the `count` highest-scoring candidates, and renumber their parents.

    The result is a tree, because no child outscores its parent and the stable sort keeps the parent first in a tie.
    """
    kept = scores.argsort(dim=1, descending=True, stable=True)[:, :count].sort(dim=1).values
    nodes = (kept[:, None] < parents.gather(1, kept)[:, :, None]).sum(dim=2, dtype=torch.int32)
    return DraftTokens(tokens.gather(1, kept), nodes)
