"""Turns the Plan's sites into layers. A site that was not described and negotiated cannot be built."""

from collections.abc import Mapping
from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor

from core.api import BuildContext, LinearNeed, QKTransform, TensorSpec, Weights
from core.checkpoint.loader import Fill
from core.description import LinearSite
from core.layers.shells import AddNorm, Attention, Linear
from core.ops import Ops
from core.plan import Binding, Plan


class Builder:
    def __init__(self, plan: Plan, context: BuildContext, ops: Ops, kernels: Mapping[Binding, Any], fill: Fill) -> None:
        self.context = context
        self.ops = ops
        self._plan = plan
        self._kernels = kernels
        self._fill = fill
        self._linears = {site.name: site for site in plan.model.linears}
        self._bindings: dict[str, list[Binding]] = {}
        for binding in plan.bindings:
            for site in binding.sites:
                self._bindings.setdefault(site, []).append(binding)
        self._tensors: dict[str, Tensor] = {}

    def tensor(self, name: str) -> Tensor:
        """One of the description's plain tensors. It is read once, however many layers share it."""
        if name not in self._tensors:
            self._tensors[name] = self._read({name: self._plan.model.tensors[name]}, self.context.dtype)
        return self._tensors[name]

    def add_norm(self, name: str, eps: float) -> AddNorm:
        return AddNorm(self.ops, self.tensor(f"{name}.weight"), eps)

    def linear(self, name: str) -> Linear:
        site, (binding,) = self._linears[name], self._bindings[name]
        assert isinstance(binding.need, LinearNeed)
        stored = self._plan.weights.formats[binding.need.weight_format]
        biases = {f"{part.name}.bias": (part.rows,) for part in site.parts}
        weights = Weights(
            tensors={spec.suffix: self._join(site, spec) for spec in stored.tensors},
            bias=self._read(biases, self.context.dtype) if site.bias else None,
            dequantize=resolve_name(stored.dequantize),
        )
        kernel = self._kernels[binding]
        return Linear(kernel, kernel.prepare(weights))

    def attention(self, name: str, transform: QKTransform) -> Attention:
        kernels = {binding.phase: self._kernels[binding] for binding in self._bindings[name] if binding.phase}
        return Attention(name, transform, kernels)

    def _join(self, site: LinearSite, spec: TensorSpec) -> Tensor:
        shapes = {f"{part.name}.{spec.suffix}": spec.shape(part.rows, site.columns) for part in site.parts}
        if (first := next(iter(shapes))) in self._plan.model.tensors:
            return self.tensor(first)  # A head that is tied to the embedding.
        return self._read(shapes, getattr(torch, spec.dtype) if spec.dtype else self.context.dtype)

    def _read(self, shapes: Mapping[str, tuple[int, ...]], dtype: torch.dtype) -> Tensor:
        """Read tensors straight into consecutive rows of a new one, so that a join needs no second copy."""
        rows = [shape[0] for shape in shapes.values()]
        others = next(iter(shapes.values()))[1:]
        joined = torch.empty((sum(rows), *others), dtype=dtype, device=self.context.device)
        for name, destination in zip(shapes, joined.split(rows), strict=True):
            self._fill(name, destination)
        return joined
