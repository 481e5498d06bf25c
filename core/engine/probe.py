"""Makes each chosen kernel and tries it on a few tokens, before any weights are loaded."""

from pkgutil import resolve_name
from typing import Any

from core.api import AttentionNeed, BuildContext, LinearNeed, MoENeed, SpeculativeNeed
from core.checks import LinearCase, MoECase, check_attention, probe_sparse_attention
from core.errors import ProbeError
from core.plan import Binding, Plan

_TOKENS = 3
_SHAPES = {"prefill": [(5, 5), (3, 38)], "decode": [(1, 5), (1, 38)], "verify": [(2, 5), (2, 38)]}


def probed_kernel(binding: Binding, plan: Plan, context: BuildContext) -> Any:
    need = binding.need
    try:
        factory = resolve_name(binding.factory)
        if isinstance(need, SpeculativeNeed):
            return None  # A worker needs its draft, so it can only be imported.
        kernel = factory(need, context)
        match need:
            case LinearNeed():
                LinearCase(kernel, plan.format_of(binding), binding.activation_quant).check(_TOKENS)
            case MoENeed():
                MoECase(kernel, plan.format_of(binding), binding.activation_quant).check(_TOKENS)
            case AttentionNeed(variant="sparse_mla"):
                make_cache = resolve_name(plan.kv.factories[need.kv_layout])
                probe_sparse_attention(kernel, make_cache, binding.activation_quant)
            case AttentionNeed():
                longest, make_cache = plan.context_length, resolve_name(plan.kv.factories[need.kv_layout])
                shapes = [(min(queries, longest), min(length, longest)) for queries, length in _SHAPES[need.phase]]
                check_attention(kernel, make_cache, shapes[: plan.max_sequences], binding.activation_quant)
    except Exception as error:
        where = " ".join(filter(None, [binding.role, binding.sites[0], binding.phase]))
        message = f"{binding.backend} failed its probe for {where}: {type(error).__name__}: {error}"
        raise ProbeError(message, binding.id) from error
    return kernel
