"""The configurations of the W4A16 kernels. Tuning tables store their field names.

The defaults come from timings of whole decoder layers on an H200.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

from triton import next_power_of_2

from core.api.kernels.launch import ceil_div, largest_divisor
from core.api.kernels.products import Work
from core_quant_int4.layout import STEP, groups_per_step
from core_quant_int4.variants import Variant

_FEWEST_TOKENS = 16  # The smallest size that `tl.dot` accepts.
_FEWEST_STEPS_IN_A_SPLIT = 4
_BAND = 8
_ROWS, _WARPS = 64, 4
_STEPS_OF_A_WARP = 8
_MOST_STRIP_TOKENS, _MOST_STRIP_WARPS = 2, 16
_MOST_WORDS_IN_A_THREAD = 80
_FEWEST_EXPANDED_TOKENS = 256
_MOST_TILED_TOKENS = 1024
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
    unroll: int
    """The steps in one iteration of the main loop, which waits for its loads once."""


@dataclass(frozen=True, slots=True)
class Strip:
    """A configuration of the GEMV kernel."""

    rows: int
    """The output features per program."""
    warps: int

    @property
    def steps(self) -> int:
        """The most steps that a row may have. Four threads share a step."""
        return _STEPS_OF_A_WARP * self.warps


@dataclass(frozen=True, slots=True)
class Expanded:
    """The candidate that dequantizes the whole matrix for each call, and runs cuBLAS. It has no parameters."""


def tile_tokens(architecture: str, tokens: int) -> int:
    """Return `BLOCK_M` for this many tokens. Only sm90 gets 128: three such stages exceed most GPUs' shared memory."""
    return min(max(1 << (tokens - 1).bit_length(), _FEWEST_TOKENS), 128 if architecture == "sm90" else 64)


def candidates_for(
    architecture: str, variant: Variant, work: Work, multiprocessors: int
) -> Iterator[Tile | Strip | Expanded]:
    """Return every configuration that can run `work`, starting with the default."""
    tiles = _tiles(architecture, work, multiprocessors)
    if variant.act_order:  # Only the tiled GEMM permutes its input.
        return tiles
    strips = _strips(variant, work)
    if work.tokens == 1:
        return chain(strips, tiles)
    if work.tokens > _MOST_TILED_TOKENS:
        return chain(_expansions(work), tiles)
    return chain(tiles, strips, _expansions(work))


def _tiles(architecture: str, work: Work, multiprocessors: int) -> Iterator[Tile]:
    """Yield GEMM configurations: the default, then nearby ones for `core tune` to try."""
    # A program alternates between dequantizing and multiplying, and has only 4 KiB of weights in flight per stage. An
    # SM needs several resident programs to keep both memory and compute busy.
    stages, resident = (4, 4) if work.tile_tokens <= 32 else (3, 2)
    steps, is_hopper = ceil_div(work.columns, STEP), architecture == "sm90"

    def tile(rows: int = _ROWS, warps: int = _WARPS, stages: int = stages, resident: int = resident) -> Tile:
        programs = work.token_tiles * ceil_div(work.rows, rows)
        splits = largest_divisor(steps, min(resident * multiprocessors // programs, steps // _FEWEST_STEPS_IN_A_SPLIT))
        band = _BAND if work.token_tiles >= _BAND and not work.experts and splits == 1 else 1
        unroll = largest_divisor(steps // splits, 2) if is_hopper and work.tile_tokens == _FEWEST_TOKENS else 1
        if is_hopper and work.tile_tokens == 64 and splits > 1:  # An SM then holds only two programs.
            stages += 2
        return Tile(rows, warps, min(stages, steps // splits // unroll + 1), splits, band, unroll)

    yield from (tile(), tile(rows=2 * _ROWS), tile(rows=2 * _ROWS, warps=2 * _WARPS, resident=resident // 2))
    yield from (tile(resident=resident // 2), tile(resident=2 * resident, stages=stages - 1), tile(stages=stages + 2))


def _strips(variant: Variant, work: Work) -> list[Strip]:
    """Return the GEMV configurations whose weights fit in registers, or none if `work` has too many tokens."""
    warps = next_power_of_2(ceil_div(work.columns, _STEPS_OF_A_WARP * STEP))
    if work.ordered or work.tokens > _MOST_STRIP_TOKENS or warps > _MOST_STRIP_WARPS:
        return []
    words = 4 + groups_per_step(variant)
    return [Strip(rows, warps) for rows in (16, 8, 4) if rows * words <= _MOST_WORDS_IN_A_THREAD]


def _expansions(work: Work) -> Iterator[Expanded]:
    """Yield `Expanded` for a linear layer of many tokens, unless its 16-bit copy would take more than 256 MiB."""
    is_small = work.rows * work.columns <= _MOST_EXPANDED_WEIGHTS
    if is_small and work.tokens >= _FEWEST_EXPANDED_TOKENS and not work.experts:
        yield Expanded()
