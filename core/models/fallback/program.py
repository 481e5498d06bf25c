"""Runs a graph in the engine, step by step, with everything that is the same in all steps computed beforehand."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from core.api.models import Batch
from core.models.fallback import ops
from core.models.fallback.evaluation import Evaluator
from core.models.fallback.graph import Length, Node, ancestors

Bind = Callable[[Node], Node]
"""Returns a node like the given one, whose operation is one of core's layers if it has one for it."""
BATCH = Node(ops.Placeholder("batch"), (), (), torch.int32)
"""Stands for the step's `Batch` among a bound node's arguments."""


class Program:
    """Computes `output` from the value of the node `given`. It never synchronizes with the device."""

    def __init__(self, output: Node, given: Node, constants: Evaluator, bind: Bind) -> None:
        self._given, self._output, self._target = given, output, constants.target
        self._constants: dict[Node, Any] = {}
        self._steps: list[tuple[Node, Node, list[Node]]] = []
        varying = {given}
        for node in ancestors(output, stop=lambda each: each is given or each.op is ops.table):
            has_length = any(isinstance(each, Length) for each in node.leaves)
            if node is not given and (node.op is ops.positions or has_length or not varying.isdisjoint(node.inputs)):
                varying.add(node)
                self._steps.append((node, bound := bind(node), []))
                self._constants |= {x: constants(x) for x in bound.inputs if x not in varying and x is not BATCH}
        last_uses: Mapping[Node, list[Node]] = {x: spent for _, bound, spent in self._steps for x in bound.inputs}
        for node, spent in last_uses.items():
            spent.append(node)

    def __call__(self, x: Tensor, tokens: int, batch: Batch | None = None) -> Tensor:
        target, values = replace(self._target, tokens=tokens), {**self._constants, self._given: x, BATCH: batch}
        for node, bound, spent in self._steps:
            values[node] = target.run(bound, values)
            for each in spent:  # Free each tensor after its last use, as Python would in the model's own code.
                del values[each]
        result: Tensor = values[self._output]
        return result
