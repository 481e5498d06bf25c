"""The factory of the Triton attention backend, which selects the GQA or the MLA kernels."""

from core.api import AttentionNeed, BuildContext, PlannedKernel
from core.backends.triton.attention import gqa, mla


def make_kernel(need: AttentionNeed, context: BuildContext) -> PlannedKernel:
    return gqa.make_kernel(need, context) if need.variant == "gqa" else mla.make_kernel(need, context)
