"""Records what a model's factory computes from its weights, so that an update can compute it again.

A family may add one to a norm's weight, or project a table once. Watching torch's calls finds all such tensors in any
family, so none has to declare them, and none can forget to.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import UntypedStorage
from torch.overrides import TorchFunctionMode

from core.checkpoint.updates.nested import overwrite, storages

_READS_VALUES = frozenset(
    {"item", "tolist", "numpy", "equal", "allclose", "is_nonzero"}
    | {"__array__", "__bool__", "__float__", "__index__", "__int__"}
)
_WRITES_IN_PLACE = frozenset({"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__"})


class DerivedTensors(TorchFunctionMode):
    """Within its `with` block, records every torch call that makes a new tensor from a watched one."""

    def __init__(self) -> None:
        super().__init__()
        self.read_as_numbers: set[str] = set()
        """The watched names whose values have become Python numbers, which graphs hold as constants."""
        self.unrepeatable: str | None = None
        """Describes a call that cannot be repeated, because it wrote in place, if there was one."""
        self._origins: dict[UntypedStorage, set[str]] = {}
        """The watched names that each storage's values come from."""
        self._calls: list[tuple[Callable[[], Any], Any]] = []
        self._is_paused = False

    def watch(self, name: str, value: Any) -> None:
        """Follow the tensors inside `value`, and all views of them, under this name."""
        for storage in storages(value):
            self._origins.setdefault(storage, {name})

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Record nothing in this block."""
        was_paused, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = was_paused

    def recompute(self) -> None:
        """Repeat the recorded calls in order, each into the tensors that it first returned."""
        for call, result in self._calls:
            overwrite(result, call())

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        call = partial(func, *args, **kwargs or {})
        result = call()
        if not self._is_paused:
            self._record(getattr(func, "__name__", ""), call, result)
        return result

    def _record(self, function: str, call: "partial[Any]", result: Any) -> None:
        origins = {name for storage in storages(call) for name in self._origins.get(storage, ())}
        if not origins or function.startswith("new_") or function.endswith("_like"):  # These read no values.
            return
        is_in_place = function in _WRITES_IN_PLACE or (function.endswith("_") and not function.endswith("__"))
        if function in _READS_VALUES:
            self.read_as_numbers |= origins
        elif is_in_place or call.keywords.get("out") is not None:
            self.unrepeatable = f"calls {function} in place with {min(origins)}"
        elif made := storages(result).difference(self._origins):
            self._calls.append((call, result))
            self._origins |= dict.fromkeys(made, origins)
