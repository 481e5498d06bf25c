"""The configurations of the W4A16 kernels. Tuning tables store their field names.

The default tile comes from GPU limits and a few timings on an H200. The others run only where `core tune` chose them.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from core.api.kernels.launch import ceil_div, largest_divisor
from core.api.kernels.products import Work
from core_quant_int4.layout import STEP

_FEWEST_TOKENS = 16  # The smallest size that `tl.dot` accepts.
_FEWEST_STEPS_IN_A_SPLIT = 4
_BAND = 8
_ROWS, _WARPS = 64, 4
_MOST_STRIP_TOKENS = 2
_MOST_WORDS_IN_A_THREAD = 128
_FEWEST_EXPANDED_TOKENS = 256
_MOST_EXPANDED_WEIGHTS = 2**27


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


@dataclass(frozen=True, slots=True)
class Strip:
    """A configuration of the GEMV kernel."""

    rows: int
    """The output features per program."""
    warps: int

    @property
    def steps(self) -> int:
        """The steps that a program covers with one load. Four threads share a step."""
        return 8 * self.warps


@dataclass(frozen=True, slots=True)
class Expanded:
    """The candidate that dequantizes the whole matrix for each call, and runs cuBLAS. It has no parameters."""


def tile_tokens(architecture: str, tokens: int) -> int:
    """Return `BLOCK_M` for this many tokens. Only sm90 gets 128: three such stages exceed most GPUs' shared memory."""
    return min(max(1 << (tokens - 1).bit_length(), _FEWEST_TOKENS), 128 if architecture == "sm90" else 64)


def tiles_for(work: Work, multiprocessors: int) -> Iterator[Tile]:
    """Yield GEMM configurations for a GPU with this many SMs: the default, then nearby ones for `core tune` to try."""
    # A program alternates between dequantizing and multiplying, and has only 4 KiB of weights in flight per stage. An
    # SM needs several resident programs to keep both memory and compute busy.
    stages, resident = (4, 4) if work.tile_tokens <= 32 else (3, 2)
    steps = ceil_div(work.columns, STEP)

    def tile(rows: int = _ROWS, warps: int = _WARPS, stages: int = stages, resident: int = resident) -> Tile:
        programs = work.token_tiles * ceil_div(work.rows, rows)
        splits = largest_divisor(steps, min(resident * multiprocessors // programs, steps // _FEWEST_STEPS_IN_A_SPLIT))
        band = _BAND if work.token_tiles >= _BAND and not work.experts and splits == 1 else 1
        return Tile(rows, warps, min(stages, steps // splits + 1), splits, band)

    yield from (tile(), tile(rows=2 * _ROWS), tile(rows=2 * _ROWS, warps=2 * _WARPS, resident=resident // 2))
    yield from (tile(resident=resident // 2), tile(resident=2 * resident, stages=stages - 1), tile(stages=stages + 2))


def strips_for(work: Work) -> Iterator[Strip]:
    """Yield the GEMV configurations whose weights fit in registers, or none if `work` has too many tokens."""
    if work.ordered or work.tokens > _MOST_STRIP_TOKENS:
        return
    steps = ceil_div(work.columns, STEP)
    for strip in (Strip(rows, warps) for rows in (4, 8, 16) for warps in (1, 2, 4)):
        is_idle = strip.warps > 1 and strip.steps >= 2 * steps
        if not is_idle and 4 * strip.rows * ceil_div(steps, strip.steps) <= _MOST_WORDS_IN_A_THREAD:
            yield strip


def expansions_for(work: Work) -> Iterator[Expanded]:
    """Yield `Expanded` for a linear layer of many tokens, unless its 16-bit copy would take more than 256 MiB."""
    is_small = work.rows * work.columns <= _MOST_EXPANDED_WEIGHTS
    if is_small and work.tokens >= _FEWEST_EXPANDED_TOKENS and not work.experts:
        yield Expanded()
