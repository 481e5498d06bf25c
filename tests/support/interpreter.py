"""Triton's interpreter loses the carry when it rounds to e4m3, which halves some values. Torch rounds as a GPU does."""

import torch
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle


def mend_e4m3_rounding(monkeypatch):
    original = InterpreterBuilder.create_fp_to_fp

    def convert(self, source, target, rounding):
        if target.scalar != tl.float8e4nv:
            return original(self, source, target, rounding)
        return TensorHandle(torch.tensor(source.data).to(torch.float8_e4m3fn).view(torch.uint8).numpy(), target.scalar)

    monkeypatch.setattr(InterpreterBuilder, "create_fp_to_fp", convert)
