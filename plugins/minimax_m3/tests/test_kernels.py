"""The Triton kernels against `core.testing`'s formula: interpreted, compiled for GPUs, and run on one."""

from dataclasses import replace

import pytest
import torch

from core.api import E4M3, AttentionBatch, HostBatch, KVScales, QKTransform
from core.testing import AttentionCase, assert_close, check_attention
from core.testing.kernels import (
    DEVICE,
    HALF,
    assert_compiles,
    attention_need,
    check_every_size,
    context,
    make_kernel,
    run_without_tokens,
)
from core_minimax_m3.attention import LAYOUT, TORCH, TRITON, launcher
from core_minimax_m3.attention.cache import IndexedCache

SMALL = {"index_dim": 32, "index_block": 16, "index_topk": 48}
PUBLISHED = {"head_dim": 128, "index_dim": 128, "index_block": 128, "index_topk": 2048}
PUBLISHED |= {"rope": "partial", "rotary_dim": 64}


def need(phase, dtype="float32", **changes):
    return attention_need(phase, dtype, variant="block_sparse", kv_layout=LAYOUT.name, **SMALL | changes)


@pytest.mark.parametrize(
    ("phase", "dtype", "changes", "shapes"),
    [
        ("prefill", "float32", {}, [(20, 60), (1, 49), (5, 5), (9, 130)]),
        ("prefill", HALF, {"kv_heads": 1, "group_size": 7, "index_block": 5, "index_topk": 15}, [(19, 41), (2, 16)]),
        ("prefill", "float32", {"kv_heads": 1, "index_block": 64, "index_topk": 128, "page_size": 3}, [(4, 194)]),
        ("decode", "float32", {"kv_heads": 1, "kv_scaled": True}, [(1, 48), (1, 49), (1, 1), (1, 97)]),
        ("decode", "float32", {"kv_heads": 1, "index_block": 1, "index_topk": 5}, [(1, 270)]),
        ("verify", HALF, {"kv_heads": 1}, [(3, 50), (3, 65)]),
    ],
)
def test_triton_matches_the_formula(phase, dtype, changes, shapes, monkeypatch):
    monkeypatch.setattr(launcher, "_FEWEST_SCORE_SPLITS", 2)  # The interpreter takes milliseconds for each program.
    monkeypatch.setattr(launcher, "multiprocessors", lambda device: 2)
    kernel = make_kernel(TRITON, need(phase, dtype, **changes))
    check_attention(kernel, IndexedCache, shapes, replay=phase == "verify")
    run_without_tokens(kernel, IndexedCache)


@pytest.mark.parametrize(("phase", "shapes"), [("prefill", [(9, 70), (4, 66)]), ("verify", [(3, 70), (3, 66)])])
def test_a_step_whose_scores_do_not_fit_is_run_in_passes(phase, shapes, monkeypatch):
    monkeypatch.setattr(launcher, "SCORES_BYTES", 5 * 4 * 4)
    monkeypatch.setattr(launcher, "multiprocessors", lambda device: 1)
    check_attention(make_kernel(TRITON, need(phase, kv_heads=1)), IndexedCache, shapes)


@pytest.mark.parametrize("backend", [TORCH, TRITON], ids=lambda each: each.name)
def test_the_earlier_block_wins_a_tie(backend):
    kernel = make_kernel(backend, need("decode", kv_heads=1))
    cache, out = IndexedCache(kernel.need, kernel.context, 6), torch.empty(1, 2, 32, device=DEVICE)
    cache.values += torch.arange(96, device=DEVICE)[:, None, None] // 16
    arrays = ([[0, 1, 2, 3, 4, 5]], [0], [96], [0, 1])
    batch = AttentionBatch(*(torch.tensor(each, dtype=torch.int32, device=DEVICE) for each in arrays))
    kernel.run(torch.ones_like(out), torch.ones_like(out[:, :1]), cache, batch, out)
    torch.testing.assert_close(out, torch.full_like(out, (0 + 1 + 5) / 3))


def test_the_check_fails_a_kernel_that_gives_every_kv_head_the_same_blocks():
    kernel = make_kernel(TORCH, need("prefill"))
    run = kernel.run
    kernel.run = lambda queries, index_queries, *rest: run(queries, index_queries[:, [0, 0]], *rest)
    with pytest.raises(AssertionError, match="tokens differ"):
        check_attention(kernel, IndexedCache, [(8, 110)])


def write_all(cache, qkv, index_qk, positions, slots, transform):
    queries = cache.transform_queries(qkv[:, : -2 * cache.keys[0].numel()].clone(), positions, transform)
    written = cache.write(qkv.clone(), positions, slots, replace(transform, kv_scales=KVScales(0.3, 1.7)))
    index_queries = cache.write_index(index_qk.clone(), positions, slots, replace(transform, norms_values=False))
    return queries, written, index_queries, *(pool[slots] for pool in (cache.keys, cache.values, cache.index_keys))


@pytest.mark.parametrize(
    ("rotary", "normed", "norms_values"), [(12, True, False), (32, True, True), (32, False, False)]
)
def test_the_fused_write_matches_the_eager_one(rotary, normed, norms_values):
    noise = torch.randn((8, 512), generator=torch.Generator().manual_seed(0)).to(DEVICE)
    transform = QKTransform(
        noise[:, :rotary].contiguous(), tuple(noise[:2, -32:]) if normed else None, 0.5, norms_values
    )
    positions, slots = torch.tensor([[7, 0, 3], [17, 30, 4]], dtype=torch.int32, device=DEVICE)
    inputs = noise[:3, :320], noise[:3, 320:416], positions, slots, transform
    caches = (IndexedCache(need("decode", group_size=3), context("float32", fused), 2) for fused in (True, False))
    for fused, eager in zip(*(write_all(cache, *inputs) for cache in caches), strict=True):
        assert_close(fused, eager)


def launch_at_published_sizes(architecture):
    """Launch every kernel: for decode with all heads and an FP8 cache, and for prefill as one of 8 ranks."""
    for phase, kv_heads, group_size, kv_dtype in [("decode", 4, 16, E4M3), ("prefill", 1, 8, "bfloat16")]:
        sizes = {"kv_heads": kv_heads, "group_size": group_size, "kv_dtype": kv_dtype, "device": architecture}
        own = need(phase, "bfloat16", **PUBLISHED | sizes)
        kernel, cache = make_kernel(TRITON, own), IndexedCache(own, context("bfloat16", True), 2)
        tables = torch.zeros(1, 256), torch.zeros(1), torch.tensor([4096]), torch.tensor([0, 1])
        batch, norm = AttentionBatch(*(each.int() for each in tables)), torch.ones(128)
        heads = torch.zeros(1, (own.heads + 2 * kv_heads) * 128, dtype=torch.bfloat16)
        queries = cache.write(heads, batch.rows, batch.rows, QKTransform(torch.ones(1, 64), (norm, norm), 1e-6))
        kernel.plan(HostBatch(*(each.int().numpy() for each in tables), captured=False))
        kernel.run(queries, queries[:, :kv_heads], cache, batch, torch.empty_like(queries))


def test_the_kernels_compile_for_hopper():
    assert_compiles(launch_at_published_sizes, "sm90")


@pytest.mark.gpu
@pytest.mark.parametrize("phase", ["prefill", "decode"])
def test_published_sizes_match_the_formula_on_a_gpu(phase):
    kernel = make_kernel(TRITON, need(phase, "bfloat16", kv_heads=1, group_size=8, **PUBLISHED))
    check_every_size(kernel, IndexedCache, replay=phase == "decode")
    case = AttentionCase(kernel.need, kernel.context, IndexedCache, [(1 if phase == "decode" else 70, 40_000)])
    case.check(kernel)
