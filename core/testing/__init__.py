"""Tools for testing a backend.

This module runs `core verify`'s cases, which are generated from a backend's offers, and has the checks behind them for
cases of your own. The rest is imported separately:

- `core.testing.pytest_plugin`: the `gpu` marker, Triton's interpreter and shared fixtures;
- `core.testing.kernels`: build one kernel for a need, check it, and compile it for a GPU that you do not have;
- `core.testing.libraries`: check calls into a kernel library whose kernels cannot run here;
- `core.testing.models`: tiny checkpoints, compared with transformers;
- `core.testing.drafts`: tiny targets and draft models, for speculative workers.

Only the names in these packages' `__all__`, and `core.testing.interpreter.mended_interpreter`, are public.
"""

import sys

from core.kernel_checks import (
    AttentionCase,
    Codec,
    LinearCase,
    MoECase,
    RecurrentCase,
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
    "RecurrentCase",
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
