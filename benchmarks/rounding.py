"""Measure how far rounding alone moves the logprobs of a block-FP8 MoE model, by position in the prompt.

Two plain-torch passes run the same random weights, at Qwen3-30B-A3B's sizes. Both are right: they differ only in
whether an expert's activation is rounded to BF16 before it is quantized. No code of core's runs, so the gaps are
rounding and nothing else. It takes about 20 minutes on two CPU cores.
"""

import argparse

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, scaled_dot_product_attention, silu

HIDDEN, HEADS, KV_HEADS, HEAD_DIM, ROPE_BASE = 2048, 32, 4, 128, 1e6
EXPERTS, TOP_K, INTERMEDIATE, VOCABULARY = 128, 8, 768, 151_936
PASSES, BLOCK, FP8_MAX = 2, 128, 448


def weight(rows: int, columns: int) -> Tensor:
    """Draw a matrix. Each is used once, so the model never has to fit in memory."""
    return torch.empty(columns, rows).normal_(0, 0.02)


def bf16(x: Tensor) -> Tensor:
    return x.bfloat16().float()


def fp8(x: Tensor) -> Tensor:
    blocks = x.unflatten(-1, (-1, BLOCK))
    scales = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-10) / FP8_MAX
    return ((blocks / scales).to(torch.float8_e4m3fn).float() * scales).flatten(-2)


def norm(x: Tensor) -> Tensor:
    return bf16(rms_norm(x, x.shape[-1:], eps=1e-6))


def rope(x: Tensor) -> Tensor:
    angles = torch.outer(torch.arange(x.shape[-2]), ROPE_BASE ** -(torch.arange(0, HEAD_DIM, 2) / HEAD_DIM))
    first, second = x.chunk(2, -1)
    cos, sin = angles.cos(), angles.sin()
    return bf16(torch.cat([first * cos - second * sin, second * cos + first * sin], -1))


def attention(x: Tensor) -> Tensor:
    x = fp8(x)
    q, k, v = (
        bf16(x @ weight(heads * HEAD_DIM, HIDDEN)).unflatten(-1, (heads, HEAD_DIM)).transpose(1, 2)
        for heads in (HEADS, KV_HEADS, KV_HEADS)
    )
    out = scaled_dot_product_attention(rope(norm(q)), rope(norm(k)), v, is_causal=True, enable_gqa=True)
    return bf16(fp8(bf16(out).transpose(1, 2).flatten(2)) @ weight(HIDDEN, HEADS * HEAD_DIM))


def experts(x: Tensor) -> Tensor:
    """Run the MoE layer on `[tokens, hidden]`. The first half of the tokens belongs to the first pass."""
    top = bf16(x @ weight(EXPERTS, HIDDEN)).topk(TOP_K)
    shares, x, out = top.values.softmax(-1), fp8(x), torch.zeros_like(x)
    for expert in range(EXPERTS):
        rows, places = torch.where(top.indices == expert)
        gate, up = bf16(x[rows] @ weight(2 * INTERMEDIATE, HIDDEN)).chunk(2, -1)
        activation = silu(gate) * up
        activation = torch.where(rows[:, None] < len(x) // PASSES, bf16(activation), activation)
        out[rows] += bf16(fp8(activation) @ weight(HIDDEN, INTERMEDIATE)) * shares[rows, places, None]
    return bf16(out)


def logprob_gaps(prompts: Tensor, layers: int) -> Tensor:
    """Return the gap between the two passes for each prompt token but the first, as `[prompts, tokens - 1]`."""
    prompts = prompts.repeat(PASSES, 1)
    x = bf16(weight(HIDDEN, VOCABULARY)[prompts[:, :-1]])
    for _ in range(layers):
        x = bf16(x + attention(norm(x)))
        x = bf16(x + experts(norm(x).flatten(0, 1)).view_as(x))
    head = weight(VOCABULARY, HIDDEN)
    logprobs = [
        bf16(norm(states) @ head).log_softmax(-1).gather(-1, tokens[1:, None])[:, 0]
        for states, tokens in zip(x, prompts, strict=True)
    ]
    first, second = torch.stack(logprobs).chunk(PASSES)
    return (first - second).abs()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=int, default=24)
    parser.add_argument("--layers", type=int, default=48)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    gaps = logprob_gaps(torch.randint(VOCABULARY, (arguments.prompts, 300)), arguments.layers)
    by_length = gaps.cumsum(-1) / torch.arange(1, gaps.shape[1] + 1)
    for length in (2, 3, 4, 10, 50, 150, 300):
        print(f"first {length:3} tokens: mean gap {by_length[:, length - 2].mean():.3f}")
    worst = by_length.max(-1)
    ratios = worst.values / by_length.median(-1).values
    print("Each prompt's worst length, and its gap over the median of all lengths:")
    for ratio, index in sorted(zip(ratios.tolist(), worst.indices.tolist(), strict=True)):
        print(f"  {index + 2:3}  {ratio:.1f}")


if __name__ == "__main__":
    main()
