"""Checks a linear kernel's `run_quantized`, on inputs from the same norm and activation that feed it in a model."""

from copy import copy
from typing import Any

import torch
from torch import Tensor

from core.api import InputFormat, LinearKernel, QuantizedInput
from core.kernel_checks.gemm.matrices import LinearCase, MoECase
from core.ops import Ops, load_ops

_WIDEST_NORM = 2**14
_OPEN_GATE = 16.0
"""A gate at which SiLU is the identity, to within the rounding of float32."""


def check_quantized_input(
    kernel: LinearKernel[Any], case: LinearCase | MoECase, takes: InputFormat, tokens: int, replay: bool = False
) -> None:
    """Check `tokens` tokens in the format `takes`, unless the kernel takes a plain input at that size.

    An odd count comes from the norm and an even one from the activation, so each bucket of sizes tries both.
    """
    if takes == "plain" or not tokens or not kernel.takes_quantized(tokens):
        return
    ops = load_ops(kernel.context.fused_ops)
    produce = _from_norm if tokens % 2 and kernel.need.columns <= _WIDEST_NORM else _from_activation
    fed = copy(case)
    fed.run = lambda x: kernel.run_quantized(case.weights, produce(ops, x, takes))
    try:
        fed.check(tokens, replay)
    except AssertionError as error:
        raise AssertionError(f"with its input in {takes}, {error}") from error


def _from_norm(ops: Ops, x: Tensor, takes: InputFormat) -> QuantizedInput:
    """Quantize `x` in a norm that is the identity, because its epsilon dominates."""
    return ops.quantized_add_rms_norm(x, torch.zeros_like(x), torch.full_like(x[0], 2.0**15), 2.0**30, 1.0, takes)


def _from_activation(ops: Ops, x: Tensor, takes: InputFormat) -> QuantizedInput:
    return ops.quantized_swiglu(torch.cat([torch.full_like(x, _OPEN_GATE), x / _OPEN_GATE], dim=1), "silu", 0.0, takes)
