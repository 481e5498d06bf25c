"""Checks that a weight format's `dequantize` inverts its `quantize`.

Kernels are compared with dequantized weights, so a bug in either function could otherwise affect both sides equally.
"""

import math
from pkgutil import resolve_name

import torch
from torch import Tensor

from core.api import BuildContext, WeightFormat, torch_dtype
from core.kernel_checks.causes import NotRun, blaming

_FEWEST_WEIGHTS = 2**14
"""The smallest number of weights that gives stable error statistics."""
_LEAST_COSINE = 0.5
"""The minimum cosine similarity of a matrix and its round trip. Even three levels with a single scale reach this."""
_MOST_ROUNDINGS = 2.5
"""The allowed error, in multiples of the rounding noise. Truncation gives 2, and a zero point off by one gives 3.6."""
_SLACK = 0.01


def check_round_trip(stored: WeightFormat, context: BuildContext, rows: int, columns: int) -> None:
    """Check that quantizing and dequantizing a matrix changes it by no more than the format's own rounding error.

    A format does not declare its precision, so the rounding error is measured on two pairs of matrices with the same
    sum. A wrong scale, offset or order affects both sums equally, so their difference contains only rounding error.
    """
    if stored.quantize is None:
        raise NotRun("the format has no quantize")
    if rows * columns < _FEWEST_WEIGHTS:
        rows, columns = (math.lcm(128, *(spec.block[axis] or 1 for spec in stored.tensors)) for axis in (0, 1))
    first, *_ = matrices = _matrices(context, rows, columns)
    with blaming(f"quantize and dequantize of the weight format {stored.name} disagree"):
        back, *others = (_round_trip(stored, stored.quantize, each.to(context.dtype)) for each in matrices)
        size = first.norm()
        error, rounding = (back - first).norm() / size, (back + others[0] - others[1] - others[2]).norm() / 2 / size
        scale = (back * first).sum() / size**2
        is_alike = scale * size / back.norm() >= _LEAST_COSINE
        is_to_scale = (scale - 1).abs() <= 2 * _SLACK + rounding + 4 * rounding**2  # Coarse formats shrink weights.
        if not (is_alike and is_to_scale and error <= _SLACK + _MOST_ROUNDINGS * rounding):
            raise AssertionError(
                f"a {rows} x {columns} matrix comes back with a relative error of {error:.2g}, at {scale:.2g} times "
                f"its size; the format's rounding explains an error of {rounding:.2g}"
            )


def _matrices(context: BuildContext, rows: int, columns: int) -> list[Tensor]:
    """Return four matrices from one distribution, of which the first two have the same sum as the last two.

    Rows and groups of columns differ in magnitude, to expose a misplaced scale. The values are uniform, so that a group
    has nearly the same scale in all four.
    """
    generator = torch.Generator(context.device).manual_seed(0)

    def sizes(count: int, stretch: int) -> Tensor:
        drawn = 0.5 + torch.rand(-(-count // stretch), generator=generator, device=context.device)
        return drawn.repeat_interleave(stretch)[:count]

    first, second, third = torch.empty((3, rows, columns), device=context.device).uniform_(-1, 1, generator=generator)
    middle, size = (first + second) / 2, sizes(rows, 1)[:, None] * sizes(columns, 32) / math.sqrt(columns)
    spread = third * (1 - middle.abs())
    return [each * size for each in (first, second, middle + spread, middle - spread)]


def _round_trip(stored: WeightFormat, quantize: str, matrix: Tensor) -> Tensor:
    """Quantize and dequantize `matrix`. In between, give the tensors their declared shapes and dtypes, as on load."""
    made, loaded = resolve_name(quantize)(matrix), {}
    for spec in stored.tensors:
        if spec.suffix not in made:
            raise AssertionError(f"quantize returns no {spec.suffix}")
        tensor, shape = made[spec.suffix], spec.shape(*matrix.shape)
        if tensor.numel() == 1:
            tensor = tensor.reshape(1, 1).repeat(shape)
        if tensor.shape != shape:
            raise AssertionError(f"{spec.suffix} has the shape {list(tensor.shape)}, but {list(shape)} is declared")
        loaded[spec.suffix] = tensor.to(torch_dtype(spec.dtype) if spec.dtype else matrix.dtype)
    back: Tensor = resolve_name(stored.dequantize)(loaded)
    if back.shape != matrix.shape:
        raise AssertionError(f"a matrix of shape {list(matrix.shape)} comes back as {list(back.shape)}")
    return back.float()
