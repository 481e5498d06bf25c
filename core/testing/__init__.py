"""The conformance kit: cases made from a backend's own offers, and the checks behind them for cases of your own."""

from core.kernel_checks import (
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
from core.testing.design import Case
from core.testing.helpers import assert_verified, cases, check, verify
from core.testing.reports import Report

__all__ = [
    "AttentionCase",
    "Case",
    "Codec",
    "LinearCase",
    "MoECase",
    "Report",
    "SparseCase",
    "assert_close",
    "assert_verified",
    "cases",
    "check",
    "check_attention",
    "check_sparse_attention",
    "probe_sparse_attention",
    "verify",
]
