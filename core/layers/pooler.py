"""Reduces the hidden states of packed texts to one vector each, as sentence-transformers' modules do."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from core.api import AttentionBatch
from core.api.models import Pooling, PoolingMode


@dataclass(frozen=True, slots=True)
class _Mode:
    """A pooling mode, in parts that let a long text be reduced one chunk at a time."""

    reduce: Callable[[Tensor, Tensor, Tensor], Tensor]
    """Takes the hidden states, the tokens' positions and the chunks' starts, and returns float32 for each chunk."""
    merge: Callable[[Tensor, Tensor], Tensor] = torch.add
    """Combines the result of a text's earlier chunks with that of the next."""
    divisor: Callable[[Tensor], Tensor] | None = None
    """Takes the texts' lengths, and returns what their results are finally divided by."""


def _sum(hidden: Tensor, positions: Tensor, starts: Tensor) -> Tensor:
    return torch.segment_reduce(hidden.float(), "sum", offsets=starts, unsafe=True)


def _max(hidden: Tensor, positions: Tensor, starts: Tensor) -> Tensor:
    return torch.segment_reduce(hidden.float(), "max", offsets=starts, unsafe=True)


def _weighted_sum(hidden: Tensor, positions: Tensor, starts: Tensor) -> Tensor:
    return _sum(hidden.float() * (positions[:, None] + 1), positions, starts)


def _first(hidden: Tensor, positions: Tensor, starts: Tensor) -> Tensor:
    return hidden.index_select(0, starts[:-1]).float()


def _last(hidden: Tensor, positions: Tensor, starts: Tensor) -> Tensor:
    return hidden.index_select(0, starts[1:] - 1).float()


_MODES: Mapping[PoolingMode, _Mode] = {
    "cls": _Mode(_first, merge=lambda earlier, later: earlier),
    "lasttoken": _Mode(_last, merge=lambda earlier, later: later),
    "max": _Mode(_max, merge=torch.maximum),
    "mean": _Mode(_sum, divisor=lambda length: length),
    "mean_sqrt_len_tokens": _Mode(_sum, divisor=torch.sqrt),
    "weightedmean": _Mode(_weighted_sum, divisor=lambda length: length * (length + 1) / 2),
}


class Pooler:
    """Turns each step's hidden states into embeddings or scores, in float32 and without waiting for the device."""

    def __init__(self, pooling: Pooling, score: Callable[[Tensor], Tensor]) -> None:
        self._pooling = pooling
        self._modes = [_MODES[name] for name in pooling.modes]
        self._score = score
        self._reduced: list[Tensor] = []
        """Each mode's result for the last step, which the next chunk of the same text builds on."""

    def __call__(self, hidden: Tensor, positions: Tensor, texts: AttentionBatch, continues: bool) -> Tensor:
        """Return a vector for each text so far. If the step `continues`, it has more of the last step's one text."""
        reduced = [mode.reduce(hidden, positions, texts.query_starts) for mode in self._modes]
        if continues:
            reduced = [mode.merge(*both) for mode, *both in zip(self._modes, self._reduced, reduced, strict=True)]
        self._reduced = reduced
        parts = [
            each / mode.divisor(texts.lengths[:, None].float()) if mode.divisor else each
            for mode, each in zip(self._modes, reduced, strict=True)
        ]
        pooled = torch.cat(parts, dim=1)
        if self._pooling.scores:
            scores = self._score(pooled)
            return scores.sigmoid() if self._pooling.sigmoid else scores
        return normalize(pooled) if self._pooling.normalize else pooled
