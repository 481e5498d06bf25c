"""The factory of the `flashinfer` backend, which selects the GQA or the MLA kernels."""

from core.api import AttentionNeed, BuildContext, PlannedKernel
from core_attn_flashinfer import mla, paged


def make_kernel(need: AttentionNeed, context: BuildContext) -> PlannedKernel:
    return paged.make_kernel(need, context) if need.variant == "gqa" else mla.make_kernel(need, context)
