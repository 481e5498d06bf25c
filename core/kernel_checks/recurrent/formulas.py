"""The formulas that recurrent kernels are checked against, in float32.

They solve a block of tokens at once, which is fast enough for long prompts, and shares nothing with the token loop of
the `torch` backend.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, silu

from core.api import RecurrentInputs, RecurrentNeed, RecurrentWeights

_BLOCK = 96


class Expected(NamedTuple):
    """What the formulas give for one sequence."""

    out: Tensor
    usual: Tensor
    """Each token's typical norm, for `assert_close`. Where `S q` cancels by chance, the norm magnifies its rounding."""
    ssm: Tensor
    """The state after the last token."""


@dataclass(frozen=True, slots=True)
class Recurrence:
    """One layer's formulas."""

    need: RecurrentNeed
    weights: RecurrentWeights

    def __call__(self, window: Tensor, ssm: Tensor, inputs: RecurrentInputs) -> Expected:
        """Run one sequence from its convolution window and state."""
        need, weights = self.need, self.weights
        queries, keys, values = self._heads(torch.cat([window, inputs.conv_input]).float())
        steps = -logsigmoid(-(inputs.dt.float() + weights.dt_bias)).T
        strengths = steps if inputs.beta is None else inputs.beta.float().sigmoid().T
        log_decays = -steps.double() * weights.a_log.exp()[:, None]
        ssm, blocks = ssm.float(), []
        for block in zip(*(x.split(_BLOCK, 1) for x in (queries, keys, values, strengths, log_decays)), strict=True):
            y, squares, ssm = self._block(ssm, *block)
            blocks.append((y, squares))
        y, squares = (torch.cat(each, dim=1) for each in zip(*blocks, strict=True))
        y = y if weights.skip is None else y + weights.skip[:, None, None] * values
        y, usual = y.transpose(0, 1), (squares / need.value_dim).sqrt().transpose(0, 1)
        z = inputs.z.float().view(y.shape)
        gate = z.sigmoid() * (z if need.output_gate == "silu" else 1)
        # Gated DeltaNet normalizes each head before the gate, and Mamba-2 each group of heads after it.
        normed = y if need.variant == "gated_delta" else (y * gate).reshape(len(y), need.key_heads, -1)
        scales = (normed.square().mean(2, keepdim=True) + need.norm_eps).rsqrt().expand_as(normed).reshape(y.shape)
        factors = scales * gate * weights.norm.view(-1, need.value_dim)
        return Expected((y * factors).flatten(1), (usual * factors).norm(dim=(1, 2)), ssm)

    def _heads(self, history: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Convolve, and return the queries, keys and values of every value head as `[heads, tokens, size]`."""
        need, bias = self.need, self.weights.conv_bias
        mixed = (history.unfold(0, need.conv_width, 1) * self.weights.conv).sum(2)
        mixed, width = silu(mixed if bias is None else mixed + bias), need.key_heads * need.key_dim
        if need.variant == "gated_delta":
            queries, keys, values = mixed.tensor_split([width, 2 * width], dim=1)
        else:
            values, keys, queries = mixed.tensor_split([-2 * width, -width], dim=1)
        pair = torch.stack([queries, keys]).unflatten(2, (need.key_heads, -1))
        if need.variant == "gated_delta":
            pair = pair / (pair.square().sum(3, keepdim=True) + 1e-6).sqrt()
            pair[0] /= need.key_dim**0.5
        queries, keys = pair.transpose(1, 2).repeat_interleave(need.group_size, dim=1)
        return queries, keys, values.unflatten(1, (need.heads, -1)).transpose(0, 1)

    def _block(
        self, ssm: Tensor, queries: Tensor, keys: Tensor, values: Tensor, strengths: Tensor, log_decays: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return `S q` for each token, the squared norm that it would have with random signs, and the last state.

        Each token adds `update kᵀ` to the state. With the delta rule, its update depends on the earlier ones.
        """
        totals = log_decays.cumsum(1)[:, :, None]
        since_start, between = totals.exp().float(), (totals - totals.mT).clamp(max=0).exp().float().tril()
        strengths = strengths[:, :, None]
        updates = strengths * values
        if self.need.variant == "gated_delta":
            updates -= strengths * since_start * (keys @ ssm.mT)
            overlaps = (strengths * between * (keys @ keys.mT)).tril(-1)
            updates = torch.linalg.solve_triangular(overlaps, updates, upper=False, unitriangular=True)
        y = since_start * (queries @ ssm.mT) + (between * (queries @ keys.mT)) @ updates
        added = between.square() @ (updates.square().sum(2, keepdim=True) * keys.square().sum(2, keepdim=True))
        squares = since_start.square() * ssm.square().sum((1, 2), keepdim=True) + added
        ssm = since_start[:, -1:] * ssm + updates.mT @ (between[:, -1, :, None] * keys)
        return y, squares * queries.square().mean(2, keepdim=True), ssm
