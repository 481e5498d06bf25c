"""The batch-invariant configurations of the tiled GEMM. They come from reasoning, not from timings or a tuning table.

An output's bits depend only on the order in which its products are summed, and on the instruction that sums them. So
there is no split-K, no GEMV and no cuBLAS, and the compiler contracts nothing into an FMA.

- Where Hopper reads both operands from shared memory, every tile takes K in the same steps of one `wgmma`, whose
  result depends neither on the tile's size nor on which operand is the left one. There the tile follows the step.
- Elsewhere the compiler may pick another instruction for another tile, or permute K within a tile to suit decoded
  weights. There one tile serves steps of every size.
"""

from dataclasses import replace

from core.api import UNQUANTIZED, LinearNeed, MoENeed
from core.api.kernels.launch import ceil_div
from core.api.kernels.products import Work
from core.backends.triton.gemm.tiles import Problem, Tile, unsplit_tile

_ONE_TILE_TOKENS = 64
_ENOUGH_PROGRAMS = 0.7
"""The fraction of the SMs that a tile must keep busy. Narrower tiles keep more busy, but reread the activations."""
_TILES = {
    16: (Tile(16, 64, 128, stages=4),),
    32: (Tile(32, 64, 128, stages=4),),
    64: (Tile(64, 128, 64, stages=4), Tile(64, 64, 128, stages=5), Tile(64, 32, 128, stages=6)),
    128: (Tile(128, 256, 64, stages=4, warps=8), Tile(128, 128, 64, stages=5, warps=8)),
}
"""Hopper's tiles for 16-bit weights, by their tokens, the widest first. Each has at least the 64 rows of a `wgmma`."""
_LONE_STAGES = 7
"""The stages of a tile of few tokens that has an SM to itself, and so must keep more bytes in flight."""


class InvariantTiles:
    """Chooses the tiles of one batch-invariant layer."""

    def __init__(self, need: LinearNeed | MoENeed, problem: Problem, multiprocessors: int) -> None:
        self._need, self._problem, self._multiprocessors = need, problem, multiprocessors
        self._is_16_bit = problem.weight_format == UNQUANTIZED and problem.dtype != "float32"
        self._varies = problem.architecture == "sm90" and (self._is_16_bit or problem.in_fp8)

    def tile_tokens(self, tokens: int) -> int:
        """Return `BLOCK_M` for this many tokens."""
        if not self._varies:
            return _ONE_TILE_TOKENS
        usual = self._problem.tile_tokens(tokens)
        if isinstance(self._need, LinearNeed) and not self._fills(ceil_div(tokens, 128), self._need.rows, 128):
            return min(usual, 64)
        return usual

    def tile(self, work: Work) -> Tile:
        """Return the configuration for `work`, whose `tile_tokens` came from this object."""
        return unsplit_tile(self._shape(work), self._problem, work, self._multiprocessors)

    def _shape(self, work: Work) -> Tile | None:
        if not self._varies:
            return _one_tile(self._problem)
        if not self._is_16_bit:
            return None
        tiles = _TILES[work.tile_tokens]
        tile = next((each for each in tiles if self._fills(work.token_tiles, work.rows, each.rows)), tiles[-1])
        is_alone = work.token_tiles * ceil_div(work.rows, tile.rows) <= self._multiprocessors
        return replace(tile, stages=_LONE_STAGES) if tile.transposed and is_alone else tile

    def _fills(self, token_tiles: int, rows: int, tile_rows: int) -> bool:
        return token_tiles * ceil_div(rows, tile_rows) >= _ENOUGH_PROGRAMS * self._multiprocessors


def _one_tile(problem: Problem) -> Tile:
    """Return a tile that fits the shared memory of every GPU. With FP8 activations, a step is one scale group."""
    if problem.dtype == "float32":
        return Tile(_ONE_TILE_TOKENS, 64, 32, stages=2)
    return Tile(_ONE_TILE_TOKENS, 64, 128 if problem.in_fp8 else 64, stages=4)
