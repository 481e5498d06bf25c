"""How a product is cut into programs. The shapes follow from the GPUs' limits, and from a few timings on an H200."""

from dataclasses import dataclass

from core.api.kernels.launch import ceil_div, largest_divisor
from core.api.kernels.products import Work
from core_quant_int4.layout import STEP

_FEWEST_TOKENS = 16  # That `tl.dot` takes.
_FEWEST_STEPS_IN_A_SPLIT = 4
_BAND = 8
_ROWS, _WARPS = 64, 4


@dataclass(frozen=True, slots=True)
class Tile:
    rows: int
    warps: int
    stages: int
    splits: int
    """This many programs share the columns."""
    band: int
    """This many tiles of tokens run side by side, and so find each other's weights in the cache."""


def tile_tokens(architecture: str, tokens: int) -> int:
    """Three stages of 128 tokens take more shared memory than most GPUs have."""
    return min(max(1 << (tokens - 1).bit_length(), _FEWEST_TOKENS), 128 if architecture == "sm90" else 64)


def choose_tile(work: Work, multiprocessors: int) -> Tile:
    # A program decodes and multiplies by turns, and has only 4 KiB of weights on their way for each stage. It takes
    # several on a multiprocessor to keep both its memory and its arithmetic busy.
    stages, resident = (4, 4) if work.tile_tokens <= 32 else (3, 2)
    steps, programs = ceil_div(work.columns, STEP), work.token_tiles * ceil_div(work.rows, _ROWS)
    splits = largest_divisor(steps, min(resident * multiprocessors // programs, steps // _FEWEST_STEPS_IN_A_SPLIT))
    band = _BAND if work.token_tiles >= _BAND and not work.experts and splits == 1 else 1
    return Tile(_ROWS, _WARPS, stages=min(stages, steps // splits + 1), splits=splits, band=band)
