"""Tile-size heuristics for the tiled GEMM. The configurations are the best of about 450 timed on an H200."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from core.api import GPUS_WITHOUT_FP8, NVFP4, UNQUANTIZED, dtype_bytes
from core.api.kernels.launch import ceil_div, largest_divisor
from core.api.kernels.products import Work
from core.backends.triton.gemm import FP8_FORMATS

_FEWEST_TOKENS = 16  # The smallest size that `tl.dot` accepts.
_FEWEST_STEPS_IN_A_SPLIT = 8
_BAND = 8
_SCALE_BLOCK = 128
_MOST_ROWS = 256


@dataclass(frozen=True, slots=True)
class Problem:
    """The GPU architecture and data types of a GEMM, which its configuration depends on besides its shape."""

    architecture: str
    dtype: str
    weight_format: str

    @property
    def in_fp8(self) -> bool:
        """Whether activations are quantized to FP8. If not, quantized weights are dequantized in the kernel."""
        return self.weight_format in FP8_FORMATS and self.architecture not in GPUS_WITHOUT_FP8

    @property
    def weight_bytes(self) -> int:
        """The size in bytes of one stored weight element, which in NVFP4 holds two values."""
        return dtype_bytes(self.dtype) if self.weight_format == UNQUANTIZED else 1

    def tile_tokens(self, tokens: int) -> int:
        """Return `BLOCK_M` for this many tokens. FP8 needs a second accumulator for scaling, which halves its tiles."""
        most = 128 if self.architecture == "sm90" and not self.in_fp8 else 64
        return min(max(1 << (tokens - 1).bit_length(), _FEWEST_TOKENS), most)


@dataclass(frozen=True, slots=True)
class Tile:
    """A configuration of the tiled GEMM. Tuning tables store these field names."""

    tokens: int
    """The tokens per tile (`BLOCK_M`)."""
    rows: int
    """The output features per tile (`BLOCK_N`)."""
    columns: int
    """The input features per iteration of the main loop (`BLOCK_K`)."""
    stages: int
    warps: int = 4
    splits: int = 1
    """The split-K factor, which is above 1 when there are too few tiles to fill the GPU."""
    span: int = 1
    """The number of output-feature tiles per program, which is above 1 when K is too short to fill the pipeline."""
    band: int = 1
    """The number of token tiles that are scheduled together so that they reuse weights in L2 (`GROUP_SIZE_M`)."""

    @property
    def transposed(self) -> bool:
        """Whether to compute `w @ x.T`. Hopper's MMA needs 64 rows on the left, so fewer tokens go on the right."""
        return self.tokens < 64


def tiles_for(problem: Problem, work: Work, multiprocessors: int) -> Iterator[Tile]:
    """Yield GEMM configurations: the heuristic's choice first, then nearby ones for `core tune` to try."""
    wide_programs = work.token_tiles * ceil_div(work.rows, 128)
    shape = _default_tile(problem, work.tile_tokens, _is_busy(work, multiprocessors))
    if problem.in_fp8 and _streams_many_experts(work, multiprocessors):
        yield _fill_gpu(Tile(work.tile_tokens, 128, 128, stages=4), problem, work, multiprocessors)
    yield (default := _fill_gpu(shape, problem, work, multiprocessors))
    for neighbour in _neighbours(shape, problem):
        yield _fill_gpu(neighbour, problem, work, multiprocessors)
    steps = ceil_div(work.columns, default.columns)
    if default.splits > 1:
        yield from (
            replace(default, splits=largest_divisor(steps, most)) for most in (default.splits - 1, 2 * default.splits)
        )
    elif default.span > 1 or default.band > 1:
        yield replace(default, span=1, band=1)
    elif wide_programs < 2 * multiprocessors:
        yield replace(default, splits=largest_divisor(steps, 2))


def beats_cublas(problem: Problem, work: Work) -> bool:
    """Return whether the tiled GEMM is expected to be faster than cuBLAS, which launches later and splits K apart."""
    return problem.architecture == "sm90" and problem.dtype != "float32" and work.tokens <= _FEWEST_TOKENS


def _streams_many_experts(work: Work, multiprocessors: int) -> bool:
    """Return whether `work` is a few tokens on each of so many experts that wide tiles, which start fewer, are best."""
    is_long = work.columns > 4 * _SCALE_BLOCK
    return work.ordered and work.tile_tokens == _FEWEST_TOKENS and is_long and _is_busy(work, multiprocessors)


def _neighbours(shape: Tile, problem: Problem) -> Iterator[Tile]:
    """Yield variations of `shape` to tune over. An FP8 tile must stay within one scale block."""
    is_blocked = problem.weight_format in FP8_FORMATS
    yield replace(shape, rows=shape.rows // 2)
    if 2 * shape.rows <= (_SCALE_BLOCK if is_blocked else _MOST_ROWS):
        yield replace(shape, rows=2 * shape.rows, stages=min(shape.stages, 3))
    if not is_blocked:
        yield replace(shape, columns=shape.columns // 2, stages=shape.stages + 1)
        yield replace(shape, columns=2 * shape.columns, stages=max(shape.stages - 1, 2))
    yield from (replace(shape, stages=shape.stages + more) for more in (-1, 1))
    yield replace(shape, warps=4 if shape.warps == 8 else 8)


def unsplit_tile(shape: Tile | None, problem: Problem, work: Work, multiprocessors: int) -> Tile:
    """Schedule tiles of this `shape`, or by default of the heuristic's, without split-K."""
    shape = shape or _default_tile(problem, work.tile_tokens, _is_busy(work, multiprocessors))
    return replace(_fill_gpu(shape, problem, work, multiprocessors), splits=1)


def _is_busy(work: Work, multiprocessors: int) -> bool:
    return work.token_tiles * ceil_div(work.rows, 128) >= 1.5 * multiprocessors


def _fill_gpu(tile: Tile, problem: Problem, work: Work, multiprocessors: int) -> Tile:
    """Set the split-K factor, span and band, so that there are enough programs to fill the GPU and their pipelines."""
    row_tiles, steps = ceil_div(work.rows, tile.rows), ceil_div(work.columns, tile.columns)
    programs = work.token_tiles * row_tiles
    tile = replace(tile, stages=min(tile.stages, steps + 1))
    if programs < 0.75 * multiprocessors:
        most = min(int(2.25 * multiprocessors / programs), steps // _FEWEST_STEPS_IN_A_SPLIT)
        return replace(tile, splits=largest_divisor(steps, most))
    if problem.in_fp8 and steps <= 4:
        tile = replace(tile, span=largest_divisor(row_tiles, min(programs // (8 * multiprocessors), 16 // steps)))
    return replace(tile, band=_BAND) if work.token_tiles >= _BAND and not work.experts else tile


def _default_tile(problem: Problem, tokens: int, is_busy: bool) -> Tile:
    """Return the default tile sizes. `is_busy` means that wide tiles would still fill the GPU."""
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
