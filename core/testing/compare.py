import torch
from torch import Tensor

_TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}


def assert_close(actual: Tensor, expected: Tensor) -> None:
    """Compare token by token, so that one wrong token among many shows. The tolerance follows `actual`'s dtype."""
    if actual.shape != expected.shape:
        raise AssertionError(f"the result's shape is {list(actual.shape)}, not {list(expected.shape)}")
    expected = expected.float().flatten(1)
    errors = (actual.float().flatten(1) - expected).norm(dim=1) / expected.norm(dim=1).clamp_min(1e-30)
    tolerance = _TOLERANCES[actual.dtype]
    if wrong := (~(errors <= tolerance)).nonzero().flatten().tolist():  # Written so that NaN fails.
        raise AssertionError(
            f"{len(wrong)} of {len(errors)} tokens differ from the reference: token {wrong[0]} "
            f"has a relative error of {errors[wrong[0]]:.2g}, and {tolerance:g} is allowed"
        )
