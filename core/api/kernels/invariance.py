"""Makes plain PyTorch code batch-invariant, by giving it the same shapes whatever a step holds.

Torch picks a kernel, and the order of its sums, by the size of a tensor. On a CPU even SiLU rounds the last few values
of a tensor differently, as they do not fill a vector register.
"""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

BLOCK_TOKENS = 16
"""The number of tokens in each call that `in_fixed_blocks` makes."""


def token_by_token(operation: Callable[_Arguments, _Result], *per_token: int) -> Callable[_Arguments, _Result]:
    """Wrap an operation so that it is called once for each token, and its results are concatenated.

    `per_token` are the positions of the arguments that have a row for each token, or are None. The operation may
    change them in place, and returns a tensor, a tuple of tensors, or None.
    """

    def wrapped(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> Any:
        given: list[Any] = list(arguments)
        call: Callable[..., Any] = operation
        rows = {index: given[index].split(1) for index in per_token if given[index] is not None}
        results = [
            call(*(rows[index][token] if index in rows else each for index, each in enumerate(given)), **keywords)
            for token in range(len(rows[per_token[0]]))
        ]
        if isinstance(results[0], tuple):
            return tuple(map(torch.cat, zip(*results, strict=True)))
        return None if results[0] is None else torch.cat(results)

    return wrapped


def in_fixed_blocks(multiply: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Apply a matrix product to `x` in blocks of `BLOCK_TOKENS` tokens, the last of them padded with zeros.

    Unlike `token_by_token`, this reads the weights once for each block. It relies on a GEMM treating all rows alike.
    """
    results = []
    for tokens in x.split(BLOCK_TOKENS):
        block = x.new_zeros((BLOCK_TOKENS, x.shape[1]))  # A new tensor, because BLAS libraries also go by alignment.
        block[: len(tokens)] = tokens
        results.append(multiply(block)[: len(tokens)])
    return torch.cat(results)
