"""Presents all of a rank's caches in one form, and works out which part of them each other rank holds."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from core.engine.cache.placement import Placement
from core.engine.runner.buffers import Buffer, CacheBuffers
from core.engine.step import NO_INTS, CacheGroup, Ints
from core.plan import Plan

Addressing = CacheGroup | Literal["ring"]


@dataclass(frozen=True, slots=True)
class Region:
    """One tensor of one layer's cache, as uint8 `[rows, any, heads, any]`. What every rank holds counts as one head."""

    name: str
    """The region's name, which is the same on both workers."""
    tensor: Tensor
    addressing: Addressing
    """What a row is: a page or slot of a cache group, or one position in a slot of a convolution's ring buffer."""
    ring_size: int = 0
    history: int = 0
    """How many of a ring's positions belong to the state. The rest are for draft tokens, whose number may differ."""

    @property
    def heads(self) -> int:
        return self.tensor.shape[2]

    @property
    def head_bytes(self) -> int:
        """The size of one head in one row."""
        return self.tensor.shape[1] * self.tensor.shape[3]

    def rows(self, placement: Placement) -> tuple[int, Ints]:
        """Return the rows that hold a request, and the number of the first of them as both workers count."""
        if self.addressing == "full":
            return 0, placement.pages
        if self.addressing == "sliding":
            return len(placement.pages) - len(placement.swa_pages), placement.swa_pages
        if not placement.slot:
            return 0, NO_INTS
        if self.addressing == "state":
            return 0, np.array([placement.slot], np.int32)
        positions = np.arange(placement.length - self.history, placement.length, dtype=np.int32)
        return 0, placement.slot * self.ring_size + positions % self.ring_size


def regions_of(plan: Plan, buffers: CacheBuffers) -> dict[str, Region]:
    """Return the regions of every cache group, in the target and the draft, by name."""
    histories = {site.name: site.conv_width - 1 for site in plan.model.recurrents}
    regions: list[Region] = []
    for group, own in buffers.groups.items():
        for each in own:
            name = f"{each.role} {each.site} {each.name}"
            if each.sections:
                regions += _ring_regions(name, each, histories[each.site])
            else:
                regions.append(Region(name, _as_bytes(each.tensor, each.head_axis), group))
    return {each.name: each for each in regions}


def sources_of(heads: int, rank: int, ranks: int, source_ranks: int) -> Iterator[tuple[int, range]]:
    """Yield each rank of another TP size that this rank must read, with the range of its own heads to read there.

    Every layout lays its ranks' heads end to end over the same whole, and repeats a head only in consecutive places. So
    a head is found at the same fraction of the way along the other layout, without knowing how many are distinct.
    """
    total, offset = heads * ranks, heads * rank
    for source in range(rank * source_ranks // ranks, -(-(rank + 1) * source_ranks // ranks)):
        start, stop = (-(-each * total // source_ranks) - offset for each in (source, source + 1))
        if own := range(max(start, 0), min(stop, heads)):
            yield source, own


def _ring_regions(name: str, ring: Buffer, history: int) -> Iterator[Region]:
    """Split a ring buffer, `[slots, ring_size, channels]`, into its sections. Each channel counts as a head."""
    by_position = _as_bytes(ring.tensor.flatten(0, 1), head_axis=1)
    for index, section in enumerate(by_position.split(list(ring.sections), dim=2)):
        yield Region(f"{name} {index}", section, "ring", ring.tensor.shape[1], history)


def _as_bytes(tensor: Tensor, head_axis: int | None) -> Tensor:
    middle = (1, 1) if head_axis is None else (math.prod(tensor.shape[1:head_axis]), tensor.shape[head_axis])
    return tensor.view(len(tensor), -1).view(torch.uint8).view(len(tensor), *middle, -1)
