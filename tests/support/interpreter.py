"""Repairs to Triton's interpreter, which runs the kernel tests on a CPU."""

from dataclasses import replace

import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction


def drop_idle_work():
    """Two things take half of its time, and change no result."""
    # It computes whether each integer operation overflows, but only asserts that in debug mode.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)

    # On every call of one kernel function from another, it scans the language for what the launch has replaced.
    call = InterpretedFunction.__call__

    def call_without_scanning(self, *args, **kwargs):
        if any(tl.core.is_builtin(each.load) for each in map(self.fn.__globals__.get, ["tl", "core"]) if each):
            return call(self, *args, **kwargs)
        return self.rewrite()(*args, **kwargs)

    InterpretedFunction.__call__ = call_without_scanning
