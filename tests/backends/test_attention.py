"""The built-in GQA attention backends, against a float32 formula."""

from dataclasses import replace
from itertools import product
from unittest.mock import patch

import pytest
import torch

from core.api import E4M3, KVScales
from core.backends.storage.paged import PagedCache
from core.backends.torch.attention import TorchAttention
from core.backends.triton.attention import cascade, core_attention_backends, gqa
from core.backends.triton.attention.gqa import make_kernel
from core.kernel_checks.attention.paged import Variation
from core.kernel_checks.attention.pages import ShuffledPages
from core.testing import AttentionCase, check_attention
from core.testing.kernels import (
    HALF,
    SHARED_MEMORY_KIB,
    assert_compiles,
    attention_need,
    check_every_size,
    context,
    mla_need,
)

BACKENDS = {"torch": TorchAttention, "triton": make_kernel}
PHASES = ["prefill", "decode"]


@pytest.mark.parametrize("window", [0, 100, 150])
def test_a_single_sequence_is_split_and_merged(window):
    need = attention_need("decode", HALF, kv_heads=1, window=window)
    for length in (1, 70, 700):
        check_attention(make_kernel(need, context(HALF)), PagedCache, [(1, length)])


def kernel_of_a_large_gpu(need):
    """Return the kernel for a GPU with so many SMs that a small decode step loads its first block early."""
    with patch.object(gqa, "multiprocessors", lambda _: 132):
        return make_kernel(need, context(need.dtype))


@pytest.mark.parametrize("traits", [{}, {"window": 40, "sinks": True}, {"window": 150}], ids=str)
def test_a_first_block_that_is_loaded_early(traits):
    need = attention_need("decode", HALF, 1, 2, 40, **traits)
    for lengths in ((1, 64), (65, 2100)):
        check_attention(kernel_of_a_large_gpu(need), PagedCache, [(1, length) for length in lengths])


def sharing_case(need, lengths, prefix):
    return AttentionCase(
        need, context(HALF), PagedCache, [(1, each) for each in lengths], Variation(shared_prefix=prefix)
    )


@pytest.mark.parametrize(
    ("lengths", "prefix", "found"),
    [
        ([700, 9, 650, 800], 620, ([0, 2, 3], 608)),
        ([700, 610, 9, 800], 620, ([0, 3], 608)),
        ([700, 610, 9, 9, 800], 620, ([], 0)),
        ([700, 650], 500, ([], 0)),
        ([700, 650], 0, ([], 0)),
    ],
)
def test_a_prefix_counts_if_it_is_long_and_half_of_the_batch_shares_it(lengths, prefix, found):
    host = ShuffledPages([(1, each) for each in lengths], 16, 0, torch.device("cpu"), shared_prefix=prefix).host
    members, length = cascade.shared_prefix(host, 16)
    assert (members.tolist(), length) == found


@pytest.mark.parametrize("traits", [{}, {"sinks": True, "kv_scaled": True}], ids=str)
def test_a_shared_prefix_is_read_once_and_a_graph_follows_it_as_it_comes_and_goes(traits, monkeypatch):
    monkeypatch.setattr(cascade, "_FEWEST_SEQUENCES", 3)
    need = attention_need("decode", HALF, 1, 3, 40, **traits)
    kernel = make_kernel(need, context(HALF))
    for prefix, expected in ((600, [576, 0, 576]), (0, [0, 0, 0])):
        sharing_case(need, [700, 9, 601], prefix).check(kernel, replay=True)
        assert kernel._cascade._prefix[2:5].tolist() == expected


@pytest.mark.parametrize(
    ("phase", "window", "shapes"),
    [("prefill", 20, [(1, 1), (40, 70)]), ("decode", 0, [(1, 2), (1, 150)]), ("verify", 20, [(3, 3), (3, 30)])],
)
@pytest.mark.parametrize("backend", BACKENDS)
def test_sinks_and_kv_scales(backend, phase, window, shapes):
    need = attention_need(phase, HALF, 1, 8, 64, window=window, sinks=True, kv_scaled=True)
    check_attention(BACKENDS[backend](need, context(HALF, fused_ops=backend == "triton")), PagedCache, shapes)


@pytest.mark.parametrize("ignored", [{"sinks": None}, {"kv_scales": KVScales(1, 2)}, {"kv_scales": KVScales(0.25, 1)}])
def test_a_kernel_that_ignores_a_layers_parameter_fails_its_check(ignored):
    class Forgetful(TorchAttention):
        def run_with(self, queries, cache, batch, out, layer):
            super().run_with(queries, cache, batch, out, replace(layer, **ignored))

    need = attention_need("decode", HALF, sinks=True, kv_scaled=True)
    with pytest.raises(AssertionError):
        check_attention(Forgetful(need, context(HALF)), PagedCache, [(1, 38), (1, 5)])


@pytest.mark.gpu
@pytest.mark.parametrize("phase", PHASES)
def test_sinks_and_an_fp8_cache_with_scales_at_every_size(phase):
    need = attention_need(phase, HALF, 2, 8, 64, kv_dtype=E4M3, sinks=True, kv_scaled=True)
    check_every_size(make_kernel(need, context(HALF, fused_ops=True)), PagedCache, True)


@pytest.mark.parametrize("phase", PHASES)
@pytest.mark.parametrize("backend", BACKENDS)
def test_stale_kv_of_other_requests_is_never_read(backend, phase):
    def cache_of_nans(*arguments):
        cache = PagedCache(*arguments)
        cache.keys.fill_(torch.nan)
        cache.values.fill_(torch.nan)
        return cache

    need = attention_need(phase, HALF)
    check_attention(BACKENDS[backend](need, context(HALF)), cache_of_nans, [(1, 21), (1, 37)])


@pytest.mark.parametrize("window", [0, 20])
@pytest.mark.parametrize("backend", BACKENDS)
def test_the_tokens_of_an_image_see_each_other_across_blocks_and_beyond_the_window(backend, window):
    need = attention_need("prefill", HALF, 1, 1, window=window, bidirectional=True)
    check_attention(BACKENDS[backend](need, context(HALF)), PagedCache, [(170, 181), (9, 9), (9, 12)])


@pytest.mark.parametrize("phase", PHASES)
def test_heads_of_512(phase):
    need = attention_need(phase, HALF, 1, 2, 512)
    check_attention(make_kernel(need, context(HALF)), PagedCache, [(35 if phase == "prefill" else 1, 50)])


@pytest.mark.gpu
@pytest.mark.parametrize("kv_dtype", [HALF, E4M3])
@pytest.mark.parametrize("phase", PHASES)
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


def launch_small_and_large_batches(need, shape):
    for sequences in (1, 16) if need.phase == "decode" else (1,):
        case = AttentionCase(need, context(need.dtype), PagedCache, [shape] * sequences)
        case.run(kernel_of_a_large_gpu(need), case.new_out())


def launch_every_variant(architecture):
    for dtype, kv_dtype, head_dim, group_size, window in [
        ("bfloat16", "bfloat16", 128, 4, 0),
        ("bfloat16", "bfloat16", 256, 64, 9),
        ("float32", "float32", 256, 8, 9),
        ("bfloat16", "bfloat16", 64, 8, 128),
        *[("bfloat16", E4M3, 128, 4, 0)] * (architecture != "sm80"),
    ]:
        for phase in PHASES:
            layer = {"kv_dtype": kv_dtype, "window": window, "device": architecture}
            layer |= {"sinks": head_dim == 64, "kv_scaled": head_dim == 64}
            need = attention_need(phase, dtype, 1, group_size, head_dim, **layer)
            launch_small_and_large_batches(need, (1, 5))


def launch_gemma_4(architecture):
    caches = [("bfloat16", "bfloat16"), ("float32", "float32"), *[("bfloat16", E4M3)] * (architecture != "sm80")]
    layers = [(phase, 512, {}) for phase in (*PHASES, "verify")]
    layers.append(("prefill", 256, {"window": 1024, "bidirectional": True}))
    for (dtype, kv_dtype), (phase, head_dim, traits) in product(caches, layers):
        need = attention_need(phase, dtype, 2, 8, head_dim, kv_dtype=kv_dtype, device=architecture, **traits)
        launch_small_and_large_batches(need, (1 if phase == "decode" else 6, 9))


@pytest.mark.slow
@pytest.mark.parametrize("architecture", SHARED_MEMORY_KIB)
def test_heads_of_512_and_image_masks_compile_and_fit_in_shared_memory(architecture):
    assert_compiles(launch_gemma_4, architecture)
