"""The reference MoE kernel in plain PyTorch."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import gelu, linear, silu

from core.api import ExpertWeights, MoEKernel, Weights
from core.api.kernels.invariance import in_fixed_blocks, token_by_token


class TorchMoE(MoEKernel[ExpertWeights]):
    """Loops over the selected experts and dequantizes one at a time, so the weights stay quantized in memory."""

    def prepare(self, weights: ExpertWeights) -> ExpertWeights:
        return weights

    def run(self, weights: ExpertWeights, x: Tensor, router_logits: Tensor) -> Tensor:
        return self.run_routed(weights, x, *self.context.route(self.need, router_logits, weights.routing_bias))

    def run_routed(self, weights: ExpertWeights, x: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> Tensor:
        experts, topk_weights = expert_ids - weights.first_expert, expert_weights
        out = torch.zeros_like(x, dtype=torch.float32)
        project, activate = _project, self._activate
        if self.need.batch_invariant:
            project, activate = _project_in_blocks, token_by_token(self._activate, 0)
        for expert in sorted(set(experts.flatten().tolist()).intersection(range(self.need.local_experts))):
            tokens, choices = torch.where(experts == expert)
            inner = activate(project(x[tokens], weights.gate_up, expert))
            out.index_add_(0, tokens, project(inner, weights.down, expert) * topk_weights[tokens, choices, None])
        return out.to(x.dtype)

    def _activate(self, projected: Tensor) -> Tensor:
        gate, up = projected.tensor_split([self.need.intermediate], dim=-1)
        if limit := self.need.swiglu_limit:
            gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
        match self.need.activation:
            case "swiglu_oai":
                gate, up = gate * torch.sigmoid(1.702 * gate), up + 1
            case "gelu_tanh":
                gate = gelu(gate, approximate="tanh")
            case "relu2":
                gate = gate.relu().square()
            case _:
                gate = silu(gate)
        return gate * up if self.need.gated else gate


def _project(x: Tensor, stacked: Weights, expert: int) -> Tensor:
    return _projection(stacked, expert, x.dtype)(x)


def _project_in_blocks(x: Tensor, stacked: Weights, expert: int) -> Tensor:
    return in_fixed_blocks(_projection(stacked, expert, x.dtype), x)


def _projection(stacked: Weights, expert: int, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    matrix = stacked.dequantize({name: each[expert] for name, each in stacked.tensors.items()})
    return partial(linear, weight=matrix.to(dtype), bias=None if stacked.bias is None else stacked.bias[expert])
