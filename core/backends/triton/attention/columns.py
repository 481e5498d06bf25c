"""Triton helpers that load and store rows whose width need not be a power of two."""

import triton
import triton.language as tl


@triton.jit
def load_columns(rows_ptr: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """Load the first `WIDTH` values after each pointer, padded with zeros to `BLOCK`."""
    columns = tl.arange(0, BLOCK)[None, :]
    if WIDTH == BLOCK:
        values = tl.load(rows_ptr[:, None] + columns)
    else:
        values = tl.load(rows_ptr[:, None] + columns, columns < WIDTH, other=0.0)
    return values


@triton.jit
def store_columns(rows_ptr: tl.tensor, values: tl.tensor, wanted_rows: tl.tensor, WIDTH: tl.constexpr) -> None:
    """Store the first `WIDTH` values of each row for which `wanted_rows` is true."""
    columns = tl.arange(0, values.shape[1])[None, :]
    tl.store(rows_ptr[:, None] + columns, values, wanted_rows[:, None] & (columns < WIDTH))
