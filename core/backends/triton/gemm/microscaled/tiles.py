"""Tile-size heuristics for the MXFP4 and MXFP8 GEMM. Those of MXFP4 experts were timed on an H200."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from core.api.kernels.launch import ceil_div
from core.api.kernels.products import Work

_FEWEST_TOKENS = 8
_FEWEST_COLUMNS_IN_A_SPLIT = 512
_BAND = 8


@dataclass(frozen=True, slots=True)
class Tile:
    """A configuration of the GEMM. Tuning tables store these field names."""

    rows: int
    """The output features per tile (`BLOCK_N`), at least 16 for each warp."""
    columns: int
    """The input features per iteration of the main loop (`BLOCK_K`)."""
    stages: int
    warps: int = 4
    splits: int = 1
    """The split-K factor, which is above 1 when there are too few tiles to fill the GPU."""
    band: int = 1
    """The number of token tiles that are scheduled together so that they reuse weights in L2 (`GROUP_SIZE_M`)."""
    halvings: int = 0
    """How many times a tile that its tokens do not fill may be halved. It must be 0 with split-K."""
    registers: int = 0
    """The most registers that a thread may use, so that more programs fit on an SM, or 0 for no limit."""


def tile_tokens(architecture: str, tokens: int) -> int:
    """Return `BLOCK_M` for this many tokens. Only sm90 gets 128, as its tensor cores read them from shared memory."""
    return min(max(1 << (tokens - 1).bit_length(), _FEWEST_TOKENS), 128 if architecture == "sm90" else 64)


def tiles_for(bits: int, work: Work, multiprocessors: int) -> list[Tile]:
    """Return configurations for weights of this many bits: the heuristic's choice first, then others to tune over."""
    shapes = _for_bandwidth(bits, work) if work.tile_tokens <= 32 else _for_arithmetic(work)
    tiles = [_fill_gpu(shape, work, multiprocessors) for shape in shapes]
    return list(dict.fromkeys([tiles[0], *_schedules(tiles[0], work), *tiles[1:]]))


def _for_bandwidth(bits: int, work: Work) -> Iterator[Tile]:
    """Yield tiles for few tokens. A word takes 14 instructions and a step about 100 more, so steps are long."""
    if work.ordered and bits == 4:
        yield Tile(128, 128, stages=4)
    if bits == 4:
        yield Tile(64, 256, stages=3)
    yield Tile(64, 128, stages=6 if bits == 4 else 4)
    yield from (Tile(128, 256, stages=3), Tile(64, 256, stages=3), Tile(128, 128, stages=4, warps=8))
    yield from (Tile(128, 128, stages=3), Tile(64, 128, stages=4))


def _for_arithmetic(work: Work) -> Iterator[Tile]:
    """Yield tiles for many tokens.

    A program alternates between decoding and multiplying, so the tensor cores are busy only if an SM holds several.
    """
    if work.tile_tokens <= 128:
        yield from (Tile(128, 64, stages=4), Tile(128, 64, stages=4, warps=8, registers=128))
        yield from (Tile(256, 128, stages=3, warps=8), Tile(256, 128, stages=3, warps=16))
        yield from (Tile(64, 64, stages=3, registers=128), Tile(128, 128, stages=2))
    else:
        yield from (Tile(128, 64, stages=4, warps=8), Tile(64, 64, stages=2))


def _fill_gpu(tile: Tile, work: Work, multiprocessors: int) -> Tile:
    """Set the fields that depend on how many programs there are, and how full their tiles."""
    programs = work.token_tiles * ceil_div(work.rows, tile.rows)
    tile = _split(tile, work, (3 if work.tile_tokens <= 32 else 1) * multiprocessors // programs)
    if tile.splits == 1 and work.ordered and work.tile_tokens > 32:
        tile = replace(tile, halvings=min(work.tile_tokens // 64, 2))
    if tile.splits == 1 and not work.experts and work.token_tiles >= _BAND:
        tile = replace(tile, band=_BAND)
    return tile


def _schedules(tile: Tile, work: Work) -> Iterator[Tile]:
    """Yield variations of `tile` that keep its shape."""
    if tile.halvings:
        yield replace(tile, halvings=0)
    elif work.tile_tokens <= 32 and not work.ordered:
        yield from (_split(tile, work, splits) for splits in (tile.splits - 1, tile.splits + 1, 2 * tile.splits))


def _split(tile: Tile, work: Work, most: int) -> Tile:
    """Split K at most `most` ways, none of which is empty."""
    steps = ceil_div(work.columns, tile.columns)
    each = ceil_div(steps, max(min(most, work.columns // _FEWEST_COLUMNS_IN_A_SPLIT), 1))
    return replace(tile, splits=ceil_div(steps, each), stages=min(tile.stages, each + 1))
