"""Needs, kernels and checks that this plugin's tests share."""

from dataclasses import replace
from pkgutil import resolve_name

import torch

from core.testing import SparseCase, check_sparse_attention
from core.testing.kernels import GPU_TOKEN_COUNTS, HALF, context, mla_need
from core_attn_nsa import DECODE_FLAG, PREFILL_FLAG, core_attention_backends
from core_attn_nsa.cache import SparseCache

NSA, LAYOUT = core_attention_backends()
SMALL = {"heads": 4, "head_dim": 48, "latent_dim": 128, "rope_dim": 16, "value_dim": 32}
SMALL |= {"index_topk": 24, "index_heads": 32, "index_dim": 32}
SHARING = {"index_rope": "interleaved", "shares_picks": True}
GLM = SHARING | {"heads": 8, "head_dim": 256, "value_dim": 256, "index_heads": 32}
"""What a GLM-5.2 layer at TP 8 changes in `sparse_need`."""


def sparse_need(phase, dtype=HALF, **changes):
    """Return the need of a DeepSeek V3.2 layer at TP 8. `changes` sets any field."""
    fields = {"variant": "sparse_mla", "kv_layout": LAYOUT.name, "index_topk": 2048, "index_heads": 64}
    return mla_need(phase, dtype, **fields | {"index_dim": 128} | changes)


def sparse_kernel(name, need, **limits):
    """Build the named kernel, or fail if it is not offered for the need. `limits` overrides the `BuildContext`."""
    flag = PREFILL_FLAG if need.phase == "prefill" else DECODE_FLAG
    objections = [offer.objections(need) for offer in NSA.offers if name in offer.when.get(flag, ())]
    assert [] in objections, objections
    return resolve_name(NSA.factory)(need, replace(context(need.dtype, options={flag: name}), **limits))


def cache_of_nans(*arguments):
    """Return a cache full of NaN, so that a kernel fails if it reads a slot that may be another request's."""
    cache = SparseCache(*arguments)
    for tensor in (cache.pools.rows, cache.pools.index_keys.values):
        if tensor.numel():
            tensor.view(torch.uint8).fill_(255)  # All ones are NaN in every float type.
    return cache


def check(kernel, shapes, **how):
    check_sparse_attention(kernel, cache_of_nans, shapes, **how)


def run_without_tokens(kernel):
    SparseCase(kernel.need, kernel.context, SparseCache, [(1, 1)]).check_without_tokens(kernel)


def check_every_size(kernel, replay=False):
    """Check each of `GPU_TOKEN_COUNTS`, as the number of queries in a prefill and of cached tokens otherwise."""
    each = 4 if kernel.need.phase == "verify" else 1
    for tokens in GPU_TOKEN_COUNTS:
        if not tokens:
            run_without_tokens(kernel)
        elif kernel.need.phase == "prefill":
            check(kernel, [(tokens, tokens)])
            check(kernel, [(tokens, tokens + 2100), (17, 17)])
        else:
            check(kernel, [(each, tokens + each - 1)], replay=replay)
            check(kernel, [(each, 77), (each, tokens + each - 1)], replay=replay)
