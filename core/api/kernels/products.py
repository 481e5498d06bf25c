"""What `TiledLinear` and `TiledMoE` ask of a matrix kernel."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

from torch import Tensor

from core.api.linear import Weights

Matrix = TypeVar("Matrix")
_Matrix_contra = TypeVar("_Matrix_contra", contravariant=True)


@dataclass(frozen=True, slots=True)
class Work:
    """A `[rows, columns]` matrix, or one for each of `experts`, against up to `token_tiles` tiles of `tile_tokens`."""

    rows: int
    columns: int
    tokens: int
    """The most in a step."""
    tile_tokens: int
    token_tiles: int
    experts: int = 0
    top_k: int = 0
    ordered: bool = False
    """Its `Routes` have an `order`."""
    gated: bool = False
    """It takes tokens to pairs in expert order, and activates them. The experts' other product takes those to pairs."""


class Routes(NamedTuple):
    """Which pairs of a token and a choice meet which expert. A linear layer has none of this."""

    tiles: Tensor | None = None
    """As `sort_pairs` leaves them. Without `order`, each pair is a tile, and this holds its expert."""
    order: Tensor | None = None
    shares: Tensor | None = None
    first_expert: int = 0


class Product(Protocol[_Matrix_contra]):
    def __call__(self, matrix: _Matrix_contra, x: Tensor, count: int, token_tiles: int, routes: Routes) -> Tensor:
        """`count` is of the tokens, or of the pairs."""


class Products(Protocol[Matrix]):
    def tile_tokens(self, tokens: int) -> int:
        """How many tokens a tile should hold, when a matrix meets this many."""

    def plan(self, work: Work) -> Product[Matrix]: ...

    def prepare(self, weights: Weights, gated: bool) -> Matrix:
        """`gated` weights are the experts' gates and up projections."""
