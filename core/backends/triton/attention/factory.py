"""The factory of the Triton attention backend, which selects the GQA, the MLA or the batch-invariant kernels."""

from core.api import AttentionNeed, BuildContext, PlannedKernel
from core.backends.triton.attention import gqa, invariant, mla


def make_kernel(need: AttentionNeed, context: BuildContext) -> PlannedKernel:
    if need.batch_invariant:
        return invariant.Invariant(need, context)
    return gqa.make_kernel(need, context) if need.variant == "gqa" else mla.make_kernel(need, context)
