"""Assembles checkpoint tensors into the weights that backends prepare.

The result is this rank's shard, with fused projections concatenated and experts stacked, and is still quantized. Each
tensor is read directly into its final buffer, so loading needs little extra memory. A matrix's rows are its output
features, and its columns are its input features.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from itertools import count
from pkgutil import resolve_name

import torch
from torch import Tensor

from core.api import E8M0, UNQUANTIZED, BuildContext, TensorSpec, Weights, torch_dtype
from core.api.models import Matrix, ModelDescription, Part
from core.checkpoint.loader import Fill, Index
from core.errors import CheckpointError
from core.plan import WeightsPlan

# Quantize at load in strips of rows. Quantizing makes three float32 copies of its input, and the copies of one strip
# are smaller than the finished matrix.
_STRIPS = 16
# Experts below this size are read on one thread: copying one is faster than handing over the GIL.
_THREADED_FROM_BYTES, _MAX_THREADS = 2**18, 8
_DUMMY_EXPONENTS = 117, 121  # Arbitrary E8M0 bytes would overflow.
_PLAIN, _BIAS = TensorSpec("weight"), TensorSpec("bias", block=(1, 0))


@cache
def dequantizer(path: str) -> Callable[[Mapping[str, Tensor]], Tensor]:
    """Return a format's `dequantize`, always as the same object, since a weight update compares what kernels keep."""
    function: Callable[[Mapping[str, Tensor]], Tensor] = resolve_name(path)
    return function


@dataclass(frozen=True, slots=True)
class Shard:
    """This rank's shard: its index into a sharded matrix's `starts`, and the first expert that it holds."""

    tp_rank: int
    first_expert: int = 0


class Assembler:
    """Loads this rank's tensors and weight matrices from a checkpoint, through `fill`."""

    def __init__(self, model: ModelDescription, weights: WeightsPlan, context: BuildContext, fill: Fill) -> None:
        self._model = model
        self._weights = weights
        self._context = context
        self._fill = fill
        self._tensors: dict[str, Tensor] = {}

    def tensor(self, name: str, shard: Shard) -> Tensor:
        """Load one of the model description's plain tensors. It is read once, however many layers share it."""
        if name not in self._tensors:
            self._tensors[name] = self._read_tensor(name, shard)
        return self._tensors[name]

    def scale(self, name: str) -> float:
        """Load a calibrated scale. Exporters write 0 or -1 for one that they did not calibrate, which counts as 1."""
        if self._weights.dummy:
            return 1.0
        self._fill([name], stored := torch.empty((), dtype=torch.float32, device="cpu"))
        return float(stored) if 0 < float(stored) < math.inf else 1.0

    def matrix(self, site: str, matrix: Matrix, shard: Shard, bias: bool = False) -> Weights:
        """Load this rank's shard of a site's weight matrix, quantizing it at load if the plan says so."""
        stored = self._weights.formats[self._weights.site_formats[site]]
        tensors: Mapping[str, Tensor]
        if (tied := f"{matrix.parts[0].name}.weight") in self._model.tensors:
            tensors = {"weight": self.tensor(tied, shard)}
        elif self._weights.quantize_at_load and stored.name != UNQUANTIZED:
            tensors = self._quantized(matrix, shard, stored.tensors, str(stored.quantize))
        else:
            tensors = {spec.suffix: self._read(matrix, shard, spec) for spec in stored.tensors}
        biases = self._read(matrix, shard, _BIAS)[..., 0] if bias else None
        if biases is not None and matrix.column_starts and shard.tp_rank:
            biases.zero_()  # Row-parallel outputs are summed over ranks, so only rank 0 keeps the bias.
        return Weights(tensors, biases, dequantizer(stored.dequantize))

    def _read_tensor(self, name: str, shard: Shard) -> Tensor:
        described = self._model.tensors[name]
        tensor = self._buffer(described.shape, described.dtype)
        if described.starts and described.sections:
            start = 0
            for section in tensor.split(list(described.sections)):
                self._fill([name], section, (_span(start + shard.tp_rank * len(section), len(section)),))
                start += len(described.starts) * len(section)
        else:
            index = (_span(described.starts[shard.tp_rank], described.shape[0]),) if described.starts else ()
            self._fill([name], tensor, index)
        return tensor

    def _read(self, matrix: Matrix, shard: Shard, spec: TensorSpec) -> Tensor:
        whole = self._allocate(matrix, spec)
        destinations = whole.unbind() if matrix.experts else [whole]

        @torch.inference_mode()  # Inference mode is per thread.
        def read(expert: int, destination: Tensor) -> None:
            if spec.block[0]:
                heights = [spec.shape(part.rows, matrix.columns)[0] for part in matrix.parts]
                for part, rows in zip(matrix.parts, destination.split(heights), strict=True):
                    self._copy(matrix, part, shard, expert, spec, rows)
                if matrix.alternates:
                    destination.copy_(_gate_first(destination))
            else:
                self._copy_common(matrix, shard, expert, spec, destination)

        # Dummy weights stay on one thread, so that their random values are drawn in order.
        if matrix.experts and destinations[0].nbytes >= _THREADED_FROM_BYTES and not self._weights.dummy:
            with ThreadPoolExecutor(min(torch.get_num_threads(), _MAX_THREADS)) as pool:
                list(pool.map(read, count(), destinations))
        else:
            list(map(read, count(), destinations))
        if self._weights.dummy and spec.dtype == E8M0:
            whole.random_(*_DUMMY_EXPONENTS)
        if matrix.column_overlaps and spec.block[1]:
            whole[..., : matrix.column_overlaps[shard.tp_rank] // spec.block[1]].zero_()
        return whole

    def _copy_common(self, matrix: Matrix, shard: Shard, expert: int, spec: TensorSpec, into: Tensor) -> None:
        """Load a tensor that applies to all output features, such as a per-tensor scale.

        The checkpoint has one for each part of a fused matrix, but the fused matrix has only one, so they must be
        equal.
        """
        first, *others = matrix.parts
        self._copy(matrix, first, shard, expert, spec, into)
        for part in others:
            self._copy(matrix, part, shard, expert, spec, own := torch.empty_like(into))
            if not (self._weights.dummy or torch.equal(own, into)):
                names = " and ".join(each.module(shard.first_expert + expert) for each in (first, part))
                raise CheckpointError(f"{names} run as one matrix, but differ in their {spec.suffix}")

    def _quantized(
        self, matrix: Matrix, shard: Shard, specs: Sequence[TensorSpec], quantizer: str
    ) -> dict[str, Tensor]:
        tensors = {spec.suffix: self._allocate(matrix, spec) for spec in specs}
        quantize, height = resolve_name(quantizer), _strip_rows(matrix, specs)
        for expert in range(matrix.experts or 1):
            for top in range(0, matrix.rows, height):
                strip = quantize(self._plain_rows(matrix, shard, expert, top, min(top + height, matrix.rows)))
                for spec in specs:
                    whole = tensors[spec.suffix][expert] if matrix.experts else tensors[spec.suffix]
                    block = spec.block[0] or height
                    whole[top // block : (top + height) // block].copy_(strip[spec.suffix])
            for spec in specs if matrix.alternates else ():
                if spec.block[0]:
                    tensors[spec.suffix][expert].copy_(_gate_first(tensors[spec.suffix][expert]))
        return tensors

    def _plain_rows(self, matrix: Matrix, shard: Shard, expert: int, top: int, bottom: int) -> Tensor:
        """Read rows `top` to `bottom` of the fused matrix from an unquantized checkpoint."""
        rows, start = self._empty((bottom - top, matrix.columns), None), 0
        for part in matrix.parts:
            first, last = max(top, start), min(bottom, start + part.rows)
            if first < last:
                self._copy(matrix, part, shard, expert, _PLAIN, rows[first - top : last - top], skipped=first - start)
            start += part.rows
        return rows

    def _copy(
        self, matrix: Matrix, part: Part, shard: Shard, expert: int, spec: TensorSpec, into: Tensor, skipped: int = 0
    ) -> None:
        """Fill `into` with rows of this rank's shard of one part, starting `skipped` rows into the shard."""
        expert += shard.first_expert
        row = skipped + (part.starts[shard.tp_rank] if part.starts else 0)
        column = matrix.column_starts[shard.tp_rank] if matrix.column_starts else 0
        index: Index = tuple(
            _span(start // block if block else 0, size)
            for start, block, size in zip((row, column), spec.block, into.shape, strict=True)
        )
        if matrix.on_disk(spec).transposed:
            index, into = index[::-1], into.T
        if not spec.block[0] and not matrix.stacked_on_disk:
            index, into = (index[0 if spec.transposed else 1],), into.view(-1)
        index = () if spec.scalar else (expert, *index) if matrix.stacked_on_disk else index
        suffixes = {f"{part.module(expert)}.{suffix}": suffix for suffix in (spec.suffix, *spec.aliases)}
        if suffixes[self._fill(list(suffixes), into, index)] in spec.reciprocals:
            into.reciprocal_()

    def _allocate(self, matrix: Matrix, spec: TensorSpec) -> Tensor:
        shape = spec.shape(matrix.rows, matrix.columns)
        return self._buffer((matrix.experts, *shape) if matrix.experts else shape, spec.dtype)

    def _buffer(self, shape: Sequence[int], dtype: str | None) -> Tensor:
        """Allocate a tensor that will be returned to the caller, as opposed to a temporary one."""
        return self._empty(shape, dtype)

    def _empty(self, shape: Sequence[int], dtype: str | None) -> Tensor:
        return torch.empty(
            shape, dtype=torch_dtype(dtype) if dtype else self._context.dtype, device=self._context.device
        )


def _gate_first(alternating: Tensor) -> Tensor:
    return torch.cat([alternating[0::2], alternating[1::2]])


def _span(start: int, size: int) -> slice:
    return slice(start, start + size)


def _strip_rows(matrix: Matrix, specs: Sequence[TensorSpec]) -> int:
    """Return the number of rows to quantize at a time, such that no scale's block spans two strips."""
    block = math.lcm(*(spec.block[0] or matrix.rows for spec in specs))
    strips = 1 if any(spec.scalar for spec in specs) else math.ceil(_STRIPS / (matrix.experts or 1))
    return math.ceil(matrix.rows / strips / block) * block
