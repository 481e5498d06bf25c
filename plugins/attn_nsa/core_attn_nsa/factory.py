"""The factory of the `nsa` backend, which builds the kernel that the backend's flags select."""

from pkgutil import resolve_name

from core.api import CPU, AttentionNeed, BuildContext, SparseMLAKernel
from core_attn_nsa import DECODE_FLAG, PREFILL_FLAG
from core_attn_nsa.cache import SparseCache
from core_attn_nsa.reference import TorchSparseMLA

_GATHERED = {
    "triton": "core_attn_nsa.gathered:TritonGathered",
    "flashmla_sparse": "core_attn_nsa.flashmla:FlashMLASparse",
    "flashmla_kv": "core_attn_nsa.flashmla:FlashMLAKV",
    "trtllm": "core_attn_nsa.trtllm:TrtllmSparse",
}


def make_kernel(need: AttentionNeed, context: BuildContext) -> SparseMLAKernel[SparseCache]:
    name = context.options[PREFILL_FLAG if need.phase == "prefill" else DECODE_FLAG]
    if name == "auto":
        name = "torch" if need.device == CPU else "triton"
    if name == "torch":
        return TorchSparseMLA(need, context)

    # These import Triton, which a host without a GPU may lack.
    from core_attn_nsa.decode import Decode
    from core_attn_nsa.masked import Masked
    from core_attn_nsa.prefill import Prefill

    gathered = resolve_name(_GATHERED[name])(need, context)
    if need.phase == "prefill":
        return Prefill(need, context, gathered, Masked(need, context) if name == "triton" else None)
    return Decode(need, context, gathered)
