"""The built-in attention backends, given a few queries for each sequence, in a chain or in a tree."""

from dataclasses import replace

import pytest

from core.api import E4M3
from core.backends import torch as reference
from core.backends.storage.latent import LatentCache
from core.backends.storage.paged import PagedCache
from core.backends.triton import attention as triton
from core.testing import AttentionCase, assert_close, check_attention
from tests.support.attention import run_without_tokens
from tests.support.compilation import SHARED_MEMORY_KIB, assert_compiles
from tests.support.kernels import HALF, attention_need, make_kernel, mla_need

BACKENDS = {"torch": reference.core_attention_backends()[0], "triton": triton.core_attention_backends()[0]}
SMALL_MLA = {"heads": 4, "head_dim": 48, "latent_dim": 128, "rope_dim": 16, "value_dim": 32}
LAYERS = {
    "chain": attention_need("verify", HALF),
    "window": attention_need("verify", HALF, window=20),
    "tree": attention_need("verify", HALF, 1, 7, 40, mask="tree", page_size=3),
    "mla-chain": mla_need("verify", HALF, **SMALL_MLA),
    "mla-tree": mla_need("verify", HALF, **SMALL_MLA, mask="tree", kv_dtype=E4M3),
}


def cache_for(need):
    return PagedCache if need.variant == "gqa" else LatentCache


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("backend", BACKENDS)
def test_it_matches_the_formula(backend, layer):
    kernel = make_kernel(BACKENDS[backend], need := LAYERS[layer])
    for shapes in ([(4, 4), (4, 66)], [(3, length) for length in (9, 64, 65, 130)], [(19, 150)]):
        check_attention(kernel, cache_for(need), shapes)


@pytest.mark.parametrize("layer", ["tree", "mla-tree"])
def test_the_check_notices_an_ignored_tree(layer):
    kernel = make_kernel(BACKENDS["triton"], need := LAYERS[layer])
    case = AttentionCase(need, kernel.context, cache_for(need), [(4, 9)])
    case.batch, out = replace(case.batch, tree=None), case.new_out()
    case.run(kernel, out)
    with pytest.raises(AssertionError, match="tokens differ"):
        assert_close(out, case.expected)


@pytest.mark.parametrize("layer", ["chain", "mla-chain"])
def test_no_tokens(layer):
    run_without_tokens(make_kernel(BACKENDS["triton"], LAYERS[layer]), cache_for(LAYERS[layer]))


def published_layers(mask, **changes):
    return [
        attention_need("verify", "bfloat16", 8, 4, 128, mask=mask, **changes),
        mla_need("verify", "bfloat16", mask=mask, **changes),
    ]


@pytest.mark.gpu
@pytest.mark.parametrize("mask", ["chain", "tree"])
@pytest.mark.parametrize("replay", [False, True])
def test_published_sizes(mask, replay):
    for need in published_layers(mask):
        kernel = make_kernel(BACKENDS["triton"], need)
        for shapes in ([(4, 4099)], [(4, 17 + 37 * n) for n in range(67)], [(64, 1031)] * 3):
            check_attention(kernel, cache_for(need), shapes, replay=replay)


def launch_every_variant(architecture):
    for need in published_layers("tree", device=architecture):
        kernel = make_kernel(BACKENDS["triton"], need)
        case = AttentionCase(need, kernel.context, cache_for(need), [(16, 40)])
        case.run(kernel, case.new_out())


@pytest.mark.parametrize("architecture", SHARED_MEMORY_KIB)
def test_kernels_compile_and_fit(architecture):
    assert_compiles(f"{__name__}:launch_every_variant", architecture)
