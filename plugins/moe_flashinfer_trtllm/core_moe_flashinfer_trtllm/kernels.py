"""The MoE kernels on FlashInfer's `trtllm_*_moe` functions, with the library's routing or with core's.

All arguments are passed by keyword, because FlashInfer releases insert parameters in the middle of the list.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import flashinfer
import torch
from flashinfer import fused_moe
from torch import Tensor

from core.api import UNQUANTIZED, BuildContext, ExpertWeights, MoEKernel, MoENeed
from core_moe_flashinfer_trtllm.formats import Arguments, Operands, prepare_operands

# Look routing methods up by name, because releases have renumbered them.
_ROUTING_METHODS = {"softmax": "Default", "softmax_renormalized": "Renormalize", "sigmoid_biased": "DeepSeekV3"}


@dataclass(frozen=True, slots=True)
class Layer:
    """A prepared MoE layer."""

    call: Callable[..., Any]
    """The library's function, with every argument but the activations and the routing bound."""
    activations: Callable[[Tensor], Arguments]
    routing_bias: Tensor | None

    def __call__(self, x: Tensor, **routing: Tensor) -> Tensor:
        result = self.call(**self.activations(x.contiguous()), **routing)
        out: Tensor = result if isinstance(result, Tensor) else result[0]
        return out[:, : x.shape[1]].contiguous()  # Without the padding of the hidden size.


def make_kernel(need: MoENeed, context: BuildContext) -> MoEKernel[Layer]:
    """Make a kernel that leaves routing to the library, unless the model has routed its tokens itself."""
    return (RoutedExperts if need.routed else FusedExperts)(need, context)


class _Experts(MoEKernel[Layer]):
    """The base of both kernels. It supplies the arguments that every function takes, and the autotuning."""

    def _bind(self, function: str, operands: Operands, weights: ExpertWeights, **routing: Any) -> Layer:
        call = partial(
            getattr(fused_moe, function),
            **operands.weights,
            **routing,
            num_experts=self.need.experts,
            top_k=self.need.top_k,
            intermediate_size=operands.intermediate,
            local_expert_offset=weights.first_expert,
            local_num_experts=self.need.local_experts,
            activation_type=fused_moe.ActivationType.Swiglu.value,
            tune_max_num_tokens=self.context.max_tokens,
            # With programmatic dependent launch, these kernels can hang while another stream is busy:
            # https://github.com/sgl-project/sglang/pull/34789, https://github.com/flashinfer-ai/flashinfer/issues/4172
            enable_pdl=False,
        )
        return Layer(call, operands.activations, weights.routing_bias)

    def warm_up(self, weights: Layer, token_counts: Sequence[int]) -> None:
        """Run FlashInfer's autotuner, without which every call takes a fallback tactic.

        The library keeps its choices for the life of the process. The first call tunes every bucket of token counts.
        """
        need, device = self.need, self.context.device
        with flashinfer.autotune():
            for tokens in sorted(token_counts, reverse=True):
                x = torch.randn(tokens, need.hidden, dtype=self.context.dtype, device=device)
                self.run(weights, x, torch.randn(tokens, need.experts, dtype=torch.float32, device=device))


class FusedExperts(_Experts):
    """The kernel in which one library call does both the routing and the experts."""

    def __init__(self, need: MoENeed, context: BuildContext) -> None:
        super().__init__(need, context)
        # Only the DeepSeek router applies `routed_scaling_factor`.
        self._router_scales = need.routing == "sigmoid_biased"

    def prepare(self, weights: ExpertWeights) -> Layer:
        need, bias, operands = self.need, weights.routing_bias, prepare_operands(self.need, weights)
        return self._bind(
            f"{operands.prefix}_moe",
            operands,
            weights,
            routing_method_type=fused_moe.RoutingMethodType[_ROUTING_METHODS[need.routing]].value,
            # The grouped router rounds the bias to bfloat16. Centring it saves precision, and changes no top-k.
            routing_bias=None if bias is None else bias - bias.median(),
            routed_scaling_factor=float(need.routed_scale) if self._router_scales else None,
            n_group=need.groups,
            topk_group=need.kept_groups,
        )

    def run(self, weights: Layer, x: Tensor, router_logits: Tensor) -> Tensor:
        if not len(x):
            return torch.empty_like(x)
        out = weights(x, routing_logits=router_logits.contiguous())
        return out if self._router_scales or self.need.routed_scale == 1 else out.mul_(self.need.routed_scale)


class RoutedExperts(_Experts):
    """The kernel that gives the library each token's experts, as core or the model has chosen them."""

    def prepare(self, weights: ExpertWeights) -> Layer:
        operands = prepare_operands(self.need, weights)
        return self._bind(
            f"{operands.prefix}_routed_moe",
            operands,
            weights,
            # The method only selects the kernel that sorts tokens by expert. This one has the widest limits.
            routing_method_type=fused_moe.RoutingMethodType.Renormalize.value,
            routed_scaling_factor=None,
            n_group=1,
            topk_group=1,
            **({} if self.need.weight_format == UNQUANTIZED else {"routing_bias": None}),
        )

    def run(self, weights: Layer, x: Tensor, router_logits: Tensor) -> Tensor:
        if not len(x):
            return torch.empty_like(x)
        return self.run_routed(weights, x, *self.context.route(self.need, router_logits, weights.routing_bias))

    def run_routed(self, weights: Layer, x: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> Tensor:
        return weights(x, topk_ids=_packed(expert_ids, expert_weights)) if len(x) else torch.empty_like(x)


def _packed(expert_ids: Tensor, expert_weights: Tensor) -> Tensor:
    """Pack each choice into an int32: the expert in the high 16 bits, and its weight as bfloat16 in the low 16."""
    halves = expert_ids.new_empty((*expert_ids.shape, 2), dtype=torch.int16)
    halves[..., 0].view(torch.bfloat16).copy_(expert_weights)
    halves[..., 1].copy_(expert_ids)
    return halves.view(torch.int32).squeeze(-1)
