"""How a product is cut into programs. The shapes are the best of some 450 that were timed on an H200."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from core.api import GPUS_WITHOUT_FP8, NVFP4, UNQUANTIZED, dtype_bytes
from core.api.kernels.launch import ceil_div, largest_divisor
from core.api.kernels.products import Work
from core.backends.triton.gemm import FP8_FORMATS

_FEWEST_TOKENS = 16  # That `tl.dot` takes.
_FEWEST_STEPS_IN_A_SPLIT = 8
_BAND = 8
_SCALE_BLOCK = 128
_MOST_ROWS = 256


@dataclass(frozen=True, slots=True)
class Problem:
    architecture: str
    dtype: str
    weight_format: str

    @property
    def in_fp8(self) -> bool:
        """Whether inputs are rounded to meet the weights. If not, the weights are decoded to meet the inputs."""
        return self.weight_format in FP8_FORMATS and self.architecture not in GPUS_WITHOUT_FP8

    @property
    def weight_bytes(self) -> int:
        """Of one stored element, which in NVFP4 is two values."""
        return dtype_bytes(self.dtype) if self.weight_format == UNQUANTIZED else 1

    def tile_tokens(self, tokens: int) -> int:
        """FP8 keeps a second accumulator, to scale, so its tiles are half the size."""
        most = 128 if self.architecture == "sm90" and not self.in_fp8 else 64
        return min(max(1 << (tokens - 1).bit_length(), _FEWEST_TOKENS), most)


@dataclass(frozen=True, slots=True)
class Tile:
    tokens: int
    rows: int
    columns: int
    """Of one step."""
    stages: int
    warps: int = 4
    splits: int = 1
    """This many programs share the columns, when there are too few tiles to fill the GPU."""
    span: int = 1
    """One program takes this many tiles of rows, when each has too few steps to fill a pipeline."""
    band: int = 1
    """This many tiles of tokens run side by side, and so find each other's weights in the cache."""

    @property
    def transposed(self) -> bool:
        """Hopper's matrix instruction wants 64 rows on the left, so few tokens go on the right."""
        return self.tokens < 64


def tiles_for(problem: Problem, work: Work, multiprocessors: int) -> Iterator[Tile]:
    """The best guess, and then its neighbours, for `core tune`."""
    wide_programs = work.token_tiles * ceil_div(work.rows, 128)
    shape = _shape(problem, work.tile_tokens, is_busy=wide_programs >= 1.5 * multiprocessors)
    yield (guess := _spread(shape, problem, work, multiprocessors))
    for neighbour in _neighbours(shape, problem):
        yield _spread(neighbour, problem, work, multiprocessors)
    steps = ceil_div(work.columns, guess.columns)
    if guess.splits > 1:
        yield from (
            replace(guess, splits=largest_divisor(steps, most)) for most in (guess.splits - 1, 2 * guess.splits)
        )
    elif guess.span > 1 or guess.band > 1:
        yield replace(guess, span=1, band=1)
    elif wide_programs < 2 * multiprocessors:
        yield replace(guess, splits=largest_divisor(steps, 2))


def _neighbours(shape: Tile, problem: Problem) -> Iterator[Tile]:
    """An FP8 tile must lie within one block of scales."""
    is_blocked = problem.weight_format in FP8_FORMATS
    yield replace(shape, rows=shape.rows // 2)
    if 2 * shape.rows <= (_SCALE_BLOCK if is_blocked else _MOST_ROWS):
        yield replace(shape, rows=2 * shape.rows, stages=min(shape.stages, 3))
    if not is_blocked:
        yield replace(shape, columns=shape.columns // 2, stages=shape.stages + 1)
        yield replace(shape, columns=2 * shape.columns, stages=max(shape.stages - 1, 2))
    yield from (replace(shape, stages=shape.stages + more) for more in (-1, 1))
    yield replace(shape, warps=4 if shape.warps == 8 else 8)


def _spread(tile: Tile, problem: Problem, work: Work, multiprocessors: int) -> Tile:
    """Makes enough programs to fill the GPU, and long enough ones to fill their pipelines."""
    row_tiles, steps = ceil_div(work.rows, tile.rows), ceil_div(work.columns, tile.columns)
    programs = work.token_tiles * row_tiles
    tile = replace(tile, stages=min(tile.stages, steps + 1))
    if programs < 0.75 * multiprocessors:
        most = min(int(2.25 * multiprocessors / programs), steps // _FEWEST_STEPS_IN_A_SPLIT)
        return replace(tile, splits=largest_divisor(steps, most))
    if problem.in_fp8 and steps <= 4:
        tile = replace(tile, span=largest_divisor(row_tiles, min(programs // (8 * multiprocessors), 16 // steps)))
    return replace(tile, band=_BAND) if work.token_tiles >= _BAND and not work.experts else tile


def _shape(problem: Problem, tokens: int, is_busy: bool) -> Tile:
    if problem.dtype == "float32":
        return Tile(tokens, 64, 32, stages=2)
    if problem.in_fp8:
        if tokens == 64 and is_busy:
            return Tile(tokens, 128, 128, stages=3)
        return Tile(tokens, 64, 128, stages=6 if tokens == 16 else 5)
    if tokens <= 32:
        return Tile(tokens, 64, 256, stages=3) if problem.weight_format == NVFP4 else Tile(tokens, 64, 128, stages=4)
    if tokens == 64:
        return Tile(tokens, 128, 64, stages=4)
    if problem.weight_format == UNQUANTIZED:
        return Tile(tokens, 256, 64, stages=4, warps=8)
    return Tile(tokens, 128, 64, stages=3, warps=8)
