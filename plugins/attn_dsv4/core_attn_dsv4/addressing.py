"""What the PyTorch code shares: a batch's sequences on the host, the slots of positions, and RoPE."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from core.api import CompressedBatch


@dataclass(frozen=True, slots=True)
class Sequence:
    """One sequence of a batch. Its queries are at the positions from `first` to `length`."""

    start: int
    """The index of its first query among the batch's."""
    first: int
    length: int
    window_pages: Tensor
    entry_pages: Tensor


def sequences_of(batch: CompressedBatch) -> Iterator[Sequence]:
    """Yield each sequence of a batch. This syncs with the device."""
    sequences, starts = batch.sequences, batch.sequences.query_starts.tolist()
    for row, length, start, stop in zip(
        sequences.rows.tolist(), sequences.lengths.tolist(), starts[:-1], starts[1:], strict=True
    ):
        yield Sequence(start, length - (stop - start), length, sequences.page_table[row], batch.entry_table[row])


def slots_of(positions: Tensor, pages: Tensor, page_size: int) -> Tensor:
    """Return the slots of `positions`, given the sequence's row of a page table."""
    return pages[positions // page_size] * page_size + positions % page_size


def angles_at(cos_sin: Tensor, positions: Tensor) -> Tensor:
    """Return the RoPE table's rows for `positions`, which for draft tokens may lie past its end."""
    return cos_sin[positions.clamp(max=len(cos_sin) - 1)]


def rotate(x: Tensor, angles: Tensor, inverse: bool = False) -> Tensor:
    """Turn adjacent pairs of the last values of `x` by `angles`, which are rows of the RoPE table."""
    width, (cos, sin) = angles.shape[-1], angles.chunk(2, dim=-1)
    even, odd, sin = x[..., -width::2], x[..., 1 - width :: 2], -sin if inverse else sin
    turned = torch.stack([even * cos - odd * sin, odd * cos + even * sin], dim=-1).flatten(-2)
    return torch.cat([x[..., :-width], turned], dim=-1)
