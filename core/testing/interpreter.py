"""Patches to Triton's interpreter, which runs kernels on a CPU: one for correctness, and some for speed."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from typing import Any
from unittest.mock import patch

import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle


@contextmanager
def mended_interpreter() -> Iterator[None]:
    """Make Triton's interpreter round to e4m3 as a GPU does, by using torch's cast.

    The interpreter's own rounding loses the carry, which halves some values.
    """
    original = InterpreterBuilder.create_fp_to_fp

    def convert(self: Any, source: Any, target: Any, rounding: Any) -> Any:
        if target.scalar != tl.float8e4nv:
            return original(self, source, target, rounding)
        return TensorHandle(torch.tensor(source.data).to(torch.float8_e4m3fn).view(torch.uint8).numpy(), target.scalar)

    with patch.object(InterpreterBuilder, "create_fp_to_fp", convert):
        yield


@cache
def speed_up_interpreter() -> None:
    """Remove bookkeeping that takes most of the interpreter's time and changes no result, for the whole process."""
    # The interpreter computes whether each integer operation overflows, but only asserts on that in debug mode.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)
    _patch_builtins_once_per_launch()
    _cache_type_descriptions()


def _patch_builtins_once_per_launch() -> None:
    """Skip the scan of `triton.language` on calls between kernel functions. The launch has already patched it."""
    call = InterpretedFunction.__call__

    def call_without_scanning(self: Any, *args: Any, **kwargs: Any) -> Any:
        if any(tl.core.is_builtin(each.load) for each in map(self.fn.__globals__.get, ["tl", "core"]) if each):
            return call(self, *args, **kwargs)
        return self.rewrite()(*args, **kwargs)

    InterpretedFunction.__call__ = call_without_scanning


def _cache_type_descriptions() -> None:
    """Cache each type's shape and NumPy dtype by its name. The interpreter recomputes them for every value."""
    numpy_type, initialize = interpreter._get_np_dtype, tl.tensor.__init__
    numpy_types: dict[str, Any] = {}
    descriptions: dict[str, tuple[Any, Any]] = {}

    def cached_numpy_type(type: Any) -> Any:
        if type.name not in numpy_types:
            numpy_types[type.name] = numpy_type(type)
        return numpy_types[type.name]

    def initialize_from_cache(self: Any, handle: Any, type: Any) -> None:
        if type.name not in descriptions:
            initialize(self, handle, type)
            descriptions[type.name] = self.shape, self.numel
        self.handle, self.type, self.dtype = handle, type, type.scalar
        self.shape, self.numel = descriptions[type.name]

    interpreter._get_np_dtype, tl.tensor.__init__ = cached_numpy_type, initialize_from_cache
