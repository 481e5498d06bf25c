"""Which guesses hold.

The target is sampled at the root, and if a child of the root guessed that token, at that child, and so on down. Every
token is thus the target's own draw. It is also rejection sampling, for guesses that are not themselves random: one is
kept with the probability that the target gives it, and otherwise the draw is from the rest.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from core.engine.sampling.sampler import Sampler
from core.engine.step import NULL_ROW


@dataclass(frozen=True, slots=True)
class Path:
    nodes: Tensor
    """int64 `[requests, depth]`: where each token was sampled."""
    tokens: Tensor
    counts: Tensor

    @property
    def last_tokens(self) -> Tensor:
        return self.tokens.gather(1, self.counts[:, None].long() - 1)[:, 0]


def ancestry(parents: Tensor, depth: int) -> Tensor:
    """`[requests, nodes, nodes]`: each node sees itself and its ancestors."""
    requests, count = len(parents), parents.shape[1] + 1
    above = torch.nn.functional.pad(parents, (1, 0)).long()[:, :, None].expand(-1, -1, count)
    visible = itself = torch.eye(count, dtype=torch.bool, device=parents.device).expand(requests, -1, -1)
    for _ in range(depth - 1):
        visible = itself | visible.gather(1, above)
    return visible.contiguous()


def follow(
    sampler: Sampler, rows: Tensor, lengths: Tensor, logits: Tensor, guesses: Tensor, parents: Tensor, depth: int
) -> Path:
    """`logits` is `[requests, nodes, vocabulary]`. Sampling level by level lets penalties count each token."""
    flat = logits.flatten(0, 1)
    roots = torch.arange(0, len(flat), logits.shape[1], device=logits.device)
    nodes, counts = [torch.zeros_like(roots)], torch.ones_like(rows)
    tokens = [sampler.sample(logits[:, 0].contiguous(), rows, lengths + 1)]
    for level in range(1, depth):
        held, child = ((parents == nodes[-1][:, None]) & (guesses == tokens[-1][:, None])).max(dim=1)
        held &= counts == level
        counts = counts + held
        nodes.append(child + 1)
        # Once a request's guesses have failed, it samples as padding, so that its penalties count nothing more.
        live_rows = torch.where(held, rows, NULL_ROW)
        tokens.append(sampler.sample(flat.index_select(0, roots + nodes[-1]), live_rows, lengths + (level + 1)))
    return Path(torch.stack(nodes, dim=1), torch.stack(tokens, dim=1), counts)
