"""Capturing a call to replay it: in a CUDA graph, or on a CPU in a recording that freezes the same things."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

Result = TypeVar("Result")


def capture(run: Callable[[], Result], device: torch.device) -> tuple[Result, Callable[[], None]]:
    """Returns the call's result, and a function that computes it again in place."""
    run()  # Kernels compile and load here, which a capture does not allow.
    if device.type == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            return run(), graph.replay
    recording = Recording()
    with recording, recording.of_interpreted_kernels():
        return run(), recording.replay


class Recording(TorchDispatchMode):
    """Keeps each operation with the memory and the Python values that it was given. No Python runs again."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._steps: list[Callable[[], object]] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or torch imports its compiler, which takes seconds.

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Aliases, because a later operation may reshape these tensors in place.
        given = tree_map_only(Tensor, _alias, (args, kwargs or {}))
        result = operator(*args, **kwargs or {})
        if _waits_for_device(operator, args):
            raise AssertionError(f"{operator} reads a tensor's values on the host, which a graph cannot capture")
        inputs = {_address(each) for each in tree_leaves(given)}
        fresh = {i: _alias(each) for i, each in enumerate(tree_leaves(result)) if _address(each) not in inputs | {None}}
        if fresh or (operator._schema.is_mutable and torch.Tag.inplace_view not in operator.tags):
            self._steps.append(partial(_redo, operator, given, fresh))
        return result

    @contextmanager
    def of_interpreted_kernels(self) -> Iterator[None]:
        """Triton's interpreter works on memory behind torch's back, so each launch is a step of its own."""
        if (interpreter := sys.modules.get("triton.runtime.interpreter")) is None:
            yield
            return
        launch = interpreter.GridExecutor.__call__

        def record(*args: Any, **kwargs: Any) -> None:
            self._steps.append(partial(launch, *args, **kwargs))
            with _disable_current_modes():
                self._steps[-1]()

        with patch.object(interpreter.GridExecutor, "__call__", record):
            yield

    def replay(self) -> None:
        for step in self._steps:
            step()


def _redo(operator: Any, given: Any, outputs: dict[int, Tensor]) -> None:
    args, kwargs = given
    results = tree_leaves(operator(*args, **kwargs))
    for index, output in outputs.items():
        output.copy_(results[index])


def _waits_for_device(operator: Any, args: Any) -> bool:
    if operator.overloadpacket in (torch.ops.aten.index, torch.ops.aten.index_put, torch.ops.aten.index_put_):
        return any(each is not None and each.dtype == torch.bool for each in args[1])
    reads = operator is torch.ops.aten.is_nonzero.default or torch.Tag.data_dependent_output in operator.tags
    return reads or torch.Tag.dynamic_output_shape in operator.tags


def _alias(tensor: Tensor) -> Tensor:
    return tensor if _address(tensor) is None else tensor.as_strided(tensor.shape, tensor.stride())


def _address(value: object) -> int | None:
    if isinstance(value, Tensor) and value.layout == torch.strided:
        return value.untyped_storage().data_ptr()
    return None
