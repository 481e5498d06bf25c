"""Lists the tensors that hold a rank's caches, for whatever copies pages and recurrent states off the device."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor

from core.api import RecurrentNeed, RecurrentState, Role
from core.engine.runner.sequences import Caches
from core.engine.step import CacheGroup

_KV_GROUPS: tuple[CacheGroup, ...] = ("full", "sliding")


@dataclass(frozen=True, slots=True)
class Buffer:
    """One tensor of one layer's cache. It is contiguous, and has a row for each page or slot of its cache group."""

    role: Role
    site: str
    name: str
    tensor: Tensor
    head_axis: int | None
    """The axis that TP ranks divide by heads, or None if every rank holds the same values."""
    sections: tuple[int, ...] = ()
    """If the head axis joins several runs that are each divided among the ranks, this rank's length of each."""

    @property
    def rows(self) -> Tensor:
        """The tensor as uint8 `[pages or slots, bytes]`."""
        return self.tensor.view(len(self.tensor), -1).view(torch.uint8)


class States(Protocol):
    """What `CacheBuffers` needs of `RecurrentStates`."""

    buffers: list[Buffer]

    def settle(self) -> None: ...


class CacheBuffers:
    """All that a rank caches of a sequence, in the target and the draft, which share their page numbers."""

    def __init__(self, caches: Mapping[Role, Caches], states: States | None) -> None:
        self._caches = caches
        self._states = states

    @cached_property
    def groups(self) -> dict[CacheGroup, Sequence[Buffer]]:
        """The buffers of each cache group, by role, site and name. Every KV layout must declare `has_buffers`.

        The plan's groups are all present, though `full` has no buffers if every layer has a sliding window.
        """
        names = _KV_GROUPS[: len(self._caches["target"])]
        found = {name: list(self._kv_buffers(index)) for index, name in enumerate(names)}
        if self._states:
            found["state"] = self._states.buffers
        return {name: sorted(own, key=lambda each: (each.role, each.site, each.name)) for name, own in found.items()}

    def settle(self) -> None:
        """Queue the writes that a launched step has put off. Call it before a copy, after any resampling."""
        if self._states:
            self._states.settle()

    def _kv_buffers(self, group: int) -> Iterator[Buffer]:
        for role, caches in self._caches.items():
            for site, cache in caches[group].items():
                for each in cache.buffers():
                    if each.tensor.numel():
                        yield Buffer(role, site, each.name, each.tensor, each.head_axis)


def state_buffers(site: str, need: RecurrentNeed, state: RecurrentState) -> list[Buffer]:
    """Return the buffers of one recurrent layer: what a snapshot holds."""
    keys, values = need.key_heads * need.key_dim, need.heads * need.value_dim
    channels = (values, keys, keys) if need.variant == "mamba2" else (keys, keys, values)
    return [Buffer("target", site, "conv", state.conv, 2, channels), Buffer("target", site, "ssm", state.ssm, 1)]
