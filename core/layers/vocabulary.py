"""The vocabulary-parallel embedding and LM head. All shards are of equal size, so the last few may overlap."""

import torch
from torch import Tensor

from core.api import BuildContext, torch_dtype
from core.api.models import PlainTensor
from core.layers.groups import Group
from core.layers.linear import Linear


class Embedding:
    """A token embedding that is sharded by vocabulary. `starts` has the first token of each rank's shard."""

    def __init__(self, weight: Tensor, starts: tuple[int, ...], group: Group) -> None:
        self._weight = weight
        self._group = group
        self._start = starts[group.rank] if starts else 0
        self._owned_from = group.rank * len(weight)
        self.vocabulary = max(starts, default=0) + len(weight)

    def partial(self, tokens: Tensor) -> Tensor:
        """Embed this rank's tokens, with zeros for those of other ranks, so that an all-reduce completes the result."""
        if self._group.size == 1:
            return self._weight.index_select(0, tokens)
        rows = tokens - self._start
        is_foreign = (tokens < self._owned_from) | (rows >= len(self._weight))
        return self._weight.index_select(0, rows.masked_fill_(is_foreign, 0)).masked_fill_(is_foreign[:, None], 0)

    def __call__(self, tokens: Tensor) -> Tensor:
        return self._group.all_reduce(self.partial(tokens))


class AbsentEmbedding:
    """Stands for an embedding on a later pipeline stage, which calls `Model.embed` only to learn the shapes."""

    def __init__(self, described: PlainTensor, context: BuildContext) -> None:
        rows, self._width = described.shape
        self._dtype = torch_dtype(described.dtype) if described.dtype else context.dtype
        self.vocabulary = max(described.starts, default=0) + rows

    def partial(self, tokens: Tensor) -> Tensor:
        return tokens.new_zeros((len(tokens), self._width), dtype=self._dtype)

    def __call__(self, tokens: Tensor) -> Tensor:
        return self.partial(tokens)


def absent_head(x: Tensor) -> Tensor:
    """Stands for the LM head in an embedding model, and on every pipeline stage but the last."""
    raise TypeError("this rank has not loaded the LM head")


class Head:
    """An LM head that is sharded by vocabulary. `starts` has the first token of each rank's shard."""

    def __init__(self, linear: Linear, starts: tuple[int, ...], group: Group) -> None:
        self._linear = linear
        self._group = group
        self._columns = None
        rows = linear.kernel.need.rows
        if starts and starts[-1] < rows * (group.size - 1):
            device = linear.kernel.context.device
            tokens = torch.arange(starts[-1] + rows, device=device)
            self._columns = tokens // rows * rows + tokens - torch.tensor(starts, device=device)[tokens // rows]

    def __call__(self, x: Tensor) -> Tensor:
        """Return the logits of the whole vocabulary. Every rank gets them all, and so samples the same token."""
        logits = self._group.all_gather(self._linear(x))
        if self._group.size == 1:
            return logits
        joined = logits.view(self._group.size, len(x), -1).transpose(0, 1).flatten(1)
        return joined if self._columns is None else joined.index_select(1, self._columns)
