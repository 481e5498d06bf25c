"""Finds and overwrites the tensors inside nested values, such as what a kernel's `prepare` returns."""

from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from functools import partial
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from core.errors import CheckpointError


def leaves(value: Any) -> Iterator[Any]:
    """Yield everything inside nested dataclasses, mappings, lists, tuples and partials, always in the same order."""
    if isinstance(value, Mapping):
        children = list(value.values())
    elif isinstance(value, list | tuple):
        children = list(value)
    elif isinstance(value, partial):
        children = [value.func, value.args, value.keywords]
    elif is_dataclass(value) and not isinstance(value, type):
        children = [getattr(value, each.name, None) for each in fields(value)]
    else:
        yield value
        return
    for child in children:
        yield from leaves(child)


def dense_tensors(value: Any) -> list[Tensor]:
    """Return the tensors inside `value` that have a storage, which oneDNN's packed ones lack."""
    return [each for each in leaves(value) if isinstance(each, Tensor) and each.layout == torch.strided]


def storages(value: Any) -> set[torch.UntypedStorage]:
    """Return the storages of the tensors inside `value`. A tensor and all its views have the same one."""
    return {each.untyped_storage() for each in dense_tensors(value)}


def overwrite(held: Any, fresh: Any) -> None:
    """Copy each tensor of `fresh` into its counterpart in `held`. The two must be equal in everything else."""
    for old, new in zip_longest(leaves(held), leaves(fresh)):
        if isinstance(old, Tensor) and isinstance(new, Tensor) and (old.shape, old.dtype) == (new.shape, new.dtype):
            if old.layout != torch.strided or old.data_ptr() != new.data_ptr():
                old.copy_(new)
        elif isinstance(old, Tensor) or isinstance(new, Tensor) or old != new:
            raise CheckpointError("the new weights were prepared in another form than the old, so they do not fit")
