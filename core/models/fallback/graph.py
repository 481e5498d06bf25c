"""The graph of a forward pass: operations without side effects, on tensors whose sizes depend on the token count.

A graph is whatever its output node depends on. Passes rewrite nodes in place, and what is then unused drops out.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

TRACED_DTYPE = torch.bfloat16
"""Stands for the activations' dtype in a graph. It has 16 bits, so that a model's casts to float32 are recorded."""


class UnsupportedError(Exception):
    """The model does something that the fallback cannot serve correctly. The message says what, and where."""


@dataclass(frozen=True, slots=True)
class Length:
    """A size or index that is `scale` times the step's token count, plus `offset`."""

    scale: int = 1
    offset: int = 0


@dataclass(frozen=True, slots=True)
class Sharded:
    """A size that tensor parallelism divides among the ranks. `heads` is as in `Part`."""

    size: int
    heads: int = 0


Size = int | Length


@dataclass(eq=False, slots=True, repr=False)
class Node:
    """One tensor of a forward pass, and the operation that computes it: an ATen operator, or a function of `ops`."""

    op: Callable[..., Any]
    args: tuple[Any, ...]
    shape: tuple[Any, ...]
    """The tensor's sizes before any sharding, each an `int` or a `Length`."""
    dtype: torch.dtype
    scope: str = ""
    """The name of the module that ran the operation."""
    kwargs: dict[str, Any] = field(default_factory=dict)
    output: int | None = None
    """Which of the operation's results this is, if it has several."""

    @property
    def inputs(self) -> list["Node"]:
        return [each for each in self.leaves if isinstance(each, Node)]

    @property
    def leaves(self) -> list[Any]:
        """All arguments, with lists flattened."""
        given = (*self.args, *self.kwargs.values())
        return [leaf for each in given for leaf in (each if isinstance(each, list | tuple) else (each,))]

    @property
    def where(self) -> str:
        """The node's module, as messages name it."""
        return self.scope or "its forward pass"

    def then(self, op: Callable[..., Any], *args: Any, shape: Iterable[Any] | None = None) -> "Node":
        """Return a new node for `op(self, *args)`, of this dtype and by default of this shape."""
        return Node(op, (self, *args), self.shape if shape is None else tuple(shape), self.dtype, self.scope)

    def become(self, op: Callable[..., Any], *args: Any) -> None:
        """Compute the same tensor by another operation."""
        self.op, self.args, self.kwargs, self.output = op, args, {}, None

    def map_arguments(self, change: Callable[[Any], Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return the positional and keyword arguments, with `change` applied to each leaf."""
        return map_arguments(change, self.args, self.kwargs)


@dataclass(frozen=True, slots=True)
class Target:
    """What a graph's symbolic sizes, dtype and device stand for in one run."""

    tokens: int
    ways: int = 1
    dtype: torch.dtype = torch.float32
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))

    def resolve(self, leaf: Any) -> Any:
        if isinstance(leaf, Length):
            return leaf.scale * self.tokens + leaf.offset
        if isinstance(leaf, Sharded):
            return leaf.size // min(self.ways, leaf.heads or self.ways)
        if isinstance(leaf, torch.device):
            return self.device
        return self.dtype if leaf is TRACED_DTYPE else leaf

    def run(self, node: Node, values: Mapping[Node, Any]) -> Any:
        """Compute a node from the `values` of its inputs."""
        args, kwargs = node.map_arguments(lambda leaf: values[leaf] if isinstance(leaf, Node) else self.resolve(leaf))
        result = node.op(*args, **kwargs)
        return result if node.output is None else result[node.output]


def map_arguments(
    change: Callable[[Any], Any], args: Iterable[Any], kwargs: Mapping[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Apply `change` to each of an operation's arguments, and to each element of those that are lists."""

    def mapped(each: Any) -> Any:
        return tuple(map(change, each)) if isinstance(each, list | tuple) else change(each)

    return tuple(map(mapped, args)), {key: mapped(each) for key, each in kwargs.items()}


def ancestors(*outputs: Node, stop: Callable[[Node], bool] = lambda _: False) -> list[Node]:
    """Return `outputs` and all that they depend on, inputs first. Of a node that `stop` accepts, no input is taken."""
    order, seen = [], set()
    stack = [(each, False) for each in reversed(outputs)]
    while stack:
        node, is_ready = stack.pop()
        if is_ready:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            stack += [] if stop(node) else [(each, False) for each in reversed(node.inputs)]
    return order


def users_of(nodes: Iterable[Node]) -> dict[Node, list[Node]]:
    """Map each node to those among `nodes` that read it."""
    users = defaultdict(list)
    for node in nodes:
        for each in dict.fromkeys(node.inputs):
            users[each].append(node)
    return users


def descendants(nodes: Iterable[Node], *ops: Callable[..., Any]) -> set[Node]:
    """Return those of `nodes`, which come inputs first, that run one of `ops` or depend on one that does."""
    found: set[Node] = set()
    for node in nodes:
        if node.op in ops or not found.isdisjoint(node.inputs):
            found.add(node)
    return found


def before(node: Node, ops: Collection[Callable[..., Any]]) -> Node:
    """Follow a node's first argument back for as long as its operation is one of `ops`."""
    while node.op in ops:
        node = node.args[0]
    return node


def token_axes(shape: Iterable[Any]) -> list[int]:
    """Return the axes whose size depends on the token count."""
    return [axis for axis, size in enumerate(shape) if isinstance(size, Length)]
