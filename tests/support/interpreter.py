"""Repairs to Triton's interpreter, which runs the kernel tests on a CPU."""

from dataclasses import replace

import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction


def drop_idle_work():
    """These take most of its time, and change no result."""
    # It computes whether each integer operation overflows, but only asserts that in debug mode.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)
    _scan_the_language_once_a_launch()
    _describe_each_type_once()


def _scan_the_language_once_a_launch():
    """On every call of one kernel function from another, it looks for what the launch has already replaced."""
    call = InterpretedFunction.__call__

    def call_without_scanning(self, *args, **kwargs):
        if any(tl.core.is_builtin(each.load) for each in map(self.fn.__globals__.get, ["tl", "core"]) if each):
            return call(self, *args, **kwargs)
        return self.rewrite()(*args, **kwargs)

    InterpretedFunction.__call__ = call_without_scanning


def _describe_each_type_once():
    """For every intermediate value, it works out the shape and the NumPy type anew. A type's name holds both."""
    numpy_type, initialize = interpreter._get_np_dtype, tl.tensor.__init__
    numpy_types, descriptions = {}, {}

    def remembered_numpy_type(type):
        if type.name not in numpy_types:
            numpy_types[type.name] = numpy_type(type)
        return numpy_types[type.name]

    def initialize_from_memory(self, handle, type):
        if type.name not in descriptions:
            initialize(self, handle, type)
            descriptions[type.name] = self.shape, self.numel
        self.handle, self.type, self.dtype = handle, type, type.scalar
        self.shape, self.numel = descriptions[type.name]

    interpreter._get_np_dtype, tl.tensor.__init__ = remembered_numpy_type, initialize_from_memory
