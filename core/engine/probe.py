"""Makes each chosen kernel and tries it on a few tokens, before any weights are downloaded or loaded."""

from pkgutil import resolve_name
from typing import Any

from core.api import AttentionNeed, BuildContext, LinearNeed, MoENeed
from core.errors import ProbeError
from core.plan import Binding, Plan
from core.testing import LinearCase, MoECase, check_attention, probe_sparse_attention

_TOKENS = 3


def probed_kernel(binding: Binding, plan: Plan, context: BuildContext) -> Any:
    need = binding.need
    try:
        kernel = resolve_name(binding.factory)(need, context)
        match need:
            case LinearNeed():
                LinearCase(kernel, plan.weights.formats[need.weight_format], binding.activation_quant).check(_TOKENS)
            case MoENeed():
                MoECase(kernel, plan.weights.formats[need.weight_format], binding.activation_quant).check(_TOKENS)
            case AttentionNeed(variant="sparse_mla"):
                probe_sparse_attention(kernel, resolve_name(plan.kv.factory), binding.activation_quant)
            case AttentionNeed():
                shapes = [(5, 5), (3, 38)] if need.phase == "prefill" else [(1, 5), (1, 38)]
                longest = plan.context_length
                shapes = [(min(queries, longest), min(length, longest)) for queries, length in shapes]
                check_attention(
                    kernel, resolve_name(plan.kv.factory), shapes[: plan.max_sequences], binding.activation_quant
                )
            case _:
                raise TypeError(f"there is no probe for {need.KIND} backends")
    except Exception as error:
        where = " ".join(filter(None, [binding.role, binding.sites[0], binding.phase]))
        message = f"{binding.backend} failed its probe for {where}: {type(error).__name__}: {error}"
        raise ProbeError(message, binding.id) from error
    return kernel
