"""The operations in plain torch: what a CPU runs, and what the Triton kernels are tested against."""

import math
import random
from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch.nn import functional

from core.api import InputFormat, MoENeed, QuantizedInput
from core.ops import sampling_tables as column
from core.ops.sampling_tables import SamplingTables

ACTIVATIONS: Mapping[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "relu2": lambda x: x.relu().square(),
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "swiglu_oai": lambda x: x * torch.sigmoid(1.702 * x),
}
"""What each value of `MoENeed.activation` applies to the gate."""


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Apply an RMS norm over the last axis. `weight` may be float32 when `x` is not."""
    if weight.dtype != x.dtype:
        return rms_norm(x.float(), weight, eps).to(x.dtype)
    return functional.rms_norm(x, weight.shape, weight, eps)


def add_rms_norm(update: Tensor, residual: Tensor, weight: Tensor, eps: float, scale: float) -> Tensor:
    """Add `scale` times `update` to `residual` in place, and return the sum's RMS norm."""
    return rms_norm(residual.add_(update, alpha=scale), weight, eps)


def qk_rms_norm(
    qkv: Tensor, weight: Tensor, q_width: int, eps: float, ranks: int, all_reduce: Callable[[Tensor], Tensor]
) -> None:
    """Apply one RMS norm to all of a token's query heads and another to all its key heads, in place.

    `weight` joins the two norms' weights, and the queries have `q_width` features. Each of the `ranks` has an equal
    shard of both, so the mean of the ranks' mean squares is right even if they replicate KV heads.
    """
    widths = [q_width, len(weight) - q_width]
    parts = qkv[:, : len(weight)].split(widths, dim=1)
    squares = all_reduce(torch.stack([each.float().square().mean(dim=1) for each in parts], dim=1))
    for part, own, scale in zip(parts, weight.split(widths), (squares / ranks + eps).rsqrt().T, strict=True):
        part.copy_(part * scale[:, None] * own)


def silu_and_mul(gate_up: Tensor) -> Tensor:
    """Apply SiLU to the first half of the last axis, and multiply by the second half."""
    gate, up = gate_up.chunk(2, dim=-1)
    return functional.silu(gate).mul_(up)


def gelu_and_mul(gate_up: Tensor, thresholds: Tensor | None) -> Tensor:
    """Apply tanh GELU to the first half of the last axis, and multiply by the second half.

    With a float32 threshold for each token, only a gate's excess over that threshold goes into the GELU.
    """
    gate, up = gate_up.chunk(2, dim=-1)
    if thresholds is not None:
        gate = (gate - thresholds[:, None]).relu_().to(up.dtype)
    return functional.gelu(gate, approximate="tanh").mul_(up)


def clamped_swiglu(gate_up: Tensor, activation: str, limit: float) -> Tensor:
    """Combine the halves of the last axis as gated experts with this `activation` and `swiglu_limit` do."""
    return torch.mul(*gated_factors(gate_up, activation, limit))


def gated_factors(gate_up: Tensor, activation: str, limit: float) -> tuple[Tensor, Tensor]:
    """Return the two factors of `clamped_swiglu`: the activated gate, and what multiplies it."""
    gate, up = gate_up.chunk(2, dim=-1)
    if limit:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return ACTIVATIONS[activation](gate), up + 1 if activation == "swiglu_oai" else up


def quantized_add_rms_norm(
    update: Tensor, residual: Tensor, weight: Tensor, eps: float, scale: float, layout: InputFormat
) -> QuantizedInput:
    """Like `add_rms_norm`, with the result quantized for the linear layer that follows."""
    return _quantized(add_rms_norm(update, residual, weight, eps, scale), layout)


def quantized_swiglu(gate_up: Tensor, activation: str, limit: float, layout: InputFormat) -> QuantizedInput:
    """Like `clamped_swiglu`, with the result quantized for the linear layer that follows."""
    return _quantized(clamped_swiglu(gate_up, activation, limit), layout)


def _quantized(x: Tensor, layout: InputFormat) -> QuantizedInput:
    tokens, columns = x.shape
    out = QuantizedInput.empty(x, tokens, columns, layout)
    groups = functional.pad(x.float(), (0, -columns % out.GROUP)).view(tokens, out.scales.shape[1], out.GROUP)
    scales = groups.abs().amax(dim=2).clamp_min(1e-12) / torch.finfo(out.values.dtype).max
    out.values[:tokens] = (groups / scales[..., None]).flatten(1)[:, :columns].to(out.values.dtype)
    out.scales[:tokens] = scales
    return out


def relu_squared(x: Tensor) -> Tensor:
    """Return the square of the positive values of `x`, and 0 for the others."""
    return x.relu().square_()


def sigmoid_and_mul(gate: Tensor, x: Tensor) -> Tensor:
    """Multiply `x` by the sigmoid of `gate`, which has the same shape and any stride between tokens."""
    return gate.sigmoid().mul_(x)


def add_gated(total: Tensor, update: Tensor, x: Tensor, gate_weight: Tensor) -> Tensor:
    """Add `update` to `total` in place, times each token's sigmoid of `x` projected by the one row `gate_weight`."""
    return total.addcmul_(update, functional.linear(x, gate_weight).sigmoid_())


def router_logits(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute an MoE router's logits in float32, since in 16 bits the scores of different experts would often tie."""
    if x.is_cuda and x.dtype == weight.dtype != torch.float32:
        logits = torch.mm(x, weight.T, out_dtype=torch.float32)
        return logits if bias is None else logits.add_(bias)
    return functional.linear(x.float(), weight.float(), bias)


def route(need: MoENeed, logits: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return each token's top-k expert ids and top-k weights. `BuildContext.route` has the details."""
    is_sigmoid = need.routing == "sigmoid_biased"
    scores = logits.sigmoid() if is_sigmoid else logits.softmax(dim=-1)
    ranks = scores if bias is None else scores + bias
    if need.kept_groups < need.groups:
        grouped = ranks.reshape(len(ranks), need.groups, need.experts // need.groups)
        group_scores = grouped.topk(2 if is_sigmoid else 1).values.sum(dim=-1)
        dropped = torch.ones_like(group_scores, dtype=torch.bool).scatter_(
            1, group_scores.topk(need.kept_groups).indices, False
        )
        ranks = grouped.masked_fill(dropped[:, :, None], -torch.inf).flatten(1)
    experts = ranks.topk(need.top_k).indices
    weights = scores.gather(1, experts)
    if need.routing != "softmax":
        weights /= weights.sum(dim=-1, keepdim=True) + 1e-20
    return experts.int(), weights * need.routed_scale


def locate(
    page_tables: Tensor,
    page_size: int,
    rows: Tensor,
    starts: Tensor,
    ahead: range,
    last_position: int,
    rope_offsets: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Locate the tokens at the offsets `ahead` from each request's start. `rows` holds request indices.

    Returns their positions, their KV slots as `[KV groups, tokens]`, and each request's length with them. Draft tokens
    can overshoot the context, and with it the RoPE table. The scheduler keeps none of those, so positions are clamped
    to `last_position`. They then get their request's entry of `rope_offsets` added, if that is given.
    """
    positions = starts[:, None] + torch.arange(ahead.start, ahead.stop, dtype=starts.dtype, device=starts.device)
    slots = page_tables[:, rows[:, None], positions // page_size] * page_size + positions % page_size
    positions = positions.clamp(max=last_position)
    if rope_offsets is not None:
        positions += rope_offsets.index_select(0, rows)[:, None]
    return positions.flatten(), slots.flatten(1), starts + ahead.stop


def advance(progress: Tensor, rows: Tensor, lengths: Tensor, last_tokens: Tensor) -> None:
    """Store requests' lengths in `progress[0]` and last tokens in `progress[1]`. Request index 0, padding, stays 0."""
    progress.index_copy_(1, rows.long(), torch.stack([lengths, last_tokens]))
    progress[:, 0].zero_()


def sample(logits: Tensor, rows: Tensor, positions: Tensor, tables: SamplingTables) -> Tensor:
    """Sample an int32 token for each request index in `rows`, and count it for the penalties.

    A sample depends only on the request's seed and the position, so batching and preemption do not change it. If the
    logits are not finite, `tables.faults` records that, and the result is still a valid token id.
    """
    tokens = []
    for raw, request_index, position in zip(logits, rows.tolist(), positions.tolist(), strict=True):
        knobs = tables.knobs[request_index].tolist()
        adjusted = adjust(raw, request_index, tables)
        if position < knobs[column.MIN_LENGTH]:
            stops = tables.stop_tokens[request_index, : int(knobs[column.STOPS])].long()
            adjusted = adjusted.index_put((stops,), adjusted[stops].clamp(max=column.HELD_OFF))
        if not math.isfinite(adjusted.max()):
            token, tables.faults[request_index] = 0, min(position, int(tables.faults[request_index]))
        elif knobs[column.TEMPERATURE] == 0:
            token = int(adjusted.argmax())
        else:
            cumulative = distribution(adjusted, knobs).cumsum(0, dtype=torch.float64)
            draw = random.Random(f"{int(tables.seeds[request_index])} {position}").random() * cumulative[-1]
            token = min(int(torch.searchsorted(cumulative, draw, right=True)), len(raw) - 1)
        if knobs[column.PENALIZED]:
            tables.occurrences[request_index, token] += 2
        tokens.append(token)
    return torch.tensor(tokens, dtype=torch.int32, device=logits.device)


def adjust(logits: Tensor, request_index: int, tables: SamplingTables) -> Tensor:
    """Return one request's logits after its penalties and logit biases."""
    knobs, logits = tables.knobs[request_index].tolist(), logits.float()
    if knobs[column.PENALIZED]:
        seen, repetition = tables.occurrences[request_index], knobs[column.REPETITION]
        logits = torch.where(seen > 0, torch.where(logits > 0, logits / repetition, logits * repetition), logits)
        logits = logits - knobs[column.FREQUENCY] * (seen // 2) - knobs[column.PRESENCE] * (seen > 1)
    return logits + tables.biases[request_index] if knobs[column.BIASED] else logits


def distribution(logits: Tensor, knobs: list[float]) -> Tensor:
    """Return unnormalized probabilities after temperature, top-k, top-p and min-p. Tied tokens are kept together."""
    scaled = (logits - logits.max()) / knobs[column.TEMPERATURE]
    weights = scaled.exp() * (scaled >= knobs[column.LOG_MIN_P])
    if knobs[column.TOP_K] < len(logits) or knobs[column.TOP_P] < 1:
        ranked = scaled.topk(min(int(knobs[column.TOP_K]), len(logits))).values
        short_of_top_p = ranked.exp().cumsum(0) < knobs[column.TOP_P] * scaled.exp().sum()
        weights *= scaled >= ranked[min(int(short_of_top_p.sum()), len(ranked) - 1)]
    return weights
