"""Compares a kernel's output with its reference, token by token."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from core.api import ActivationQuant

_DTYPE_TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}
# These are about twice the error of quantizing the inputs of an expert's two GEMMs.
_QUANT_TOLERANCES = {"none": 0.0, "fp8": 0.1, "nvfp4": 0.35}
_TOKENS_IN_A_BLOCK = 4096


def assert_close(
    actual: Tensor, expected: Tensor, activation_quant: ActivationQuant = "none", usual: Tensor | None = None
) -> None:
    """Assert that each token's relative error is within the tolerance for `actual`'s dtype and `activation_quant`.

    Tokens are compared one by one, so that one wrong token among many is caught.

    `usual` is each token's typical norm: the norm that its terms would sum to with random signs. The error is relative
    to at least this, because in a narrow output the terms can cancel by chance while their rounding errors do not.
    """
    _assert_shape(actual, expected.shape)
    _assert_small(_errors(actual, expected, usual), actual.dtype, activation_quant)


def assert_close_in_blocks(
    actual: Tensor,
    shape: tuple[int, int],
    reference: Callable[..., tuple[Tensor, Tensor]],
    inputs: Sequence[Tensor],
    activation_quant: ActivationQuant,
) -> None:
    """Compare like `assert_close`, but compute the reference for one block of tokens at a time.

    `reference` maps a block of `inputs` to its `expected` and `usual`. The float32 reference of a whole long step would
    take several times the memory of serving that step.
    """
    _assert_shape(actual, shape)
    blocks = zip(*(each.split(_TOKENS_IN_A_BLOCK) for each in (actual, *inputs)), strict=True)
    errors = torch.cat([_errors(result, *reference(*given)) for result, *given in blocks])
    _assert_small(errors, actual.dtype, activation_quant)


def _assert_shape(actual: Tensor, shape: Sequence[int]) -> None:
    if list(actual.shape) != list(shape):
        raise AssertionError(f"the result's shape is {list(actual.shape)}, not {list(shape)}")


def _errors(actual: Tensor, expected: Tensor, usual: Tensor | None) -> Tensor:
    expected = expected.float().flatten(1)
    sizes: Tensor = expected.norm(dim=1).clamp_min(1e-30)
    distances: Tensor = (actual.float().flatten(1) - expected).norm(dim=1)
    return distances / (sizes if usual is None else sizes.maximum(usual))


def _assert_small(errors: Tensor, dtype: torch.dtype, activation_quant: ActivationQuant) -> None:
    tolerance = max(_DTYPE_TOLERANCES[dtype], _QUANT_TOLERANCES[activation_quant])
    if wrong := (~(errors <= tolerance)).nonzero().flatten().tolist():  # Written so that NaN fails.
        raise AssertionError(
            f"{len(wrong)} of {len(errors)} tokens differ from the reference: token {wrong[0]} "
            f"has a relative error of {errors[wrong[0]]:.2g}, and {tolerance:g} is allowed"
        )
