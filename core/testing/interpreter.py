"""Triton's interpreter, which runs kernels on a CPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle


@contextmanager
def mended_interpreter() -> Iterator[None]:
    """It loses the carry when it rounds to e4m3, which halves some values. Torch rounds as a GPU does."""
    original = InterpreterBuilder.create_fp_to_fp

    def convert(self: Any, source: Any, target: Any, rounding: Any) -> Any:
        if target.scalar != tl.float8e4nv:
            return original(self, source, target, rounding)
        return TensorHandle(torch.tensor(source.data).to(torch.float8_e4m3fn).view(torch.uint8).numpy(), target.scalar)

    with patch.object(InterpreterBuilder, "create_fp_to_fp", convert):
        yield
