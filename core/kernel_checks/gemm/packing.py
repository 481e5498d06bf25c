"""Checks that a kernel whose offer has the `stored` packing can share one copy of the weights with other kernels."""

from collections.abc import Callable
from copy import copy
from typing import Any

import torch
from torch import Tensor

from core.api import ExpertWeights, Weights
from core.kernel_checks.gemm.matrices import MatrixCase


def check_stored_packing(kernel: Any, make_case: Callable[[Any], MatrixCase], tokens: int) -> None:
    """Raise `AssertionError` if the kernel's `prepare` changes the stored tensors, or its `run` reads a copy."""
    matrices: list[Weights] = []
    originals: list[tuple[str, Tensor, Tensor]] = []

    def prepare(weights: Weights | ExpertWeights) -> Any:
        matrices.extend([weights] if isinstance(weights, Weights) else [weights.gate_up, weights.down])
        originals.extend((name, each, each.clone()) for own in matrices for name, each in own.tensors.items())
        return kernel.prepare(weights)

    watched = copy(kernel)
    watched.prepare = prepare
    case = make_case(watched)
    for name, tensor, original in originals:
        if not torch.equal(_bytes(tensor), _bytes(original)):
            raise AssertionError(f"prepare changed the stored {name}, which other backends of its packing also read")
    inputs = case.inputs(tokens)
    before = case.run(*inputs)
    for matrix in matrices:
        values = _bytes(max(matrix.tensors.values(), key=lambda each: each.nbytes))
        kept = values.clone()
        values.zero_()
        if torch.equal(case.run(*inputs), before):
            raise AssertionError("the offer's packing is `stored`, but run reads a copy of the weights")
        values.copy_(kept)


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.view(torch.uint8)
