"""Packs the same rows of many tensors into one buffer, as a KV page is gathered from all layers, and unpacks them."""

from collections.abc import Iterator, Sequence
from typing import Protocol

from torch import Tensor


class RowPacker(Protocol):
    """Packs rows of contiguous uint8 matrices. A packed row is that row of each in turn, with nothing between them."""

    row_bytes: int

    def pack(self, rows: Tensor, packed: Tensor) -> None:
        """Copy the int64 `rows` of the tensors to `packed`, a uint8 vector of `len(rows) * row_bytes`."""

    def unpack(self, rows: Tensor, packed: Tensor) -> None:
        """Copy `packed` to the `rows` of the tensors, which must be distinct."""


class EagerRowPacker:
    """The `RowPacker` in plain torch."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors = tensors
        self.row_bytes = sum(each.shape[1] for each in tensors)

    def pack(self, rows: Tensor, packed: Tensor) -> None:
        for tensor, part in self._parts(packed):
            part.copy_(tensor.index_select(0, rows))

    def unpack(self, rows: Tensor, packed: Tensor) -> None:
        for tensor, part in self._parts(packed):
            tensor.index_copy_(0, rows, part)

    def _parts(self, packed: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        parts = packed.view(-1, self.row_bytes).split([each.shape[1] for each in self._tensors], dim=1)
        return zip(self._tensors, parts, strict=True)


def make_packer(tensors: Sequence[Tensor], fused: bool) -> RowPacker:
    """Return the Triton packer if `fused`, or else the plain torch one. Only the former imports Triton."""
    if not fused:
        return EagerRowPacker(tensors)
    from core.ops.fused.packing import FusedRowPacker

    return FusedRowPacker(tensors)
