"""The interface between `TiledLinear` or `TiledMoE` and a backend's GEMM kernels. A *product* is one planned GEMM."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar, runtime_checkable

from torch import Tensor

from core.api.linear import QuantizedInput, Weights

Matrix = TypeVar("Matrix")
"""A backend's own representation of a weight matrix, or of the stacked matrices of a layer's experts."""
_Matrix_contra = TypeVar("_Matrix_contra", contravariant=True)


@dataclass(frozen=True, slots=True)
class Work:
    """The shape of a GEMM to plan: one weight matrix, or one per expert, applied to tiles of tokens."""

    rows: int
    """The number of output features (N) of the weight matrix."""
    columns: int
    """The number of input features (K) of the weight matrix."""
    tokens: int
    """The maximum number of tokens in a step that uses this GEMM."""
    tile_tokens: int
    """The number of tokens, or token-expert pairs, in one tile (`BLOCK_M`)."""
    token_tiles: int
    """The maximum number of token tiles in one call."""
    experts: int = 0
    """The number of experts on this rank, or 0 for a linear layer."""
    top_k: int = 0
    """The number of experts per token, or 0 for a linear layer."""
    ordered: bool = False
    """Whether the token-expert pairs are sorted by expert, in which case calls receive `Routes.order`."""
    gated: bool = False
    """Whether this is a MoE layer's gate-up GEMM.

    The gate-up GEMM reads tokens, applies the activation, and writes one row per token-expert pair, in expert order.
    The down GEMM reads those rows, and writes its own in pair order.
    """
    activation: str | None = None
    """The need's `activation` for a MoE layer's first GEMM, and otherwise None.

    For experts without a gate, that GEMM is not `gated`, but reads and writes its rows as the gate-up GEMM does.
    """
    swiglu_limit: float = 0.0
    """The need's `swiglu_limit` for a MoE layer's first GEMM, and otherwise 0."""

    @property
    def eviction_policy(self) -> str:
        """The `eviction_policy` with which a GEMV loads its weights.

        One token reads each weight once. Evicting those first keeps in L2 what the small kernels of every layer need.
        """
        return "evict_first" if self.tokens == 1 else ""


def tuning_key(weight_format: str, dtype: str, work: Work) -> str:
    """Return the `shape` under which tuning tables hold the configuration of a GEMM."""
    role = ", gated" if work.gated else ", up" if work.activation else ""
    experts = f" of {work.experts} experts, top {work.top_k}{role}" if work.experts else ""
    return f"{weight_format} {dtype} {work.rows}x{work.columns}{experts}"


class Routes(NamedTuple):
    """The assignment of token-expert pairs to tiles, for a grouped GEMM. A linear layer passes the defaults."""

    tiles: Tensor | None = None
    """The tiles that `sort_pairs` wrote. If `order` is None, each pair is a tile, and this holds its global expert id.
    """
    order: Tensor | None = None
    """The indices of the token-expert pairs sorted by expert, or None if they were not sorted."""
    shares: Tensor | None = None
    """The top-k weight that multiplies each pair's output. It is set only for the down GEMM."""
    first_expert: int = 0
    """The global id of this rank's first expert."""


class Product(Protocol[_Matrix_contra]):
    """A GEMM that `Products.plan` has configured for one `Work`."""

    def __call__(self, matrix: _Matrix_contra, x: Tensor, count: int, token_tiles: int, routes: Routes) -> Tensor:
        """Multiply `x` by `matrix`, and return `count` rows: one per token, or one per token-expert pair for MoE."""


@runtime_checkable
class QuantizingProduct(Protocol[_Matrix_contra]):
    """A linear layer's `Product` that quantizes its input, and so can take one that is quantized already."""

    def of_quantized(self, matrix: _Matrix_contra, x: QuantizedInput, token_tiles: int) -> Tensor:
        """Multiply `x`, which is in the format that the offer `takes`, by `matrix`."""


class SummingProduct(Product[_Matrix_contra]):
    """The base class of a down GEMM that also sums each token's experts, and so returns one row for each token.

    The sum must leave out the pairs whose experts are on other ranks.
    """


class Products(Protocol[Matrix]):
    """The GEMM kernels that a backend supplies to `TiledLinear` and `TiledMoE`."""

    def tile_tokens(self, tokens: int) -> int:
        """Return the number of tokens per tile to use when a weight matrix is applied to `tokens` tokens."""

    def plan(self, work: Work) -> Product[Matrix]:
        """Choose a kernel configuration for `work`, and return the GEMM that runs it."""

    def prepare(self, weights: Weights, gated: bool) -> Matrix:
        """Repack `weights` for the GEMMs. `gated` is true for a MoE layer's fused gate and up projections."""
