from dataclasses import dataclass

from core.backends.triton.gemm import FP8_FORMATS, WITHOUT_FP8


@dataclass(frozen=True, slots=True)
class Problem:
    architecture: str
    dtype: str
    weight_format: str
    rows: int
    columns: int


@dataclass(frozen=True, slots=True)
class Tile:
    tokens: int
    rows: int
    columns: int
    warps: int = 4
    stages: int = 3
    splits: int = 1
    span: int = 1
    band: int = 1
    swap: bool = False
    tma: int = 0
    mode: str = "bits"
    ahead: bool = False


def choose_tile(problem: Problem, tokens: int, token_tiles: int, multiprocessors: int) -> Tile:
    if problem.dtype == "float32":
        return Tile(tokens, 64, 32, stages=2)
    if problem.weight_format in FP8_FORMATS and problem.architecture not in WITHOUT_FP8:
        return Tile(
            tokens, 64 if tokens <= 32 else 128, 128, 8 if tokens == 128 else 4, swap=tokens <= 32, mode="quantized"
        )
    return Tile(tokens, 64, 128, swap=True) if tokens <= 32 else Tile(tokens, 128, 64, 8 if tokens == 128 else 4)
