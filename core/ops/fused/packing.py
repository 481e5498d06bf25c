"""A Triton kernel that packs rows of any number of tensors in one launch, where torch would take two for each."""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 2048
_WORDS = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.int8}


@triton.jit(do_not_specialize=["tiles", "row_words"], do_not_specialize_on_alignment=["rows_ptr"])
def _copy_rows(
    table_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    packed_ptr: tl.tensor,
    tiles: tl.tensor,
    row_words: tl.tensor,
    PACKS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index, entry_ptr = tl.program_id(0) // tiles, table_ptr + tl.program_id(0) % tiles * 4
    address = tl.load(entry_ptr) + tl.load(rows_ptr + index) * tl.load(entry_ptr + 1)
    words = tl.arange(0, BLOCK)
    spread = address.to(tl.pointer_type(packed_ptr.dtype.element_ty)) + words
    packed = packed_ptr + index.to(tl.int64) * row_words + tl.load(entry_ptr + 2) + words
    inside = words < tl.load(entry_ptr + 3)
    if PACKS:
        tl.store(packed, tl.load(spread, inside), inside)
    else:
        tl.store(spread, tl.load(packed, inside), inside)


class FusedRowPacker:
    """The Triton version of `RowPacker`. It copies in the widest words to which every row is aligned."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors = tensors  # The table holds only their addresses.
        widths = [each.shape[1] for each in tensors]
        self.row_bytes = sum(widths)
        self._word = word = math.gcd(max(_WORDS), *widths, *(each.data_ptr() for each in tensors))
        # For each tile of a row: its address in row 0, its tensor's stride, its place in a packed row, and its words.
        table, packed = [], 0
        for tensor, width in zip(tensors, widths, strict=True):
            for start in range(0, width, _BLOCK * word):
                table.append((tensor.data_ptr() + start, width, (packed + start) // word, (width - start) // word))
            packed += width
        self._table = torch.tensor(table, dtype=torch.int64, device=tensors[0].device)

    def pack(self, rows: Tensor, packed: Tensor) -> None:
        self._launch(rows, packed, packs=True)

    def unpack(self, rows: Tensor, packed: Tensor) -> None:
        self._launch(rows, packed, packs=False)

    def _launch(self, rows: Tensor, packed: Tensor, packs: bool) -> None:
        tiles, words = len(self._table), packed.view(_WORDS[self._word])
        row_words = self.row_bytes // self._word
        _copy_rows[(len(rows) * tiles,)](self._table, rows, words, tiles, row_words, PACKS=packs, BLOCK=_BLOCK)
