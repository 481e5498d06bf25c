from core.api import CPU, AttentionNeed, BuildContext, SparseMLAKernel
from core_attn_nsa.cache import SparseCache
from core_attn_nsa.reference import TorchSparseMLA


def make_kernel(need: AttentionNeed, context: BuildContext) -> SparseMLAKernel[SparseCache]:
    return TorchSparseMLA(need, context)
