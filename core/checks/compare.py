import torch
from torch import Tensor

from core.api import ActivationQuant

_DTYPE_TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}
# About twice what rounding the inputs of an expert's two products costs.
_QUANT_TOLERANCES = {"none": 0.0, "fp8": 0.1, "nvfp4": 0.35}


def assert_close(
    actual: Tensor, expected: Tensor, activation_quant: ActivationQuant = "none", usual: Tensor | None = None
) -> None:
    """Compare token by token, so that one wrong token among many shows. The tolerance follows `actual`'s dtype.

    `usual` is the norm that each token's terms would give with random signs. Where a narrow result falls below it,
    they have cancelled by chance, and their rounding errors have not.
    """
    if actual.shape != expected.shape:
        raise AssertionError(f"the result's shape is {list(actual.shape)}, not {list(expected.shape)}")
    expected = expected.float().flatten(1)
    sizes = expected.norm(dim=1).clamp_min(1e-30)
    errors = (actual.float().flatten(1) - expected).norm(dim=1) / (sizes if usual is None else sizes.maximum(usual))
    tolerance = max(_DTYPE_TOLERANCES[actual.dtype], _QUANT_TOLERANCES[activation_quant])
    if wrong := (~(errors <= tolerance)).nonzero().flatten().tolist():  # Written so that NaN fails.
        raise AssertionError(
            f"{len(wrong)} of {len(errors)} tokens differ from the reference: token {wrong[0]} "
            f"has a relative error of {errors[wrong[0]]:.2g}, and {tolerance:g} is allowed"
        )
