"""Kernels that pass each step to one of several backends, by its number of tokens."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from core.api import (
    AttentionBatch,
    ExpertWeights,
    LayerParameters,
    LinearKernel,
    LinearNeed,
    MoEKernel,
    MoENeed,
    QuantizedInput,
    Weights,
)
from core.plan import Binding


class _Ranges:
    """The kernels that share a site, in the order of their token ranges."""

    def __init__(self, kernels: Mapping[Binding, Any]) -> None:
        bindings = sorted(kernels, key=lambda each: each.tokens)
        self.kernels = [kernels[each] for each in bindings]
        self._ends = [each.tokens[1] for each in bindings]

    def prepare(self, weights: Weights | ExpertWeights) -> list[Any]:
        """Let every kernel prepare the weights. All keep the stored tensors, so these are in memory once."""
        return [each.prepare(weights) for each in self.kernels]

    def pick(self, prepared: Sequence[Any], tokens: int) -> tuple[Any, Any]:
        """Return the kernel for a step of `tokens` tokens, and its own prepared weights."""
        index = bisect_left(self._ends, tokens)
        return self.kernels[index], prepared[index]

    def kernel_for(self, tokens: int) -> Any:
        return self.kernels[bisect_left(self._ends, tokens)]


class LinearByTokens(LinearKernel[list[Any]]):
    """The kernel of a linear site that the plan has split among backends."""

    def __init__(self, kernels: Mapping[Binding, Any]) -> None:
        self._ranges = _Ranges(kernels)
        super().__init__(self._ranges.kernels[0].need, self._ranges.kernels[0].context)

    def prepare(self, weights: Weights) -> list[Any]:
        return self._ranges.prepare(weights)

    def run(self, weights: list[Any], x: Tensor) -> Tensor:
        kernel, own = self._ranges.pick(weights, x.shape[0])
        out: Tensor = kernel.run(own, x)
        return out

    def run_quantized(self, weights: list[Any], x: QuantizedInput) -> Tensor:
        kernel, own = self._ranges.pick(weights, x.tokens)
        out: Tensor = kernel.run_quantized(own, x)
        return out


class MoEByTokens(MoEKernel[list[Any]]):
    """The kernel of an MoE site that the plan has split among backends."""

    def __init__(self, kernels: Mapping[Binding, Any]) -> None:
        self._ranges = _Ranges(kernels)
        super().__init__(self._ranges.kernels[0].need, self._ranges.kernels[0].context)

    def prepare(self, weights: ExpertWeights) -> list[Any]:
        return self._ranges.prepare(weights)

    def run(self, weights: list[Any], x: Tensor, router_logits: Tensor) -> Tensor:
        kernel, own = self._ranges.pick(weights, x.shape[0])
        out: Tensor = kernel.run(own, x, router_logits)
        return out

    def run_routed(self, weights: list[Any], x: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> Tensor:
        kernel, own = self._ranges.pick(weights, x.shape[0])
        out: Tensor = kernel.run_routed(own, x, expert_ids, expert_weights)
        return out


class AttentionByTokens:
    """The kernel of a GQA site's prefill, if the plan has split it. `AttentionPlanner` plans the same backend."""

    def __init__(self, kernels: Mapping[Binding, Any]) -> None:
        self._ranges = _Ranges(kernels)
        self.need = self._ranges.kernels[0].need

    def run(self, queries: Tensor, cache: Any, batch: AttentionBatch, out: Tensor) -> None:
        self._ranges.kernel_for(queries.shape[0]).run(queries, cache, batch, out)

    def run_with(self, queries: Tensor, cache: Any, batch: AttentionBatch, out: Tensor, layer: LayerParameters) -> None:
        self._ranges.kernel_for(queries.shape[0]).run_with(queries, cache, batch, out, layer)


def joined(kernels: Mapping[Binding, Any]) -> Any:
    """Return one kernel for all token counts, from the kernels that are bound to a site in one phase."""
    (binding, kernel), *others = kernels.items()
    if not others:
        return kernel
    if isinstance(binding.need, LinearNeed):
        return LinearByTokens(kernels)
    return MoEByTokens(kernels) if isinstance(binding.need, MoENeed) else AttentionByTokens(kernels)
