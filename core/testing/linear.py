from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from core.api import LinearKernel, TensorSpec, Weights
from core.testing.compare import assert_close


def check_linear(
    kernel: LinearKernel[Any],
    schema: Sequence[TensorSpec],
    dequantize: Callable[[Mapping[str, Tensor]], Tensor],
    tokens: int,
) -> None:
    need, context = kernel.need, kernel.context
    generator = torch.Generator(context.device).manual_seed(0)

    def noise(shape: Sequence[int], dtype: torch.dtype = context.dtype) -> Tensor:
        if not dtype.is_floating_point:
            limits = torch.iinfo(dtype)
            return torch.randint(limits.min, limits.max, shape, generator=generator, dtype=dtype, device=context.device)
        return torch.empty(shape, device=context.device).uniform_(-1, 1, generator=generator).to(dtype)

    tensors = {
        spec.suffix: noise(spec.shape(need.rows, need.columns), getattr(torch, spec.dtype or need.dtype))
        for spec in schema
    }
    bias = noise([need.rows]) if need.bias else None
    x = noise([tokens, need.columns]) / need.columns**0.5
    expected = linear(x.float(), dequantize(tensors).float(), None if bias is None else bias.float())
    assert_close(kernel.run(kernel.prepare(Weights(tensors, bias, dequantize)), x), expected)
