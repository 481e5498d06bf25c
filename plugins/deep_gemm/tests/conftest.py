"""DeepGEMM's real Python package, over a stand-in for its compiled module."""

import sys
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch

from core.testing.interpreter import mended_interpreter
from core.testing.kernels import ON_GPU
from core.testing.libraries import from_fp8_blocks, operand


class Compiled:
    """Stands in for `deep_gemm._C`, with the assertions of its host code and the rows that its scheduler visits."""

    def __init__(self):
        self.alignment, self.kernels = 128, set()

    def __getattr__(self, name):
        return MagicMock(name=name)

    def set_mk_alignment_for_contiguous_layout(self, value):
        self.alignment = value

    def m_grouped_fp8_fp4_gemm_nt_contiguous(self, a, a_scales, b, b_scales, d, ends, *options):
        *recipes, compiled_dims, _, use_psum_layout, _, expected_m = options
        (m, k), (groups, n, _) = a.shape, b.shape
        assert recipes == [None] * 3 and use_psum_layout is True and expected_m > 0 and self.alignment in (64, 128, 256)
        assert n % 8 == k % 128 == 0
        operand(a, torch.float8_e4m3fn, m, k), operand(d, torch.bfloat16, m, n), operand(ends, torch.int32, groups)
        assert operand(b, torch.float8_e4m3fn, groups, n, k).stride() == (n * k, k, 1)
        assert operand(b_scales, torch.float32, groups, -(-n // 128), k // 128).stride(0) == b_scales[0].numel()
        # With other strides, the library would compile and launch a transposition.
        assert operand(a_scales.T, torch.float32, k // 128, m).stride() == (m + -m % 4, 1)
        self.kernels.add((n, k, self.alignment, expected_m, compiled_dims))

        d.fill_(torch.nan)
        x, rows, start = a.float() * a_scales.repeat_interleave(128, dim=1), torch.arange(m)[:, None], 0
        for matrix, scales, end in zip(b, b_scales, ends, strict=True):
            d.copy_(torch.where((rows >= start) & (rows < end), x @ from_fp8_blocks(matrix, scales).T, d))
            start = end + -end % self.alignment


@pytest.fixture
def library(monkeypatch, tmp_path):
    """Put the package under the plugin, and return the stand-in. Its sources are installed, or unpacked in `share`."""
    if ON_GPU:
        pytest.skip("the stand-in is for hosts without a GPU")
    found = find_spec("deep_gemm")
    source = Path(found.origin) if found and found.origin else Path(sys.prefix, "share", "deep_gemm", "__init__.py")
    if not source.exists():
        pytest.skip("needs deep_gemm's sources")
    compiled, package = Compiled(), module_from_spec(spec_from_file_location("deep_gemm", source))
    package.__file__ = str(tmp_path / "__init__.py")  # The package builds its compiled module unless that is beside it.
    (tmp_path / "_C.so").touch()
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setitem(sys.modules, "deep_gemm", package)
    monkeypatch.setitem(sys.modules, "tvm_ffi", SimpleNamespace(load_module=lambda path: compiled))
    package.__spec__.loader.exec_module(package)
    monkeypatch.setattr("core_deep_gemm.grouped.deep_gemm", package)
    with mended_interpreter():
        yield compiled
    for name in [name for name in sys.modules if name.startswith("deep_gemm.")]:
        del sys.modules[name]
