"""A ready-made `MoEKernel` for backends that supply only a tiled, grouped GEMM."""

from dataclasses import dataclass
from typing import Generic

from torch import Tensor

from core.api import BuildContext, ExpertWeights, MoEKernel, MoENeed
from core.api.kernels.launch import Launch, aligned, ceil_div
from core.api.kernels.pairs import sort_pairs, sum_pairs
from core.api.kernels.products import Matrix, Product, Products, Routes, SummingProduct, Work

_SUM_BLOCK = 1024


@dataclass(frozen=True, slots=True)
class Experts(Generic[Matrix]):
    """One MoE layer's weights, as `TiledMoE.prepare` returns them."""

    gate_up: Matrix
    """The fused gate and up projections, in the backend's own representation."""
    down: Matrix
    """The down projections, in the backend's own representation."""
    first: int
    """The global id of this rank's first expert."""
    routing_bias: Tensor | None
    """The router's score correction bias, as in `ExpertWeights.routing_bias`."""


@dataclass(frozen=True, slots=True)
class _Launches(Generic[Matrix]):
    """The kernels that `TiledMoE` launches for one power-of-two bucket of token counts."""

    tile_tokens: int
    sort: Launch | None
    """The kernel that sorts token-expert pairs, or None if so few share an expert that each pair is its own tile."""
    gate_up: Product[Matrix]
    down: Product[Matrix]
    down_sums: bool


class TiledMoE(MoEKernel[Experts[Matrix]]):
    """A `MoEKernel` that runs the grouped GEMMs of a `Products`.

    It routes the tokens, sorts the token-expert pairs by expert, runs the gate-up GEMM and the down GEMM, and sums each
    token's top-k outputs.
    """

    def __init__(self, need: MoENeed, context: BuildContext, products: Products[Matrix]) -> None:
        super().__init__(need, context)
        self._products = products
        self._by_size = [self._launches(2**size) for size in range(context.max_tokens.bit_length() + 1)]
        self._sum = Launch(
            sum_pairs,
            WIDTH=need.hidden,
            EXPERTS=need.local_experts,
            TOP_K=need.top_k,
            SHARDED=need.ep_size > 1,
            BLOCK=_SUM_BLOCK,
        )

    def _launches(self, tokens: int) -> _Launches[Matrix]:
        need, pairs = self.need, tokens * self.need.top_k
        # Add one to the average tokens per expert, because routing is never perfectly balanced.
        tile_tokens = self._products.tile_tokens(ceil_div(pairs, need.experts) + 1)
        sort, tile_count = None, pairs
        # A batch-invariant layer always sorts, so that steps of all sizes can run the same compiled GEMM.
        if need.batch_invariant or (tokens > 1 and 4 * pairs > need.experts):
            block, warps = (1024, 4) if pairs <= 2048 else (4096, 16)
            sort = Launch(sort_pairs, BLOCK_TOKENS=tile_tokens, BLOCK=block, num_warps=warps)
            tile_count = pairs // tile_tokens + need.local_experts

        tiles = tokens, tile_tokens, tile_count, need.local_experts, need.top_k, sort is not None
        epilogue = need.gated, need.activation, need.swiglu_limit
        gate_up = self._products.plan(Work(need.gate_up_rows, need.hidden, *tiles, *epilogue))
        down = self._products.plan(Work(need.hidden, need.intermediate, *tiles))
        return _Launches(tile_tokens, sort, gate_up, down, isinstance(down, SummingProduct))

    def prepare(self, weights: ExpertWeights) -> Experts[Matrix]:
        """Repack one layer's gate-up and down weights with `Products.prepare`."""
        gate_up = self._products.prepare(weights.gate_up, gated=self.need.gated)
        down = self._products.prepare(weights.down, gated=False)
        return Experts(gate_up, down, weights.first_expert, weights.routing_bias)

    def run(self, weights: Experts[Matrix], x: Tensor, router_logits: Tensor) -> Tensor:
        """Route `x` with `BuildContext.route`, and pass it to `run_routed`."""
        if not x.shape[0]:
            return x.new_empty(x.shape)
        return self.run_routed(weights, x, *self.context.route(self.need, router_logits, weights.routing_bias))

    def run_routed(self, weights: Experts[Matrix], x: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> Tensor:
        """Run the grouped GEMMs planned for the token count of `x`."""
        need = self.need
        if not (tokens := x.shape[0]):
            return x.new_empty(x.shape)
        launches, pairs, first = self._by_size[(tokens - 1).bit_length()], tokens * need.top_k, weights.first
        experts, topk_weights = aligned(expert_ids), aligned(expert_weights)
        tile_count, tiles, order = pairs, experts, None
        if launches.sort is not None:
            tile_count = pairs // launches.tile_tokens + need.local_experts
            tiles, order = experts.new_empty(3 * tile_count), experts.new_empty(pairs)
            launches.sort((need.local_experts, 1, 1), experts, order, tiles, pairs, first)
        inner = launches.gate_up(weights.gate_up, aligned(x), pairs, tile_count, Routes(tiles, order, None, first))
        outer = launches.down(weights.down, inner, pairs, tile_count, Routes(tiles, order, topk_weights, first))
        if launches.down_sums:
            return outer
        out = x.new_empty(x.shape)
        self._sum((tokens, ceil_div(need.hidden, _SUM_BLOCK), 1), outer, experts, out, first)
        return out
