"""Route, sort by expert, multiply by gate and up, multiply by down, and sum."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from core.api import BuildContext, ExpertWeights, MoEKernel, MoENeed, Weights
from core.backends.triton.gemm import moe_kernels as kernels
from core.backends.triton.gemm.launch import Launch, aligned, ceil_div
from core.backends.triton.gemm.matmul import Matmul, Matrix, Routes
from core.backends.triton.gemm.tiles import Problem

_SUM_BLOCK = 1024


@dataclass(frozen=True, slots=True)
class Experts:
    gate_up: Matrix
    """Rows of the gate and of the up projection alternate, so that one tile holds both."""
    down: Matrix
    first: int
    routing_bias: Tensor | None


@dataclass(frozen=True, slots=True)
class _Launches:
    """For steps of one size class."""

    tile_tokens: int
    sort: Launch | None
    """None if so few pairs share an expert that each may as well be a tile."""
    gate_up: Matmul
    down: Matmul


class TritonMoE(MoEKernel[Experts]):
    def __init__(self, need: MoENeed, context: BuildContext) -> None:
        super().__init__(need, context)
        self._gate_up = Problem(need.device, need.dtype, need.weight_format, 2 * need.intermediate, need.hidden)
        self._down = replace(self._gate_up, rows=need.hidden, columns=need.intermediate)
        self._by_size = [self._launches(2**size) for size in range(context.max_tokens.bit_length() + 1)]
        self._sum = Launch(
            kernels.sum_pairs,
            need.device,
            WIDTH=need.hidden,
            EXPERTS=need.local_experts,
            TOP_K=need.top_k,
            SHARDED=need.ep_size > 1,
            BLOCK=_SUM_BLOCK,
        )

    def _launches(self, tokens: int) -> _Launches:
        need, pairs = self.need, tokens * self.need.top_k
        # With room to spare, because no step is spread evenly.
        tile_tokens = self._gate_up.tile_tokens(ceil_div(pairs, need.experts) + 1)
        sort, tile_count = None, pairs
        if tokens > 1 and 4 * pairs > need.experts:
            block, warps = (1024, 4) if pairs <= 2048 else (4096, 16)
            sort = Launch(kernels.sort_pairs, need.device, BLOCK_TOKENS=tile_tokens, BLOCK=block, num_warps=warps)
            tile_count = pairs // tile_tokens + need.local_experts

        def matmul(problem: Problem, gated: bool) -> Matmul:
            return Matmul(
                problem,
                self.context,
                tile_tokens,
                tile_count,
                experts=need.local_experts,
                top_k=need.top_k,
                gated=gated,
            )

        return _Launches(tile_tokens, sort, matmul(self._gate_up, gated=True), matmul(self._down, gated=False))

    def prepare(self, weights: ExpertWeights) -> Experts:
        gate_up, down = Matrix.of(_interleaved(weights.gate_up), self._gate_up), Matrix.of(weights.down, self._down)
        return Experts(gate_up, down, weights.first_expert, weights.routing_bias)

    def run(self, weights: Experts, x: Tensor, router_logits: Tensor) -> Tensor:
        need, out = self.need, x.new_empty(x.shape)
        if not (tokens := x.shape[0]):
            return out
        launches, pairs, first = self._by_size[(tokens - 1).bit_length()], tokens * need.top_k, weights.first
        experts, shares = map(aligned, self.context.route(need, router_logits, weights.routing_bias))
        tile_count, tiles, order = pairs, experts, None
        if launches.sort is not None:
            tile_count = pairs // launches.tile_tokens + need.local_experts
            tiles, order = experts.new_empty(3 * tile_count), experts.new_empty(pairs)
            launches.sort((need.local_experts, 1, 1), experts, order, tiles, pairs, first)
        inner = launches.gate_up(weights.gate_up, aligned(x), pairs, tile_count, Routes(tiles, order, None, first))
        outer = launches.down(weights.down, inner, pairs, tile_count, Routes(tiles, order, shares, first))
        self._sum((tokens, ceil_div(need.hidden, _SUM_BLOCK), 1), outer, experts, out, first)
        return out


def _interleaved(gate_up: Weights) -> Weights:
    def alternate(tensor: Tensor) -> Tensor:
        return torch.unflatten(tensor, 1, (2, -1)).transpose(1, 2).flatten(1, 2)

    return replace(gate_up, tensors={suffix: alternate(each) for suffix, each in gate_up.tensors.items()})
