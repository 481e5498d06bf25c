"""The MoE check must accept the error that rounding to FP8 explains, and no more."""

import pytest
import torch
from torch.nn.functional import linear, silu

from core.api import FP8_BLOCK, MoEKernel
from core.testing import MoECase
from core.testing.kernels import context, moe_need
from tests.support.formats import FORMATS


def rounded(x):
    groups = x.float().unflatten(1, (-1, 128))
    scales = groups.abs().amax(dim=2, keepdim=True) / 448
    return ((groups / scales).to(torch.float8_e4m3fn).float() * scales).flatten(1)


class ExactButForRounding(MoEKernel):
    factor = 1.0

    def prepare(self, weights):
        return weights

    def run(self, weights, x, router_logits):
        experts, topk_weights = self.context.route(self.need, router_logits, weights.routing_bias)
        out = torch.zeros_like(x, dtype=torch.float32)
        for index in range(self.need.local_experts):
            tokens, choices = torch.where(experts == weights.first_expert + index)
            gate_up, down = (
                each.dequantize({suffix: tensor[index] for suffix, tensor in each.tensors.items()})
                for each in (weights.gate_up, weights.down)
            )
            gate, up = linear(rounded(x[tokens]), gate_up).to(x.dtype).float().chunk(2, dim=1)
            inner = rounded((silu(gate) * up).to(x.dtype))
            out.index_add_(0, tokens, linear(inner, down) * topk_weights[tokens, choices, None])
        return (self.factor * out).to(x.dtype)


def test_rounding_alone_passes_for_thousands_of_tokens_and_an_eighth_too_much_fails_for_a_few():
    need = moe_need(FP8_BLOCK, dtype="bfloat16", hidden=1024, intermediate=384, experts=18, top_k=3, ep_size=2)
    case = MoECase(kernel := ExactButForRounding(need, context(need.dtype)), FORMATS[FP8_BLOCK], "fp8")
    for tokens in (1031, 4099):
        case.check(tokens)
    kernel.factor = 1.125
    with pytest.raises(AssertionError, match="differ from the reference"):
        case.check(17)
