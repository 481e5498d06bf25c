"""The conformance kit: cases made from a backend's own offers, and the checks behind them for cases of your own."""

import sys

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
from core.testing.conformance import helpers, reports
from core.testing.conformance.cases import design
from core.testing.conformance.cases.design import Case
from core.testing.conformance.helpers import assert_verified, cases, check, verify
from core.testing.conformance.reports import Report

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

# Release 0.1.0 defined public names in these modules, so imports and pickles may still name them.
sys.modules.update({f"{__name__}.design": design, f"{__name__}.helpers": helpers, f"{__name__}.reports": reports})
