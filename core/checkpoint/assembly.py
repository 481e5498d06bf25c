"""From tensors on disk to the weights that backends prepare: joined, stacked and still quantized.

Each tensor is read straight into its place, so loading holds little besides the result.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from pkgutil import resolve_name

import torch
from torch import Tensor

from core.api import UNQUANTIZED, BuildContext, TensorSpec, Weights, torch_dtype
from core.checkpoint.loader import Fill
from core.description import Matrix, ModelDescription
from core.plan import WeightsPlan

# Quantizing makes three float32 copies of its input. Those of one strip are smaller than the finished matrix.
_STRIPS = 16


class Assembler:
    def __init__(self, model: ModelDescription, weights: WeightsPlan, context: BuildContext, fill: Fill) -> None:
        self._model = model
        self._weights = weights
        self._context = context
        self._fill = fill
        self._tensors: dict[str, Tensor] = {}

    def tensor(self, name: str) -> Tensor:
        """One of the description's plain tensors. It is read once, however many layers share it."""
        if name not in self._tensors:
            described = self._model.tensors[name]
            self._tensors[name] = self._empty(described.shape, described.dtype)
            self._fill([name], self._tensors[name])
        return self._tensors[name]

    def matrix(self, site: str, matrix: Matrix, bias: bool = False) -> Weights:
        stored = self._weights.formats[self._weights.site_formats[site]]
        tensors: Mapping[str, Tensor]
        if (tied := f"{matrix.parts[0].name}.weight") in self._model.tensors:
            tensors = {"weight": self.tensor(tied)}
        elif self._weights.quantize_at_load and stored.name != UNQUANTIZED:
            tensors = self._quantized(matrix, stored.tensors, str(stored.quantize))
        else:
            tensors = {spec.suffix: self._read(matrix, spec) for spec in stored.tensors}
        biases = self._empty((matrix.rows,), None) if bias else None
        if biases is not None:
            self._join(matrix, TensorSpec("bias"), biases, expert=0)
        return Weights(tensors, biases, resolve_name(stored.dequantize))

    def _read(self, matrix: Matrix, spec: TensorSpec) -> Tensor:
        whole = self._allocate(matrix, spec)
        if matrix.stacked_on_disk:
            self._fill([f"{matrix.parts[0].name}.{spec.suffix}"], whole)
        else:
            for expert, destination in enumerate(_each_expert(matrix, whole)):
                self._join(matrix, spec, destination, expert)
        return whole

    def _quantized(self, matrix: Matrix, specs: Sequence[TensorSpec], quantizer: str) -> dict[str, Tensor]:
        tensors = {spec.suffix: self._allocate(matrix, spec) for spec in specs}
        quantize, height = resolve_name(quantizer), _strip_rows(matrix, specs)
        for expert in range(matrix.experts or 1):
            for top in range(0, matrix.rows, height):
                strip = quantize(self._plain_rows(matrix, expert, top, min(top + height, matrix.rows)))
                for spec in specs:
                    whole = tensors[spec.suffix][expert] if matrix.experts else tensors[spec.suffix]
                    whole[top // spec.block[0] : (top + height) // spec.block[0]].copy_(strip[spec.suffix])
        return tensors

    def _plain_rows(self, matrix: Matrix, expert: int, top: int, bottom: int) -> Tensor:
        """Rows of the joined matrix, from a checkpoint that is not quantized."""
        rows, start = self._empty((bottom - top, matrix.columns), None), 0
        for part in matrix.parts:
            first, last = max(top, start), min(bottom, start + part.rows)
            if first < last:
                within = slice(first - start, last - start)
                index = (expert, within) if matrix.stacked_on_disk else (within,)
                self._fill([f"{part.module(expert)}.weight"], rows[first - top : last - top], index)
            start += part.rows
        return rows

    def _join(self, matrix: Matrix, spec: TensorSpec, destination: Tensor, expert: int) -> None:
        start = 0
        for part in matrix.parts:
            stop = start + spec.shape(part.rows, matrix.columns)[0]
            names = [f"{part.module(expert)}.{suffix}" for suffix in (spec.suffix, *spec.aliases)]
            self._fill(names, destination[start:stop])
            start = stop

    def _allocate(self, matrix: Matrix, spec: TensorSpec) -> Tensor:
        shape = spec.shape(matrix.rows, matrix.columns)
        return self._empty((matrix.experts, *shape) if matrix.experts else shape, spec.dtype)

    def _empty(self, shape: Sequence[int], dtype: str | None) -> Tensor:
        return torch.empty(
            shape, dtype=torch_dtype(dtype) if dtype else self._context.dtype, device=self._context.device
        )


def _each_expert(matrix: Matrix, whole: Tensor) -> Iterable[Tensor]:
    return whole.unbind() if matrix.experts else [whole]


def _strip_rows(matrix: Matrix, specs: Sequence[TensorSpec]) -> int:
    """A height that cuts through the reach of no scale."""
    block = math.lcm(*(spec.block[0] for spec in specs))
    strips = 1 if any(spec.scalar for spec in specs) else math.ceil(_STRIPS / (matrix.experts or 1))
    return math.ceil(matrix.rows / strips / block) * block
