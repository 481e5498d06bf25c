import pytest

from core.api import E4M3
from core.backends import torch as reference
from core.backends.storage.latent import LatentCache
from core.backends.storage.paged import PagedCache
from core.testing import check_attention
from tests.support.kernels import (
    FORMATS,
    HALF,
    attention_need,
    linear_need,
    make_kernel,
    matrix_case,
    mla_need,
    moe_need,
)


@pytest.mark.parametrize("weight_format", FORMATS)
def test_linears_and_experts_in_every_format(weight_format):
    grouped = {"routing": "sigmoid_biased", "groups": 4, "kept_groups": 2, "routed_scale": 2.5, "ep_size": 2}
    cases = [
        matrix_case(*reference.core_quant_methods(), linear_need(weight_format, 200, 144, bias=True)),
        matrix_case(*reference.core_moe_runners(), moe_need(weight_format)),
        matrix_case(*reference.core_moe_runners(), moe_need(weight_format, experts=16, **grouped)),
    ]
    for case in cases:
        for tokens in (0, 1, 17):
            case.check(tokens)


@pytest.mark.parametrize(("dtype", "kv_dtype"), [("float32", "float32"), (HALF, HALF), ("float32", E4M3)])
@pytest.mark.parametrize(("phase", "shapes"), [("prefill", [(7, 7), (7, 9), (3, 40)]), ("decode", [(1, 1), (1, 33)])])
def test_both_kinds_of_attention_on_every_cache(dtype, kv_dtype, phase, shapes):
    (backend,) = reference.core_attention_backends()
    check_attention(make_kernel(backend, attention_need(phase, dtype, kv_dtype=kv_dtype)), PagedCache, shapes)
    check_attention(make_kernel(backend, mla_need(phase, dtype, heads=3, kv_dtype=kv_dtype)), LatentCache, shapes)
