"""Triton kernels for MoE routing: for the router's logits, and for top-k expert ids and weights."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from core.api import MoENeed
from core.api.kernels.launch import await_inputs, launches_early
from core.ops import eager

# For more tokens than this, cuBLAS computes the logits faster.
_MOST_SCORED_TOKENS = 8
_TILE = 16


@triton.jit
def _score(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    logits_ptr: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    expert, token, columns = tl.program_id(0), tl.program_id(1), tl.arange(0, BLOCK)
    weights = tl.load(weight_ptr + expert * WIDTH + columns, columns < WIDTH, other=0.0)
    bias = 0.0 if bias_ptr is None else tl.load(bias_ptr + expert)
    await_inputs(BRIEF=True)
    x = tl.load(x_ptr + token * WIDTH + columns, columns < WIDTH, other=0.0)
    logit = tl.sum(x.to(tl.float32) * weights.to(tl.float32)) + bias
    tl.store(logits_ptr + token * tl.num_programs(0) + expert, logit)


def router_logits(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    tokens, (experts, width) = x.shape[0], weight.shape
    if tokens > _MOST_SCORED_TOKENS:
        return eager.router_logits(x, weight, bias)
    logits, block = x.new_empty((tokens, experts), dtype=torch.float32), triton.next_power_of_2(width)
    _score[experts, tokens](x, weight, bias, logits, WIDTH=width, BLOCK=block, launch_pdl=launches_early())
    return logits


@triton.jit(do_not_specialize=["count"])
def _score_tile(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    logits_ptr: tl.tensor,
    count: tl.tensor,
    EXPERTS: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    await_inputs(BRIEF=True)
    tokens = (tl.program_id(0) * TILE + tl.arange(0, TILE)).to(tl.int64)[:, None]
    experts = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    logits = tl.zeros([TILE, TILE], tl.float32)
    for start in range(0, WIDTH, BLOCK):
        across, down = start + tl.arange(0, BLOCK)[None, :], start + tl.arange(0, BLOCK)[:, None]
        x = tl.load(x_ptr + tokens * WIDTH + across, (tokens < count) & (across < WIDTH), other=0.0)
        weights = tl.load(weight_ptr + experts * WIDTH + down, (experts < EXPERTS) & (down < WIDTH), other=0.0)
        if x.dtype != weights.dtype:
            x, weights = x.to(tl.float32), weights.to(tl.float32)
        logits = tl.dot(x, weights, logits, input_precision="ieee")
    if bias_ptr is not None:
        logits += tl.load(bias_ptr + experts, experts < EXPERTS)
    tl.store(logits_ptr + tokens * EXPERTS + experts, logits, (tokens < count) & (experts < EXPERTS))


def tiled_router_logits(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A batch-invariant `router_logits`, which runs one compiled kernel for any number of tokens."""
    tokens, (experts, width) = x.shape[0], weight.shape
    logits = x.new_empty((tokens, experts), dtype=torch.float32)
    _score_tile[triton.cdiv(tokens, _TILE), triton.cdiv(experts, _TILE)](
        x, weight, bias, logits, tokens, EXPERTS=experts, WIDTH=width, TILE=_TILE, BLOCK=512 // weight.itemsize,
        launch_pdl=launches_early(),
    )  # fmt: skip
    return logits


@triton.jit
def _route(
    logits_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    experts_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    routed_scale: tl.tensor,
    GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    KEPT_GROUPS: tl.constexpr,
    TOP_K: tl.constexpr,
    SIGMOID: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    BLOCK_MEMBERS: tl.constexpr,
) -> None:
    await_inputs(BRIEF=True)
    EXPERTS: tl.constexpr = GROUPS * GROUP_SIZE
    LOWEST: tl.constexpr = -float("inf")
    token = tl.program_id(0).to(tl.int64)
    groups, members = tl.arange(0, BLOCK_GROUPS), tl.arange(0, BLOCK_MEMBERS)
    experts = groups[:, None] * GROUP_SIZE + members[None, :]
    real = (groups[:, None] < GROUPS) & (members[None, :] < GROUP_SIZE)
    logits = tl.load(logits_ptr + token * EXPERTS + experts, real, other=LOWEST)
    if SIGMOID:
        scores = tl.sigmoid(logits)
    else:
        scores = tl.exp(logits - tl.max(logits))
        scores /= tl.sum(scores)
    ranks = scores if bias_ptr is None else scores + tl.load(bias_ptr + experts, real, other=0.0)
    # NaN must still choose distinct, real experts: kernels index weights by them.
    ranks = tl.where(real, tl.where(ranks == ranks, ranks, 0.0), LOWEST)

    if KEPT_GROUPS < GROUPS:
        group_scores, best = tl.max(ranks, 1, return_indices=True)
        if SIGMOID:
            group_scores += tl.max(tl.where(members[None, :] == best[:, None], LOWEST, ranks), 1)
        ties = (group_scores[None, :] == group_scores[:, None]) & (groups[None, :] < groups[:, None])
        places = tl.sum(((group_scores[None, :] > group_scores[:, None]) | ties).to(tl.int32), 1)
        ranks = tl.where(places[:, None] < KEPT_GROUPS, ranks, LOWEST)

    # Rank by integers in the order of the floats, since a warp finds the largest integer in one instruction.
    bits = ranks.to(tl.int32, bitcast=True)
    keys, ids = bits ^ (bits >> 31 & 0x7FFFFFFF), tl.where(real, experts, EXPERTS)
    choices = tl.full(keys.shape, TOP_K, tl.int32)
    for choice in tl.static_range(TOP_K):
        is_best = ids == tl.min(tl.where(keys == tl.max(keys), ids, EXPERTS))
        choices, keys = tl.where(is_best, choice, choices), tl.where(is_best, -0x80000000, keys)
    is_chosen = choices < TOP_K
    if RENORMALIZE:
        scores /= tl.sum(tl.where(is_chosen, scores, 0.0)) + 1e-20
    tl.store(experts_ptr + token * TOP_K + choices, experts, is_chosen)
    tl.store(weights_ptr + token * TOP_K + choices, scores * routed_scale, is_chosen)


def route(need: MoENeed, logits: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    weights = logits.new_empty((len(logits), need.top_k))
    experts = torch.empty_like(weights, dtype=torch.int32)
    group_size = need.experts // need.groups
    _route[(len(logits),)](
        logits,
        bias,
        experts,
        weights,
        float(need.routed_scale),
        GROUPS=need.groups,
        GROUP_SIZE=group_size,
        KEPT_GROUPS=need.kept_groups,
        TOP_K=need.top_k,
        SIGMOID=need.routing == "sigmoid_biased",
        RENORMALIZE=need.routing != "softmax",
        BLOCK_GROUPS=triton.next_power_of_2(need.groups),
        BLOCK_MEMBERS=triton.next_power_of_2(group_size),
        num_warps=1,
        launch_pdl=launches_early(),
    )
    return experts, weights
