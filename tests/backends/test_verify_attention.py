"""The Triton attention backend, given a few queries for each sequence, in a chain or in a tree."""

from dataclasses import replace

import pytest

from core.api import E4M3
from core.backends.storage.latent import LatentCache
from core.backends.storage.paged import PagedCache
from core.backends.triton import attention as triton
from core.testing import AttentionCase, assert_close, check_attention
from core.testing.kernels import HALF, attention_need, make_kernel, mla_need

(TRITON,) = triton.core_attention_backends()
SMALL_MLA = {"heads": 4, "head_dim": 48, "latent_dim": 128, "rope_dim": 16, "value_dim": 32}
LAYERS = {
    "tree": attention_need("verify", HALF, 1, 7, 40, mask="tree", page_size=3),
    "mla-tree": mla_need("verify", HALF, **SMALL_MLA, mask="tree", kv_dtype=E4M3),
}


def cache_for(need):
    return PagedCache if need.variant == "gqa" else LatentCache


@pytest.mark.parametrize("layer", LAYERS)
def test_the_check_notices_an_ignored_tree(layer):
    kernel = make_kernel(TRITON, need := LAYERS[layer])
    case = AttentionCase(need, kernel.context, cache_for(need), [(4, 9)])
    case.batch, out = replace(case.batch, tree=None), case.new_out()
    case.run(kernel, out)
    with pytest.raises(AssertionError, match="tokens differ"):
        assert_close(out, case.expected)


@pytest.mark.parametrize("layer", LAYERS)
def test_more_queries_than_one_block_holds(layer):
    check_attention(make_kernel(TRITON, LAYERS[layer]), cache_for(LAYERS[layer]), [(19, 150)])


@pytest.mark.parametrize("window", [0, 3])
def test_a_block_sees_itself_both_ways_and_the_check_notices_if_not(window):
    need = attention_need("verify", HALF, 1, 2, 40, mask="block", window=window)
    check_attention(kernel := make_kernel(TRITON, need), PagedCache, [(5, 5), (5, 70)])
    causal = make_kernel(TRITON, attention_need("verify", HALF, 1, 2, 40, window=window))
    with pytest.raises(AssertionError, match="tokens differ"):
        AttentionCase(need, kernel.context, PagedCache, [(5, 9)]).check(causal)


def published_layers(mask, **changes):
    gqa = attention_need("verify", "bfloat16", 8, 4, 128, mask=mask, **changes)
    return [gqa] if mask == "block" else [gqa, mla_need("verify", "bfloat16", mask=mask, **changes)]


@pytest.mark.gpu
@pytest.mark.parametrize("mask", ["chain", "tree", "block"])
@pytest.mark.parametrize("replay", [False, True])
def test_published_sizes(mask, replay):
    for need in published_layers(mask):
        kernel = make_kernel(TRITON, need)
        for shapes in ([(4, 4099)], [(4, 17 + 37 * n) for n in range(67)], [(64, 1031)] * 3):
            check_attention(kernel, cache_for(need), shapes, replay=replay)


def launch_every_variant(architecture):
    for need in (*published_layers("tree", device=architecture), *published_layers("block", device=architecture)):
        kernel = make_kernel(TRITON, need)
        case = AttentionCase(need, kernel.context, cache_for(need), [(16, 40)])
        case.run(kernel, case.new_out())
