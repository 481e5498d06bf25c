"""The built-in GQA attention backends, against a float32 formula."""

import pytest
import torch

from core.api import E4M3
from core.backends.storage.paged import PagedCache
from core.backends.torch.attention import TorchAttention
from core.backends.triton.attention import core_attention_backends
from core.backends.triton.attention.gqa import make_kernel
from core.testing import AttentionCase, check_attention
from core.testing.kernels import HALF, attention_need, check_every_size, context, mla_need

BACKENDS = {"torch": TorchAttention, "triton": make_kernel}
PHASES = ["prefill", "decode"]


@pytest.mark.parametrize("window", [0, 100])
def test_a_single_sequence_is_split_and_merged(window):
    need = attention_need("decode", HALF, kv_heads=1, window=window)
    for length in (1, 70, 700):
        check_attention(make_kernel(need, context(HALF)), PagedCache, [(1, length)])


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


def launch_every_variant(architecture):
    for dtype, kv_dtype, head_dim, group_size, window in [
        ("bfloat16", "bfloat16", 128, 4, 0),
        ("bfloat16", "bfloat16", 256, 64, 9),
        ("float32", "float32", 256, 8, 9),
        *[("bfloat16", E4M3, 128, 4, 0)] * (architecture != "sm80"),
    ]:
        for phase in PHASES:
            layer = {"kv_dtype": kv_dtype, "window": window, "device": architecture}
            need = attention_need(phase, dtype, 1, group_size, head_dim, **layer)
            case = AttentionCase(need, context(dtype), PagedCache, [(1, 5)])
            case.run(make_kernel(need, context(dtype)), case.new_out())
