"""Checks of a kernel against plain float32 formulas. The start-up probe runs them, and so can a plugin's tests."""

from core.testing.attention import AttentionCase, check_attention
from core.testing.compare import assert_close
from core.testing.matrices import Codec, LinearCase, MoECase
from core.testing.sparse import SparseCase, check_sparse_attention, probe_sparse_attention

__all__ = [
    "AttentionCase",
    "Codec",
    "LinearCase",
    "MoECase",
    "SparseCase",
    "assert_close",
    "check_attention",
    "check_sparse_attention",
    "probe_sparse_attention",
]
