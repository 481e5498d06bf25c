"""One pipeline stage of a model, which takes its input from one buffer and leaves its output in another.

Transfers between stages touch only those buffers. So a stage's forward pass holds no send or receive, and each stage
warms up and captures its CUDA graphs on its own.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from core.api import BuildContext
from core.api.models import Model
from core.layers.batch import Batch
from core.layers.model import LanguageModel

_ALIGNMENT_BYTES = 16


class Activations:
    """A buffer for what passes between two layers. Each token's part of every tensor is in one row of bytes."""

    def __init__(self, like: Sequence[Tensor], tokens: int) -> None:
        """Make room for `tokens` rows of tensors that are otherwise like those in `like`."""
        sizes = [each[0].nbytes for each in like]
        *starts, width = accumulate((size + -size % _ALIGNMENT_BYTES for size in sizes), initial=0)
        self.rows = torch.zeros((tokens, width), dtype=torch.uint8, device=like[0].device)
        self._views = [
            self.rows[:, start : start + size].view(each.dtype).view(tokens, *each.shape[1:])
            for each, start, size in zip(like, starts, sizes, strict=True)
        ]

    def read(self, tokens: int) -> list[Tensor]:
        """Return a copy of each tensor's first rows, which layers may then update in place."""
        return [view[:tokens].clone(memory_format=torch.contiguous_format) for view in self._views]

    def write(self, tensors: Sequence[Tensor]) -> None:
        for view, tensor in zip(self._views, tensors, strict=True):
            if (tensor.shape[1:], tensor.dtype) != (view.shape[1:], view.dtype):
                raise ValueError("a pipelined family's layers must keep the shapes and dtypes that `embed` returns")
            view[: len(tensor)].copy_(tensor)


class StageModel(LanguageModel):
    """A model that has only one stage's layers. `inbox` takes the place of its `embed`, and `outbox` of `finish`."""

    def __init__(self, model: Model, context: BuildContext, is_first: bool, is_last: bool) -> None:
        super().__init__(model)
        self.has_head = is_last
        token = torch.zeros(1, dtype=torch.int32, device=context.device)
        x, self._carried = model.embed(token, Batch(token, token, [], {}))
        like = _flattened(x, self._carried)
        self.inbox = None if is_first else Activations(like, context.max_tokens)
        self.outbox = None if is_last else Activations(like, context.max_tokens)
        if self.inbox:
            self._embed = self._read_inbox
        if self.outbox:
            self._finish = self._write_outbox

    def _read_inbox(self, tokens: Tensor, batch: object) -> tuple[Tensor, Any]:
        assert self.inbox is not None
        x, *carried = self.inbox.read(len(tokens))
        if self._carried is None or isinstance(self._carried, Tensor):
            return x, carried[0] if carried else None
        return x, getattr(self._carried, "_make", type(self._carried))(carried)  # A named tuple keeps its names.

    def _write_outbox(self, x: Tensor, carried: Any) -> tuple[Tensor, Tensor]:
        """Store the stage's result, and return a byte for each token in place of the hidden states."""
        assert self.outbox is not None
        self.outbox.write(_flattened(x, carried))
        placeholder = self.outbox.rows[: len(x), :1]
        return placeholder, placeholder


def _flattened(x: Tensor, carried: Any) -> list[Tensor]:
    return [x, *(() if carried is None else [carried] if isinstance(carried, Tensor) else carried)]
