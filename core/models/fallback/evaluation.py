"""Computes parts of a graph. Passes do so on random data, to learn what the operations do."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from core.models.fallback import ops
from core.models.fallback.graph import Node, Target, ancestors

PROBED_TOKENS = 16


class Evaluator:
    """Computes nodes on demand, and keeps their `values`. `load` supplies weights, and tables have `context` rows."""

    def __init__(self, target: Target, context: int, load: Callable[[Node], Tensor]) -> None:
        self.target = target
        self.values: dict[Node, Any] = {}
        self._context = context
        self._load = load

    def __call__(self, output: Node) -> Tensor:
        for node in ancestors(output, stop=lambda each: each in self.values or each.op is ops.table):
            if node not in self.values:
                self.values[node] = self._compute(node)
        value: Tensor = self.values[output]
        return value

    def for_sequence(self, length: int) -> "Evaluator":
        """Return an evaluator with the same weights, for one sequence of this length."""
        return Evaluator(replace(self.target, tokens=length), self._context, self)

    def _compute(self, node: Node) -> Any:
        if node.op is ops.weight:
            return self._load(node)
        if node.op is ops.positions:
            return self._positions()
        if node.op is ops.table:
            return self.for_sequence(self._context)(node.args[0])
        return self.target.run(node, self.values)

    def _positions(self) -> Tensor:
        return torch.arange(self.target.tokens, dtype=torch.int32, device=self.target.device)


class Probe(Evaluator):
    """An evaluator in float32 with random weights, for a few tokens whose positions span the context."""

    def __init__(self, context: int = 1, tokens: int = PROBED_TOKENS) -> None:
        super().__init__(Target(tokens), context, self.moderate)
        self._generator = torch.Generator().manual_seed(0)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator)

    def moderate(self, node: Node) -> Tensor:
        """Return a value that any operation accepts for a node: floats near 1, and otherwise zeros and ones."""
        shape, dtype = tuple(map(self.target.resolve, node.shape)), self.target.resolve(node.dtype)
        if dtype.is_floating_point or dtype.is_complex:
            return torch.rand(shape, generator=self._generator, dtype=dtype) + 0.5
        return torch.randint(2, shape, generator=self._generator).to(dtype)

    def feed(self, node: Node) -> Tensor:
        """Give a node random values whose size grows by token, so that both an epsilon and a clamp would show."""
        rows = self.normal(*map(self.target.resolve, node.shape)).view(self.target.tokens, -1)
        rows *= torch.logspace(-4, 4, len(rows))[:, None]
        self.values[node] = value = rows.view(*map(self.target.resolve, node.shape))
        return value

    def agree(self, actual: Tensor, expected: Tensor) -> bool:
        """Whether two tensors, each with its tokens outermost, are equal but for rounding."""
        if actual.numel() != expected.numel():
            return False
        actual, expected = (each.reshape(self.target.tokens, -1) for each in (actual, expected))
        return bool(((actual - expected).abs() <= 2e-5 * expected.abs().amax(1, keepdim=True)).all())

    def _positions(self) -> Tensor:
        return torch.linspace(0, self._context - 1, self.target.tokens, dtype=torch.float64).int()


def acts_on_pieces(
    node: Node,
    axes: Mapping[Node, int],
    output_axis: int,
    pieces: Sequence[int],
    run: Callable[[int, Mapping[Node, Tensor]], Tensor],
) -> bool:
    """Whether an operation gives the same result when its inputs are split along `axes`, and run piece by piece.

    The axes have `sum(pieces)` units, such as tokens or heads. `run(units, inputs)` runs the operation on that many.
    """
    probe, total = Probe(), sum(pieces)
    whole = {each: probe.moderate(each) for each in node.inputs}
    try:
        run(total, whole)
    except (RuntimeError, IndexError):  # An index of 1 is out of range, as for a single group of experts.
        whole = {each: value if value.is_floating_point() else torch.zeros_like(value) for each, value in whole.items()}
    split = {
        each: whole[each].split([whole[each].shape[axis] // total * units for units in pieces], axis)
        for each, axis in axes.items()
    }
    try:
        results = [run(units, whole | {each: split[each][n] for each in split}) for n, units in enumerate(pieces)]
        joined, expected = torch.cat(results, output_axis), run(total, whole)
    except (RuntimeError, IndexError, ValueError):
        return False
    return joined.shape == expected.shape and torch.allclose(joined, expected, rtol=1e-4, atol=1e-5, equal_nan=True)


def signature(node: Node) -> str:
    """Return a key that is equal for nodes that do the same to inputs of the same shapes, as in different layers."""

    def outline(leaf: Any) -> Any:
        return (leaf.shape, leaf.dtype) if isinstance(leaf, Node) else type(leaf) if type(leaf) is ops.Norm else leaf

    return repr((node.op, node.output, node.map_arguments(outline)))
