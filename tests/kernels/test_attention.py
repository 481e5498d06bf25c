import pytest
import torch

from core.api import E4M3
from core.backends.storage.paged import PagedCache
from core.backends.torch.attention import TorchAttention
from core.backends.triton.attention import core_attention_backends
from core.backends.triton.attention.gqa import make_kernel
from core.testing import AttentionCase, assert_close, check_attention
from tests.support.attention import check_every_size, run_without_tokens
from tests.support.compilation import SHARED_MEMORY_KIB, assert_compiles
from tests.support.kernels import HALF, attention_need, context, mla_need

BACKENDS = {"torch": TorchAttention, "triton": make_kernel}
SHAPES = {
    "prefill": [(1, 1), (7, 7), (7, 9), (130, 130), (33, 200), (1, 65)],
    "decode": [(1, 1), (1, 16), (1, 17), (1, 64), (1, 65), (1, 333)],
}
LAYERS = {
    "plain": {"dtype": HALF},
    "float32": {"dtype": "float32"},
    "e4m3": {"dtype": HALF, "kv_dtype": E4M3, "head_dim": 40},
    "odd-sizes": {"dtype": HALF, "kv_heads": 1, "group_size": 7, "head_dim": 40, "page_size": 3},
    "window": {"dtype": HALF, "window": 20, "page_size": 1},
    "window-across-blocks": {"dtype": HALF, "window": 150, "group_size": 1, "page_size": 64},
}


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("phase", SHAPES)
@pytest.mark.parametrize("backend", BACKENDS)
def test_attention_matches_the_formula(backend, phase, layer):
    need = attention_need(phase, **LAYERS[layer])
    check_attention(BACKENDS[backend](need, context(need.dtype)), PagedCache, SHAPES[phase])


@pytest.mark.parametrize("window", [0, 100])
def test_a_lone_sequence_is_split_and_merged(window):
    need = attention_need("decode", HALF, kv_heads=1, window=window)
    for length in (1, 70, 700):
        check_attention(make_kernel(need, context(HALF)), PagedCache, [(1, length)])


@pytest.mark.parametrize("phase", SHAPES)
@pytest.mark.parametrize("backend", BACKENDS)
def test_leftovers_of_other_requests_are_never_read(backend, phase):
    def cache_of_nans(*arguments):
        cache = PagedCache(*arguments)
        cache.keys.fill_(torch.nan)
        cache.values.fill_(torch.nan)
        return cache

    need = attention_need(phase, HALF)
    check_attention(BACKENDS[backend](need, context(HALF)), cache_of_nans, [(1, 21), (1, 37)])


@pytest.mark.parametrize("phase", SHAPES)
def test_no_tokens(phase):
    kernel = make_kernel(attention_need(phase, HALF), context(HALF))
    run_without_tokens(kernel, PagedCache)


def test_the_check_notices_an_ignored_window():
    kernel = TorchAttention(attention_need("prefill", "float32"), context("float32"))
    case = AttentionCase(attention_need("prefill", "float32", window=8), kernel.context, PagedCache, [(9, 9)])
    out = case.new_out()
    kernel.plan(case.host)
    case.run(kernel, out)
    with pytest.raises(AssertionError, match=r"1 of 9 tokens differ .* token 8"):
        assert_close(out, case.expected)


@pytest.mark.gpu
@pytest.mark.parametrize(("kv_heads", "group_size", "head_dim"), [(8, 4, 128), (3, 3, 64), (2, 64, 256)])
def test_published_head_sizes_in_large_unaligned_batches(kv_heads, group_size, head_dim):
    batches = {"prefill": [(1031, 2500), (517, 517)], "decode": [(1, 1 + 37 * n) for n in range(67)]}
    for phase, shapes in batches.items():
        need = attention_need(phase, HALF, kv_heads, group_size, head_dim)
        check_attention(make_kernel(need, context(HALF)), PagedCache, shapes)


@pytest.mark.gpu
@pytest.mark.parametrize("kv_dtype", [HALF, E4M3])
@pytest.mark.parametrize("phase", SHAPES)
def test_every_size_eagerly_and_under_replay(phase, kv_dtype):
    kernel = make_kernel(attention_need(phase, HALF, 2, 4, 128, kv_dtype=kv_dtype), context(HALF))
    for replay in (False, True):
        check_every_size(kernel, PagedCache, replay)


def test_an_e4m3_cache_is_not_offered_where_triton_cannot_load_it():
    (backend,) = core_attention_backends()
    for need in (attention_need, mla_need):
        for device, offered in [("sm80", False), ("sm86", False), ("sm89", True), ("sm120", True)]:
            asked = need("decode", HALF, kv_dtype=E4M3, device=device)
            assert any(not offer.objections(asked) for offer in backend.offers) == offered


def launch_every_variant(architecture):
    for dtype, kv_dtype, head_dim, group_size, window in [
        ("bfloat16", "bfloat16", 128, 4, 0),
        ("bfloat16", "bfloat16", 256, 64, 9),
        ("float32", "float32", 256, 8, 9),
        *[("bfloat16", E4M3, 128, 4, 0)] * (architecture != "sm80"),
    ]:
        for phase in SHAPES:
            layer = {"kv_dtype": kv_dtype, "window": window, "device": architecture}
            need = attention_need(phase, dtype, 1, group_size, head_dim, **layer)
            case = AttentionCase(need, context(dtype), PagedCache, [(1, 5)])
            case.run(make_kernel(need, context(dtype)), case.new_out())


@pytest.mark.parametrize("architecture", SHARED_MEMORY_KIB)
def test_kernels_compile_and_fit(architecture):
    assert_compiles(f"{__name__}:launch_every_variant", architecture)
