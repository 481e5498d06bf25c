"""Decides which draft tokens are accepted.

The target is sampled at the root of the draft tree. If a child of the root holds that token, the child is accepted and
the target is sampled there, and so on down. Every output token is thus the target's own sample. For deterministic draft
tokens this equals rejection sampling: each is accepted with the probability that the target gives it, and otherwise the
sample comes from the remaining tokens.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from core.engine.sampling.sampler import Sampler
from core.engine.step import NULL_REQUEST_INDEX


@dataclass(frozen=True, slots=True)
class AcceptedPath:
    """Each request's path through its draft tree: the accepted draft tokens, then one token of the target's own."""

    nodes: Tensor
    """The tree node at which each token was sampled, as int64 `[requests, depth]`."""
    tokens: Tensor
    counts: Tensor
    """How many of each request's `tokens` are real."""

    @property
    def last_tokens(self) -> Tensor:
        return self.tokens.gather(1, self.counts[:, None].long() - 1)[:, 0]


def tree_mask(parents: Tensor, depth: int) -> Tensor:
    """Return the draft tree's attention mask, `[requests, nodes, nodes]`: each node sees itself and its ancestors."""
    requests, count = len(parents), parents.shape[1] + 1
    above = torch.nn.functional.pad(parents, (1, 0)).long()[:, :, None].expand(-1, -1, count)
    visible = itself = torch.eye(count, dtype=torch.bool, device=parents.device).expand(requests, -1, -1)
    for _ in range(depth - 1):
        visible = itself | visible.gather(1, above)
    return visible.contiguous()


def accept_draft_tokens(
    sampler: Sampler, rows: Tensor, lengths: Tensor, logits: Tensor, draft_tokens: Tensor, parents: Tensor, depth: int
) -> AcceptedPath:
    """Sample the target down each request's draft tree, for as long as the draft tokens match the samples.

    `logits` is `[requests, nodes, vocabulary]`. Sampling level by level lets the penalties count each token.
    """
    flat = logits.flatten(0, 1)
    roots = torch.arange(0, len(flat), logits.shape[1], device=logits.device)
    nodes, counts = [torch.zeros_like(roots)], torch.ones_like(rows)
    tokens = [sampler.sample(logits[:, 0].contiguous(), rows, lengths + 1)]
    for level in range(1, depth):
        accepted, child = ((parents == nodes[-1][:, None]) & (draft_tokens == tokens[-1][:, None])).max(dim=1)
        accepted &= counts == level
        counts = counts + accepted
        nodes.append(child + 1)
        # After a rejection a request samples as padding, so that its penalties count no more tokens.
        live_rows = torch.where(accepted, rows, NULL_REQUEST_INDEX)
        tokens.append(sampler.sample(flat.index_select(0, roots + nodes[-1]), live_rows, lengths + (level + 1)))
    return AcceptedPath(torch.stack(nodes, dim=1), torch.stack(tokens, dim=1), counts)
