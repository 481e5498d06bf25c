"""The Triton kernel that turns a router's logits into experts and weights. `eager.route` defines it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from core.api.kernels.launch import await_inputs, launches_early


@triton.jit
def _scores(logits: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(logits))
    # Adding 1 would round away most of a small value, so its logarithm is then a series.
    log1p = tl.where(small < 1e-2, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
    return tl.sqrt(tl.maximum(logits, 0.0) + log1p)


@triton.jit(do_not_specialize_on_alignment=["tokens_ptr"])
def _route(
    logits_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    table_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    experts_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    scale: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    await_inputs(BRIEF=True)
    token, choices = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_K)
    logits_ptr += token * EXPERTS
    if table_ptr is not None:
        chosen = tl.load(table_ptr + tl.load(tokens_ptr + token) * TOP_K + choices, choices < TOP_K, other=0)
    else:
        experts = tl.arange(0, BLOCK_EXPERTS)
        real = experts < EXPERTS
        ranks = _scores(tl.load(logits_ptr + experts, real, other=0.0)) + tl.load(bias_ptr + experts, real, other=0.0)
        # NaN must still choose distinct, real experts: kernels index weights by them.
        ranks = tl.where(real, tl.where(ranks == ranks, ranks, 0.0), -float("inf"))
        chosen = tl.zeros([BLOCK_K], tl.int32)
        for choice in tl.static_range(TOP_K):
            best = tl.argmax(ranks, 0)
            chosen = tl.where(choices == choice, best, chosen)
            ranks = tl.where(experts == best, -float("inf"), ranks)
    weights = tl.where(choices < TOP_K, _scores(tl.load(logits_ptr + chosen)), 0.0)
    tl.store(experts_ptr + token * TOP_K + choices, chosen, choices < TOP_K)
    tl.store(weights_ptr + token * TOP_K + choices, weights * (scale / (tl.sum(weights) + 1e-20)), choices < TOP_K)


def route(
    logits: Tensor, bias: Tensor | None, table: Tensor | None, tokens: Tensor, top_k: int, scale: float
) -> tuple[Tensor, Tensor]:
    count, experts = logits.shape
    weights, chosen = logits.new_empty((count, top_k)), logits.new_empty((count, top_k), dtype=torch.int32)
    _route[(count,)](
        logits,
        bias,
        table,
        None if table is None else tokens.contiguous(),
        chosen,
        weights,
        float(scale),
        EXPERTS=experts,
        TOP_K=top_k,
        BLOCK_EXPERTS=triton.next_power_of_2(experts),
        BLOCK_K=triton.next_power_of_2(top_k),
        num_warps=1,
        launch_pdl=launches_early(),
    )
    return chosen, weights
