"""Graph capture for checks: a CUDA graph on a GPU, and on a CPU a recording that freezes the same values."""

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

from core.utils.garbage import paused_collection

Result = TypeVar("Result")


def capture(run: Callable[[], Result], device: torch.device) -> tuple[Result, Callable[[], None]]:
    """Capture `run`. Return its result, and a function that replays the call and updates that result in place."""
    run()  # Warm up first: kernels cannot be compiled or loaded during capture.
    if device.type == "cuda":
        graph = torch.cuda.CUDAGraph()
        with paused_collection(), torch.cuda.graph(graph):
            return run(), graph.replay
    recording = Recording()
    with recording, recording.of_interpreted_kernels():
        return run(), recording.replay


class Recording(TorchDispatchMode):
    """Emulates a CUDA graph on a CPU, by recording each torch operation with its tensors and Python arguments.

    A replay repeats the operations on the same memory, without running the caller's Python code again.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._steps: list[Callable[[], object]] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise torch imports Dynamo, which takes seconds.

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Record aliases, because a later operation may reshape these tensors in place.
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
        """Also record launches of interpreted Triton kernels, whose memory accesses torch cannot see."""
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
    """Return whether the operation would force a device-to-host synchronization on a GPU."""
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
