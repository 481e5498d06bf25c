"""Estimates of a plan's capacity: how many full-length requests fit, and how many bytes a decode step reads."""

from msgspec.structs import replace

from core.api.models import ExpertsSite
from core.plan import Plan
from core.planning.inputs.model.tensors import weight_bytes


def full_length_requests(plan: Plan) -> int:
    """Count the full-context requests that fit at once, over all DP-attention groups and replicas."""
    kv = plan.kv
    held = kv.tokens // kv.min_tokens
    # In the SWA pool only one request at a time holds a prefill chunk. The others hold just their windows.
    if kv.sliding:
        spare = kv.sliding_tokens(kv.tokens) - kv.sliding.min_tokens
        held = min(held, 1 + max(spare, 0) // (kv.sliding.window + kv.page_size))
    return min(held, plan.max_sequences) * plan.layout.attention_dp * plan.layout.replicas


def decode_bytes(plan: Plan) -> int:
    """Return the bytes of target weights that the busiest rank must read to decode one token of one request."""

    def chosen(site: ExpertsSite) -> ExpertsSite:
        count = -(-site.router.top_k // plan.layout.ep)
        return replace(site, gate_up=replace(site.gate_up, experts=count), down=replace(site.down, experts=count))

    # Plain tensors are left out: an embedding is only looked up, and the rest are small.
    read = replace(plan.model, tensors={}, experts=tuple(map(chosen, plan.model.experts)))
    formats = {site: plan.weights.formats[name] for site, name in plan.weights.site_formats.items()}
    return weight_bytes(read, formats, plan.dtype)
