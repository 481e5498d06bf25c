"""Numerical checks of kernels against float32 reference formulas, used by the start-up probe and by `core.testing`."""

from core.kernel_checks.attention.compressed import CompressedCase
from core.kernel_checks.attention.dense import AttentionCase, check_attention
from core.kernel_checks.attention.sparse import SparseCase, check_sparse_attention, probe_sparse_attention
from core.kernel_checks.compare import assert_close
from core.kernel_checks.gemm.matrices import Codec, LinearCase, MoECase
from core.kernel_checks.recurrent.case import RecurrentCase

__all__ = [
    "AttentionCase",
    "Codec",
    "CompressedCase",
    "LinearCase",
    "MoECase",
    "RecurrentCase",
    "SparseCase",
    "assert_close",
    "check_attention",
    "check_sparse_attention",
    "probe_sparse_attention",
]
