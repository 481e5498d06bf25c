# mypy: ignore-errors
"""Kernels run on the GPU if there is one, and in Triton's interpreter otherwise."""

from functools import cache
from pkgutil import resolve_name

import torch

from core.api import LATENT, PAGED, AttentionNeed, BuildContext, LinearNeed, MoENeed
from core.ops import load_ops
from core.planning.inputs.registry import discover
from core.testing import LinearCase, MoECase

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
ARCHITECTURE = "sm{}{}".format(*torch.cuda.get_device_capability()) if ON_GPU else "sm90"
# The interpreter gets bfloat16 arithmetic wrong without a word.
HALF = "bfloat16" if ON_GPU else "float16"
GPU_TOKEN_COUNTS = (0, 1, 17, 1031, 4099)


def context(dtype, fused_ops=ON_GPU, options=None):
    return BuildContext(
        device=DEVICE,
        dtype=getattr(torch, dtype),
        max_sequences=256,
        max_tokens=8448,
        context_length=8192,
        fused_ops=fused_ops,
        options=options or {},
        route=load_ops(fused_ops).route,
    )


def attention_need(phase, dtype, kv_heads=2, group_size=2, head_dim=32, **changes):
    fields = {"device": ARCHITECTURE, "kv_dtype": dtype, "kv_layout": PAGED, "page_size": 16}
    # The scale is not the default, so that a kernel which assumes it fails.
    shape = {"kv_heads": kv_heads, "group_size": group_size, "head_dim": head_dim, "scale": 0.8 * head_dim**-0.5}
    return AttentionNeed(phase=phase, dtype=dtype, **shape, **fields | changes)


def mla_need(phase, dtype, heads=16, head_dim=192, **changes):
    """DeepSeek's sizes, unless changed."""
    fields = {"variant": "mla", "kv_layout": LATENT, "latent_dim": 512, "rope_dim": 64, "value_dim": 128}
    return attention_need(phase, dtype, 1, heads, head_dim, **fields | changes)


def linear_need(weight_format, rows, columns, **changes):
    fields = {"device": ARCHITECTURE, "dtype": HALF}
    return LinearNeed(weight_format=weight_format, rows=rows, columns=columns, **fields | changes)


def moe_need(weight_format, **changes):
    fields = {"device": ARCHITECTURE, "dtype": HALF, "hidden": 256, "intermediate": 128, "experts": 8, "top_k": 2}
    return MoENeed(weight_format=weight_format, **fields | {"routing": "softmax_renormalized"} | changes)


@cache
def installed_format(name):
    return discover().formats[name]


def offer_for(backend, need):
    """The offer that negotiation would take. A test of a need that the backend does not offer fails here."""
    fitting = [offer for offer in backend.offers if not offer.objections(need)]
    assert fitting, [list(map(str, offer.objections(need))) for offer in backend.offers]
    return max(fitting, key=lambda offer: backend.priority if offer.priority is None else offer.priority)


def make_kernel(backend, need, options=None):
    offer_for(backend, need)
    defaults = {flag.name: flag.default for flag in backend.flags}
    return resolve_name(backend.factory)(need, context(need.dtype, options=defaults | (options or {})))


def matrix_case(backend, need):
    """A `LinearCase` or `MoECase`, held to the precision that the backend's offer states."""
    kind = LinearCase if isinstance(need, LinearNeed) else MoECase
    return kind(
        make_kernel(backend, need), installed_format(need.weight_format), offer_for(backend, need).activation_quant
    )
