"""Checks of a kernel against plain float32 formulas. The start-up probe runs them, and so can a plugin's tests."""

from core.checks import (
    AttentionCase,
    Codec,
    LinearCase,
    MoECase,
    SparseCase,
    assert_close,
    check_attention,
    check_sparse_attention,
    probe_sparse_attention,
)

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
