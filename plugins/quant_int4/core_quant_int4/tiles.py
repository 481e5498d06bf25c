"""Tile-size heuristics for the W4A16 GEMM, derived from GPU limits and a few timings on an H200."""

from dataclasses import dataclass

from core.api.kernels.launch import ceil_div, largest_divisor
from core.api.kernels.products import Work
from core_quant_int4.layout import STEP

_FEWEST_TOKENS = 16  # The smallest size that `tl.dot` accepts.
_FEWEST_STEPS_IN_A_SPLIT = 4
_BAND = 8
_ROWS, _WARPS = 64, 4


@dataclass(frozen=True, slots=True)
class Tile:
    """A configuration of the W4A16 GEMM."""

    rows: int
    """The output features per tile (`BLOCK_N`)."""
    warps: int
    stages: int
    splits: int
    """The split-K factor."""
    band: int
    """The number of token tiles that are scheduled together so that they reuse weights in L2 (`GROUP_SIZE_M`)."""


def tile_tokens(architecture: str, tokens: int) -> int:
    """Return `BLOCK_M` for this many tokens. Only sm90 gets 128: three such stages exceed most GPUs' shared memory."""
    return min(max(1 << (tokens - 1).bit_length(), _FEWEST_TOKENS), 128 if architecture == "sm90" else 64)


def choose_tile(work: Work, multiprocessors: int) -> Tile:
    """Choose the GEMM configuration for `work`, on a GPU with this many SMs."""
    # A program alternates between dequantizing and multiplying, and has only 4 KiB of weights in flight per stage. An
    # SM needs several resident programs to keep both memory and compute busy.
    stages, resident = (4, 4) if work.tile_tokens <= 32 else (3, 2)
    steps, programs = ceil_div(work.columns, STEP), work.token_tiles * ceil_div(work.rows, _ROWS)
    splits = largest_divisor(steps, min(resident * multiprocessors // programs, steps // _FEWEST_STEPS_IN_A_SPLIT))
    band = _BAND if work.token_tiles >= _BAND and not work.experts and splits == 1 else 1
    return Tile(_ROWS, _WARPS, stages=min(stages, steps // splits + 1), splits=splits, band=band)
