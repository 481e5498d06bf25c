"""What a plan is good for: how many long requests it holds, and how fast it could decode at best."""

from msgspec.structs import replace

from core.plan import Plan
from core.plan.description import ExpertsSite
from core.planning.inputs.tensors import weight_bytes


def full_length_requests(plan: Plan) -> int:
    """Over all attention groups and replicas, each of which has a pool of its own."""
    kv = plan.kv
    held = kv.tokens // kv.min_tokens
    if kv.sliding:  # One request at a time holds a prompt's chunk; the others, only their windows.
        spare = kv.sliding_tokens(kv.tokens) - kv.sliding.min_tokens
        held = min(held, 1 + max(spare, 0) // (kv.sliding.window + kv.page_size))
    return min(held, plan.max_sequences) * plan.layout.attention_dp * plan.layout.replicas


def decode_bytes(plan: Plan) -> int:
    """The target's weights that the busiest rank must read to decode one token of one request."""

    def chosen(site: ExpertsSite) -> ExpertsSite:
        count = -(-site.router.top_k // plan.layout.ep)
        return replace(site, gate_up=replace(site.gate_up, experts=count), down=replace(site.down, experts=count))

    # Of the plain tensors, an embedding is only looked up, and the rest are small.
    read = replace(plan.model, tensors={}, experts=tuple(map(chosen, plan.model.experts)))
    formats = {site: plan.weights.formats[name] for site, name in plan.weights.site_formats.items()}
    return weight_bytes(read, formats, plan.dtype)
