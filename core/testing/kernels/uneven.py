"""Quantized layers whose scales are far apart, so that a kernel which mixes two of them up fails."""

import itertools
from pkgutil import resolve_name
from unittest.mock import patch

import torch
from torch import Tensor

from core.api import Backend, LinearNeed, MoENeed
from core.kernel_checks import LinearCase, MoECase
from core.testing.kernels.building import installed_format, matrix_case


def uneven_case(backend: Backend, need: LinearNeed | MoENeed) -> LinearCase | MoECase:
    """Return a `matrix_case` in which each expert, and each half of a fused matrix, has scales of its own."""
    name = installed_format(need.weight_format).quantize
    assert name, f"{need.weight_format} has no quantize function"
    quantize = resolve_name(name)
    fused_rows = need.rows if isinstance(need, LinearNeed) else 2 * need.intermediate * need.gated
    # Some input scales are so small that a kernel which used them for every part would clip.
    magnitudes, calibrations = itertools.cycle([0.4, 1.5, 0.8]), itertools.cycle([0.01, 1.0, 0.02])
    generator = torch.Generator().manual_seed(0)

    def quantize_part(matrix: Tensor) -> dict[str, Tensor]:
        # NVFP4's tolerance is wide: a misplaced block scale shows only if its neighbours are far from it.
        exponents = torch.randint(-3, 2, (len(matrix), -(-matrix.shape[1] // 16)), generator=generator)
        sizes = exponents.exp2().repeat_interleave(16, dim=1)[:, : matrix.shape[1]].to(matrix)
        tensors = dict(quantize(matrix * sizes * next(magnitudes)))
        if "input_scale" in tensors:
            tensors["input_scale"] = tensors["input_scale"] * next(calibrations)
        return tensors

    def quantize_separately(matrix: Tensor) -> dict[str, Tensor]:
        parts = [quantize_part(part) for part in matrix.chunk(2 if len(matrix) == fused_rows else 1)]
        return {suffix: torch.cat([part[suffix] for part in parts]) for suffix in parts[0]}

    with patch(name.replace(":", "."), quantize_separately):
        return matrix_case(backend, need)
