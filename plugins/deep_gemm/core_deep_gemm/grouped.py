"""The one call into DeepGEMM: its grouped GEMM over the prefix-sum layout, with a fixed choice of kernel.

DeepGEMM compiles a kernel for each tile size that its heuristic picks, which takes nvcc many seconds, and the pick
changes every few tokens. In this layout the caller sets the tile's height and the row count that the heuristic sees. So
one kernel serves a whole range of steps, and none is compiled while serving. A linear layer is a single group.
"""

from dataclasses import dataclass

import deep_gemm
import torch
from torch import Tensor

from core.api import QuantizedInput, Weights
from core.api.kernels.block_fp8 import BlockMatrix


@dataclass(frozen=True, slots=True)
class Tiling:
    """What decides the kernel that DeepGEMM runs on a matrix."""

    tokens: int
    """The rows of a tile (`BLOCK_M`). Each group starts at a multiple of this."""
    expected_tokens: int
    """The rows of a group that the library chooses the tile's width for."""
    compiled_dims: str = ""
    """The dimensions that are constants of the kernel. With none, matrices of different shapes can share it."""


def as_groups(weights: Weights) -> BlockMatrix:
    """Return views of the stored tensors that have a leading dimension of groups."""
    values, scales = (weights.tensors[suffix].contiguous() for suffix in ("weight", "weight_scale"))
    return BlockMatrix(values.view(-1, *values.shape[-2:]), scales.view(-1, *scales.shape[-2:]), weights.bias)


def multiply(matrices: BlockMatrix, x: QuantizedInput, ends: Tensor, tiling: Tiling) -> Tensor:
    """Multiply each group of rows by its own matrix. The result's other rows hold anything.

    Group `i` stops at row `ends[i]`, and starts at the first multiple of `tiling.tokens` from `ends[i - 1]` on.
    """
    out = x.values.new_empty((x.values.shape[0], matrices.values.shape[1]), dtype=torch.bfloat16)
    deep_gemm.set_pdl(True)
    deep_gemm.set_mk_alignment_for_contiguous_layout(tiling.tokens)
    deep_gemm.m_grouped_fp8_gemm_nt_contiguous(
        a=(x.values, x.scales),
        b=(matrices.values, matrices.scales),
        d=out,
        grouped_layout=ends,
        compiled_dims=tiling.compiled_dims,
        use_psum_layout=True,
        expected_m_for_psum_layout=tiling.expected_tokens,
    )
    return out
