"""Limits a draft model to the tokens that `--speculative-token-map` lists, so that it reads a fraction of the LM head.

The target still samples from the whole vocabulary, so the output does not change.
"""

import logging
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from torch import Tensor
from torch.nn.functional import linear

from core.api import BuildContext
from core.api.models import DraftNetwork, Model
from core.errors import CheckpointError
from core.layers.batch import Batch
from core.layers.groups import Group
from core.utils.paths import typed_path

logger = logging.getLogger(__name__)

_FEATURES_AT_ONCE = 256


def read_token_map(name: str, vocab_size: int, least: int, cpu_group: Group) -> Tensor | None:
    """Read at least `least` token ids from a `torch.save` file, without running any code in it.

    If any rank cannot find the file, all return None, and the draft keeps the whole vocabulary.
    """
    path = _locate(name)
    if not cpu_group.unanimous([path is not None])[0] or path is None:
        logger.warning("--speculative-token-map %s was not found, so the draft uses the whole vocabulary", name)
        return None
    try:
        ids = torch.as_tensor(torch.load(path, map_location="cpu", weights_only=True))
    except Exception as error:  # Unpickling a damaged file can raise anything.
        raise CheckpointError(f"--speculative-token-map {name} is not a list or a tensor that torch saved") from error
    if ids.dim() != 1 or ids.dtype not in (torch.int32, torch.int64) or len(ids := ids.unique()) < least:
        raise CheckpointError(f"--speculative-token-map {name} must be a flat list of {least} or more token ids")
    if ids[0] < 0 or ids[-1] >= vocab_size:
        raise CheckpointError(f"--speculative-token-map {name} has ids outside the model's {vocab_size} tokens")
    return ids


def _locate(name: str) -> Path | None:
    """Find a local file, or else fetch `OWNER/REPOSITORY/FILE` from the hub."""
    if (path := typed_path(name)).is_file():
        return path
    if path.is_absolute() or name.startswith(".") or len(path.parts) < 3:
        return None
    try:
        return Path(hf_hub_download("/".join(path.parts[:2]), "/".join(path.parts[2:])))
    except Exception as error:  # The client's errors have no common base.
        logger.warning("The hub did not provide %s: %s", name, error)
        return None


class MappedTarget:
    """The target as a draft's factory sees it, with an LM head that has only the listed tokens."""

    def __init__(self, model: Model, ids: Tensor, hidden_size: int, context: BuildContext, group: Group) -> None:
        """Copy the tokens' rows of the head, and divide them evenly among the ranks of `group`."""
        self.ids = ids.to(context.device, torch.int32)
        self._model = model
        self._group = group
        self._features_at_once = min(_FEATURES_AT_ONCE, context.max_tokens)
        share = -(-len(ids) // group.size)
        places = torch.arange(share, device=context.device) + group.rank * share
        self._own = self.ids[places.clamp_(max=len(ids) - 1)]
        self._weight = torch.empty((share, hidden_size), dtype=context.dtype, device=context.device)
        self._bias = self._weight.new_empty(share)
        self.copy_head()

    def copy_head(self) -> None:
        """Copy the rows in place, where graphs read them. Every rank must call this, also after a weight update.

        The rows are found by applying the head to unit vectors, which works for every weight format and sharding.
        """
        weight, bias = self._weight, self._bias
        bias.copy_(self._model.logits(weight.new_zeros((1, weight.shape[1])))[0, self._own])
        for start in range(0, weight.shape[1], self._features_at_once):
            columns = weight[:, start : start + self._features_at_once].T
            units = weight.new_zeros((len(columns), weight.shape[1]))
            units.diagonal(start).fill_(1)
            columns.copy_(self._model.logits(units)[:, self._own] - bias)

    def logits(self, hidden_states: Tensor) -> Tensor:
        logits = self._group.all_gather(linear(hidden_states, self._weight, self._bias))
        return logits.view(self._group.size, len(hidden_states), -1).transpose(0, 1).flatten(1)[:, : len(self.ids)]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """The target's class, since a draft's factory may check that it was given a model of its own family."""
        return type(self._model)


class MappedDraft:
    """A `DraftNetwork` that was built on a `MappedTarget`, and whose vocabulary is therefore the listed tokens."""

    def __init__(self, network: DraftNetwork, ids: Tensor) -> None:
        self.project = network.project
        self._network = network
        self._ids = ids

    def __call__(self, tokens: Tensor, hidden_states: Tensor, batch: Batch) -> Tensor:
        return self._network(tokens, hidden_states, batch)

    def logits(self, hidden_states: Tensor) -> Tensor:
        logits = self._network.logits(hidden_states)
        if logits.shape[-1] != len(self._ids):
            raise CheckpointError("this draft does not use the target's `logits`; drop --speculative-token-map")
        return logits

    def target_tokens(self, tokens: Tensor) -> Tensor:
        return self._ids[tokens]
