from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from core.api import ActivationQuant

_DTYPE_TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}
# About twice what rounding the inputs of an expert's two products costs.
_QUANT_TOLERANCES = {"none": 0.0, "fp8": 0.1, "nvfp4": 0.35}
_TOKENS_IN_A_BLOCK = 4096


def assert_close(
    actual: Tensor, expected: Tensor, activation_quant: ActivationQuant = "none", usual: Tensor | None = None
) -> None:
    """Compare token by token, so that one wrong token among many shows. The tolerance follows `actual`'s dtype.

    `usual` is the norm that each token's terms would give with random signs. Where a narrow result falls below it,
    they have cancelled by chance, and their rounding errors have not.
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
    """As `assert_close`, where `reference` maps some tokens' inputs to their `expected` and `usual`.

    A long step's float32 reference would take several times the memory that serving the step does.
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
