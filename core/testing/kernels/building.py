"""Needs with test-sized defaults, and a backend's kernel built for one of them."""

from collections.abc import Mapping
from functools import cache
from pkgutil import resolve_name
from typing import Any

import torch

from core.api import (
    LATENT,
    PAGED,
    AttentionNeed,
    Backend,
    BuildContext,
    LinearNeed,
    MoENeed,
    Need,
    Offer,
    Phase,
    RecurrentNeed,
    WeightFormat,
)
from core.kernel_checks import LinearCase, MoECase
from core.ops import load_ops
from core.planning.inputs.plugins.registry import discover

ON_GPU = torch.cuda.is_available()
"""Whether tests run on a CUDA device."""
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
"""The device that test tensors belong on."""
ARCHITECTURE = "sm{}{}".format(*torch.cuda.get_device_capability()) if ON_GPU else "sm90"
"""The default `device` of a need: this GPU's architecture, or `sm90` when there is no GPU."""
HALF = "bfloat16" if ON_GPU else "float16"
"""The 16-bit dtype to test with. Triton's interpreter silently gets bfloat16 arithmetic wrong."""
GPU_TOKEN_COUNTS = (0, 1, 17, 1031, 4099)
"""Token counts worth testing on a GPU: none, one, and primes, which no tile size divides."""


def context(dtype: str, fused_ops: bool = ON_GPU, options: Mapping[str, str] | None = None) -> BuildContext:
    """Return a `BuildContext` on `DEVICE`. `options` holds the values of the backend's own flags."""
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


def attention_need(
    phase: Phase, dtype: str, kv_heads: int = 2, group_size: int = 2, head_dim: int = 32, **changes: Any
) -> AttentionNeed:
    """Return the need of a small GQA layer with a paged KV cache. `changes` sets any other field."""
    fields: dict[str, Any] = {"device": ARCHITECTURE, "kv_dtype": dtype, "kv_layout": PAGED, "page_size": 16}
    # The softmax scale is not the usual one, so that a kernel which assumes it fails.
    fields |= {"kv_heads": kv_heads, "group_size": group_size, "head_dim": head_dim, "scale": 0.8 * head_dim**-0.5}
    return AttentionNeed(phase=phase, dtype=dtype, **fields | changes)


def mla_need(phase: Phase, dtype: str, heads: int = 16, head_dim: int = 192, **changes: Any) -> AttentionNeed:
    """Return the need of an MLA layer with DeepSeek's dimensions. `changes` sets any other field."""
    fields: dict[str, Any] = {
        "variant": "mla",
        "kv_layout": LATENT,
        "latent_dim": 512,
        "rope_dim": 64,
        "value_dim": 128,
    }
    return attention_need(phase, dtype, 1, heads, head_dim, **fields | changes)


def recurrent_need(variant: str, phase: Phase, dtype: str, **changes: Any) -> RecurrentNeed:
    """Return the need of a small Gated DeltaNet or Mamba-2 layer. `changes` sets any other field."""
    fields: dict[str, Any] = {"device": ARCHITECTURE, "variant": variant, "conv_bias": variant == "mamba2"}
    fields |= {"key_heads": 2, "group_size": 2, "key_dim": 32, "value_dim": 16}
    fields |= {"draft_tokens": 4 if phase == "verify" else 1}
    return RecurrentNeed(phase=phase, dtype=dtype, **fields | changes)


def linear_need(weight_format: str, rows: int, columns: int, **changes: Any) -> LinearNeed:
    """Return the need of a linear layer with `rows` output features and `columns` input features."""
    fields: dict[str, Any] = {"device": ARCHITECTURE, "dtype": HALF}
    return LinearNeed(weight_format=weight_format, rows=rows, columns=columns, **fields | changes)


def moe_need(weight_format: str, **changes: Any) -> MoENeed:
    """Return the need of a small MoE layer that routes each token to 2 of 8 experts. `changes` sets any field."""
    fields: dict[str, Any] = {"device": ARCHITECTURE, "dtype": HALF, "hidden": 256, "intermediate": 128}
    fields |= {"experts": 8, "top_k": 2, "routing": "softmax_renormalized"}
    return MoENeed(weight_format=weight_format, **fields | changes)


@cache
def installed_format(name: str) -> WeightFormat:
    """Return the weight format of this name, whether core or an installed plugin declares it."""
    return discover().formats[name]


def offer_for(backend: Backend, need: Need) -> Offer:
    """Return the backend's offer that negotiation would choose for the need. Fails if no offer covers it."""
    fitting = [offer for offer in backend.offers if not offer.objections(need)]
    assert fitting, [list(map(str, offer.objections(need))) for offer in backend.offers]
    return max(fitting, key=lambda offer: backend.priority if offer.priority is None else offer.priority)


def make_kernel(backend: Backend, need: Need, options: Mapping[str, str] | None = None) -> Any:
    """Build the backend's kernel for a need that it offers. `options` overrides the defaults of its flags."""
    offer_for(backend, need)
    defaults = {flag.name: flag.default for flag in backend.flags}
    return resolve_name(backend.factory)(need, context(need.dtype, options={**defaults, **(options or {})}))


def matrix_case(backend: Backend, need: LinearNeed | MoENeed) -> LinearCase | MoECase:
    """Return a layer of random weights on the backend's kernel, checked at the precision that its offer states."""
    kind = LinearCase if isinstance(need, LinearNeed) else MoECase
    activation_quant = offer_for(backend, need).activation_quant
    return kind(make_kernel(backend, need), installed_format(need.weight_format), activation_quant)
