"""A dispatch mode that records every tensor operation as a node, and computes only shapes.

In-place operations are recorded as their out-of-place forms, so that the graph has no side effects.
"""

import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from core.models.fallback import ops
from core.models.fallback.evaluation import Evaluator
from core.models.fallback.graph import Node, Target, UnsupportedError, ancestors, map_arguments

aten = torch.ops.aten
CPU, META = torch.device("cpu"), torch.device("meta")
RECORDER: ContextVar["Recorder"] = ContextVar("recorder")

_COPIES = {"alias", "clone", "contiguous", "detach", "detach_", "lift_fresh", "lift_fresh_copy"}
_CASTS = {"to", "_to_copy", "type_as"}
_RESHAPES = {"view", "_unsafe_view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze"}
_SPLITS = {"split", "split_with_sizes", "chunk", "tensor_split"}
_FILLS = {"zeros_like": 0, "new_zeros": 0, "empty_like": 0, "new_empty": 0, "empty": 0, "ones_like": 1, "new_ones": 1}
_SCATTERS = {aten.slice.Tensor: aten.slice_scatter.default, aten.select.int: aten.select_scatter.default}


class Traced(Tensor):
    """A tensor with no data that claims to be on the CPU, and knows the node that computes it."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    meta: Tensor
    viewed: "Traced | None"
    """The tensor whose memory this one shares, if it is a view."""
    _node: Node
    _viewed_node: Node | None

    def __new__(cls, node: Node, meta: Tensor, viewed: "Traced | None" = None) -> "Traced":
        self: Traced = Tensor._make_wrapper_subclass(cls, meta.shape, meta.stride(), dtype=meta.dtype, device=CPU)
        self.meta, self.viewed, self._node, self._viewed_node = (
            meta,
            viewed,
            node,
            viewed.node if viewed is not None else None,
        )
        return self

    def __init__(self, *_: Any) -> None:
        pass

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Traced({list(self.shape)})"

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        raise NotImplementedError("a traced tensor has no values")

    def tolist(self) -> Any:
        return RECORDER.get().read_on_host(self).tolist()

    @property
    def node(self) -> Node:
        """The node of the tensor's present value, after any writes to the tensor that it views."""
        if self.viewed is not None and (base := self.viewed.node) is not self._viewed_node:
            is_alias = self._node is self._viewed_node
            self._node = base if is_alias else replace(self._node, args=(base, *self._node.args[1:]))
            self._viewed_node = base
        return self._node

    def write(self, value: Node) -> None:
        """Overwrite the tensor's value, and with it that part of the tensor that it views."""
        view = self.node
        if self.viewed is None:
            if view.op in (ops.weight, ops.constant) and view.scope:
                raise UnsupportedError(
                    f"{value.where} changes {view.scope} as it runs, so steps would affect each other"
                )
            self._node = value
        elif view is (base := self.viewed.node):
            self.viewed.write(value)
        elif view.op is ops.reshape:
            self.viewed.write(value.then(ops.reshape, base.shape, shape=base.shape))
        elif view.op in _SCATTERS:
            self.viewed.write(base.then(_SCATTERS[view.op], value, *view.args[1:]))
        else:
            raise UnsupportedError(f"{value.where} writes in place to the result of {view.op}")


@dataclass(frozen=True, slots=True)
class _Result:
    """What an operation gives on the meta device."""

    meta: Any
    is_view: bool


class Recorder(TorchDispatchMode):
    """Records the operations of one forward pass. Use it in inference mode, which keeps composite operators whole."""

    def __init__(self, most_operations: float = math.inf) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.operations = 0
        self._most_operations = most_operations
        self.scopes = [""]
        """The names of the modules that are running, the innermost last."""
        self._results: dict[tuple[Any, str], _Result] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing is compiled here, and the guard would slow every operation.

    def emit(self, op: Callable[..., Any], args: Sequence[Any], shape: Sequence[int], dtype: torch.dtype) -> Traced:
        """Record an operation of `ops`."""
        node = Node(op, tuple(map(self._argument, args)), tuple(shape), dtype, self.scopes[-1])
        with torch._C._DisableTorchDispatch():
            return Traced(node, torch.empty(shape, dtype=dtype, device=META))

    def read_on_host(self, x: Tensor) -> Tensor:
        """Return the value of a tensor that depends on no token and no weight. Any other would need a host sync."""
        if not isinstance(x, Traced):
            return x
        if any(isinstance(each.op, ops.Placeholder) for each in ancestors(x.node)):
            where = self.scopes[-1] or "its forward pass"
            raise UnsupportedError(f"{where} reads a tensor's values on the host, which a CUDA graph cannot do")
        with torch._C._DisableTorchDispatch():
            return Evaluator(Target(0), 0, lambda _: x)(x.node)

    def __torch_dispatch__(self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        args, kwargs = _mapped(Tensor, self._traced, args, kwargs or {})
        name = op.overloadpacket.__name__
        self.operations += 1
        if self.operations > self._most_operations:
            raise UnsupportedError(f"{self.scopes[-1]} loops over the tokens, outside the attention hook")
        if name.startswith("conv") and args[1].shape[-1] > 1:  # Later passes would find it, but only after a scan.
            raise UnsupportedError(f"{self.scopes[-1]} mixes tokens outside the attention hook (a convolution)")
        if name.endswith("dropout") and not args[2]:
            return args[0]
        if name == "index_put" and _indexes_by_mask(op, args) and _fills_by_mask(*args, **kwargs):
            op, name, args = aten.masked_fill.Tensor, "masked_fill", (args[0], args[1][0], args[2])
        if op._schema.is_mutable and name not in _COPIES:
            return self._in_place(op, name, args, kwargs)
        if any(each.name == "device" and each.kwarg_only for each in op._schema.arguments):
            kwargs["device"] = CPU
        if (result := self._on_meta(op, args, kwargs)) is None:
            args, kwargs = _mapped(Tensor, self.read_on_host, args, kwargs)
            return tree_map_only(Tensor, self._traced, op(*args, **kwargs))
        viewed = args[0] if result.is_view else None
        if isinstance(result.meta, Tensor):
            return Traced(self._node(op, name, args, kwargs, result.meta), result.meta, viewed)
        nodes = self._nodes(op, name, args, kwargs, result.meta)
        return [Traced(node, meta, viewed) for node, meta in zip(nodes, result.meta, strict=True)]

    def _on_meta(self, op: Any, args: Any, kwargs: Any) -> _Result | None:
        """Run an operation for its shapes, or return None if it needs values. Layers repeat, so results are kept."""
        key = op, repr(_mapped(Traced, lambda x: (x.shape, x.stride(), x.dtype), args, kwargs))
        if key not in self._results:
            args, kwargs = _mapped(Traced, lambda x: x.meta, args, kwargs)
            args, kwargs = _mapped(torch.device, lambda _: META, args, kwargs)
            if not all("Tensor" in str(each.type) for each in op._schema.returns) or _indexes_by_mask(op, args):
                return None
            try:
                meta = op(*args, **kwargs)
            except (NotImplementedError, RuntimeError) as error:
                if isinstance(error, NotImplementedError) or "meta" in str(error).lower():
                    return None
                raise
            first = meta if isinstance(meta, Tensor) else meta[0]
            is_view = any(isinstance(x, Tensor) and x.untyped_storage() is first.untyped_storage() for x in args[:1])
            self._results[key] = _Result(meta, is_view)
        return self._results[key]

    def _node(self, op: Any, name: str, args: Any, kwargs: Any, meta: Tensor) -> Node:
        """Make an operation's node. Operators that do the same get one spelling, in which every size is explicit."""
        shape = tuple(meta.shape)
        if name in _COPIES or (name in _CASTS and meta.dtype == args[0].dtype):
            node: Node = args[0].node
            return node
        if name in _CASTS:
            op, args, kwargs = ops.cast, (args[0], meta.dtype), {}
        elif name in _RESHAPES and meta.dtype == args[0].dtype:
            op, args, kwargs = ops.reshape, (args[0], shape), {}
        elif name in ("expand", "expand_as", "broadcast_to"):
            op, args, kwargs = ops.expand, (args[0], shape), {}
        elif name in _FILLS:
            op, args, kwargs = aten.full.default, (shape, _FILLS[name]), {"dtype": meta.dtype, "device": CPU}
        elif op is aten.masked_fill.Tensor:  # This reads its value on the host.
            op, args = aten.where.self, (args[1], args[2].node.then(ops.cast, meta.dtype), args[0])
        node = Node(op, tuple(args), shape, meta.dtype, self.scopes[-1], dict(kwargs))
        node.args, node.kwargs = node.map_arguments(self._argument)
        return node

    def _nodes(self, op: Any, name: str, args: Any, kwargs: Any, metas: Sequence[Tensor]) -> list[Node]:
        """Make a node for each result of an operation that has several."""
        if name in _SPLITS:
            axis = (args[2] if len(args) > 2 else kwargs.get("dim", 0)) % args[0].dim()
            ends = list(accumulate((meta.shape[axis] for meta in metas), initial=0))
            slices = [(args[0], axis, ends[n], ends[n + 1]) for n in range(len(metas))]
            return [self._node(aten.slice.Tensor, "", each, {}, meta) for each, meta in zip(slices, metas, strict=True)]
        return [replace(self._node(op, "", args, kwargs, meta), output=n) for n, meta in enumerate(metas)]

    def _in_place(self, op: Any, name: str, args: Any, kwargs: Any) -> Any:
        pure = getattr(getattr(aten, name.removesuffix("_"), None), op._overloadname, op)
        if pure._schema.is_mutable or pure.is_view:
            raise UnsupportedError(f"{self.scopes[-1] or 'its forward pass'} uses {op}, which cannot be traced")
        value, dtype = self.__torch_dispatch__(pure, (), args, kwargs).node, args[0].dtype
        args[0].write(value if value.dtype == dtype else replace(value.then(ops.cast, dtype), dtype=dtype))
        return args[0]

    def _traced(self, x: Tensor) -> Traced:
        if isinstance(x, Traced):
            return x
        if x.is_meta:
            raise UnsupportedError(f"{self.scopes[-1]} uses a tensor that is neither a weight nor a buffer")
        with torch._C._DisableTorchDispatch():
            return Traced(Node(ops.constant, (x, x.dtype, CPU), tuple(x.shape), x.dtype), x.to(META))

    def _argument(self, leaf: Any) -> Any:
        return self._traced(leaf).node if isinstance(leaf, Tensor) else leaf


def _mapped(kind: type, change: Callable[[Any], Any], args: Any, kwargs: Any) -> tuple[Any, Any]:
    return map_arguments(lambda leaf: change(leaf) if isinstance(leaf, kind) else leaf, args, kwargs)


def _fills_by_mask(x: Tensor, indices: Sequence[Tensor], values: Tensor, accumulate: bool = False) -> bool:
    """Whether an `index_put` is `x[mask] = number`."""
    return len(indices) == 1 and indices[0].shape == x.shape and values.dim() == 0 and not accumulate


def _indexes_by_mask(op: Any, args: Any) -> bool:
    """Whether an operation selects elements by a boolean tensor, which a GPU must first count."""
    indexes = op.overloadpacket in (aten.index, aten.index_put)
    return indexes and any(each is not None and each.dtype == torch.bool for each in args[1])
