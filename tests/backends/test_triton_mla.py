"""The Triton MLA backend in its absorbed and expanded forms, against a float32 formula."""

import numpy as np
import pytest
import torch
import triton

from core.api import E4M3, HostBatch
from core.backends.storage.latent import LatentCache
from core.backends.triton.attention import SCRATCH_BYTES, absorbed_kernels, core_attention_backends, mla, mla_passes
from core.testing import AttentionCase, assert_close, check_attention
from core.testing.kernels import HALF, SHARED_MEMORY_KIB, assert_compiles, check_every_size, make_kernel, mla_need

(TRITON,) = core_attention_backends()
SMALL = {"heads": 4, "head_dim": 48, "latent_dim": 128, "rope_dim": 16, "value_dim": 32}
LAYERS = {
    "small": {"dtype": HALF, **SMALL},
    "float32": {"dtype": "float32", **SMALL, "latent_dim": 32},
    "e4m3": {"dtype": HALF, **SMALL, "kv_dtype": E4M3},
    "odd": {
        "dtype": HALF,
        "heads": 3,
        "head_dim": 32,
        "latent_dim": 40,
        "rope_dim": 8,
        "value_dim": 40,
        "page_size": 3,
    },
}
GLM_FLASH = {"heads": 20, "head_dim": 256, "value_dim": 256}
PREFILLS = [(1, 1), (7, 9), (130, 130), (33, 200), (1, 65)]


@pytest.fixture(params=["absorbed", "expanded"])
def form(request, monkeypatch):
    monkeypatch.setattr(mla_passes, "_runs", lambda savings: [(request.param == "absorbed", 0, len(savings))])


def cache_of_nans(*arguments):
    """Return a cache full of NaN, so that a kernel fails if it reads a slot that may be another request's."""
    cache = LatentCache(*arguments)
    cache.latents.fill_(torch.nan)
    return cache


def check(phase, shapes, replay=False, **layer):
    check_attention(make_kernel(TRITON, mla_need(phase, **layer)), cache_of_nans, shapes, replay=replay)


def passes(shapes, heads=16):
    queries, lengths = np.array(shapes, np.int32).T
    batch = HostBatch(None, None, lengths, np.append(0, queries.cumsum()), captured=False)
    return mla_passes.plan_passes(mla_need("prefill", "bfloat16", heads), batch, SCRATCH_BYTES)


@pytest.mark.parametrize("layer", LAYERS)
def test_prefill_matches_the_formula(form, layer):
    check("prefill", PREFILLS, **LAYERS[layer])


def test_deepseeks_sizes(form):
    check("prefill", [(5, 70)], dtype=HALF, heads=2)


@pytest.mark.parametrize(
    ("phase", "shapes", "heads"),
    [
        ("decode", [(1, 1)], 4),
        ("decode", [(1, 700), (1, 70)] * 3, 4),
        ("decode", [(1, 200)], 70),
        ("prefill", [(20, 650)], 4),
    ],
    ids=str,
)
def test_keys_are_split_and_merged(monkeypatch, phase, shapes, heads):
    monkeypatch.setattr(mla, "multiprocessors", lambda device: 70 if len(shapes) > 1 else 10)
    monkeypatch.setattr(mla_passes, "_ABSORBED_SLOWDOWN", 0)
    check(phase, shapes, **LAYERS["small"] | {"heads": heads})


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("lengths", [[1], [700], [300, 5, 70]], ids=str)
def test_few_tokens_are_merged_without_tensor_cores(monkeypatch, layer, lengths):
    monkeypatch.setattr(mla, "multiprocessors", lambda device: 27)
    monkeypatch.delattr(absorbed_kernels, "merge_and_project")
    check("decode", [(1, length) for length in lengths], **LAYERS[layer])


def test_a_step_in_several_passes_of_both_forms(monkeypatch):
    monkeypatch.setattr(mla, "SCRATCH_BYTES", 60_000)
    monkeypatch.setattr(mla_passes, "_PASS_COST", 0)
    monkeypatch.setattr(mla_passes, "_BUSY_PAIRS", 1)
    kernel = make_kernel(TRITON, mla_need("prefill", **LAYERS["small"]))
    check_attention(kernel, cache_of_nans, [(9, 9), (1, 100), (2, 90), (40, 400), (130, 130), (5, 5)])
    assert {(each.absorbs, each.heads) for each in kernel._passes} >= {(True, 4), (True, 2), (False, 2), (False, 1)}


def test_only_a_few_queries_after_a_long_prefix_are_absorbed():
    planned = passes([(4000, 4000), (3, 3), (8, 30000), (1, 5), (2000, 10000)])
    assert [(each.absorbs, each.sequences) for each in planned] == [
        (False, range(2)),
        (True, range(2, 4)),
        (False, range(4, 5)),
    ]


def test_small_savings_do_not_multiply_the_passes():
    assert len(passes([(60, 60), (1, 60)] * 50)) == 1


@pytest.mark.parametrize(
    "shapes", [[(8192, 163840)], [(2048, 163840)] * 4, [(32, 163840)] * 256, [(8192, 2**21)], [(32, 32)] * 256]
)
def test_scratch_memory_is_bounded(shapes):
    planned = passes(shapes, heads=128)
    assert [index for each in planned for index in each.sequences] == list(range(len(shapes)))
    for each in planned:
        keys = sum(-(-shapes[index][1] // 128) * 128 for index in each.sequences)
        absorbed = (each.tokens.stop - each.tokens.start) * each.heads * 2 * 512
        assert 2 * (absorbed if each.absorbs else keys * (each.heads * 256 + 64)) <= SCRATCH_BYTES


@pytest.mark.gpu
@pytest.mark.parametrize("kv_dtype", [HALF, E4M3])
def test_prefill_at_deepseeks_sizes(form, kv_dtype):
    check_every_size(make_kernel(TRITON, mla_need("prefill", HALF, kv_dtype=kv_dtype)), cache_of_nans)
    check("prefill", [(3, 5000), (300, 700)], dtype=HALF, kv_dtype=kv_dtype, heads=128)


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "kv_dtype"), [(16, HALF), (16, E4M3), (32, HALF), (128, HALF)])
def test_decode_at_deepseeks_sizes_under_replay(heads, kv_dtype):
    kernel = make_kernel(TRITON, mla_need("decode", HALF, heads, kv_dtype=kv_dtype))
    check_every_size(kernel, cache_of_nans, replay=True)
    for sequences in (17, 300):
        shapes = [(1, 1 + (4098 + 37 * n) % (4100 if n < 17 else 300)) for n in range(sequences)]
        check_attention(kernel, cache_of_nans, shapes, replay=True)


@pytest.mark.gpu
def test_the_first_step_compiles_every_variant(monkeypatch):
    kernel = make_kernel(TRITON, mla_need("prefill", HALF, page_size=32))
    later = [
        AttentionCase(kernel.need, kernel.context, LatentCache, shapes)
        for shapes in ([(1, 3000)], [(16, 16), (1, 9000), (900, 900)])
    ]
    check_attention(kernel, LatentCache, [(1, 1)])
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **details: pytest.fail(details["repr"]))
    for case in later:
        out = case.new_out()
        kernel.plan(case.host)
        case.run(kernel, out)
        assert_close(out, case.expected)


@pytest.mark.slow
def test_glm_flashs_sizes(form):
    check("prefill", [(5, 70)], dtype=HALF, **GLM_FLASH)
    check("decode", [(1, 70), (1, 3)], dtype=HALF, **GLM_FLASH)


def launch_glms_variants(architecture):
    for phase, queries in {"prefill": 1, "decode": 1, "verify": 4}.items():
        kernel = make_kernel(TRITON, mla_need(phase, "bfloat16", **GLM_FLASH, device=architecture))
        case = AttentionCase(kernel.need, kernel.context, LatentCache, [(queries, 5)])
        kernel.plan(case.host)
        case.run(kernel, case.new_out())


@pytest.mark.slow
@pytest.mark.parametrize("architecture", SHARED_MEMORY_KIB)
def test_glms_kernels_compile_and_fit_in_shared_memory(architecture):
    assert_compiles(launch_glms_variants, architecture)


def launch_every_variant(architecture):
    layers = [{"dtype": "bfloat16", "heads": 128}]
    layers += [{"dtype": "bfloat16", "kv_dtype": E4M3}] * (architecture == "sm89")
    for layer in layers:
        kernel = make_kernel(TRITON, mla_need("prefill", **layer, device=architecture))
        case = AttentionCase(kernel.need, kernel.context, LatentCache, [(1, 5)])
        kernel.plan(case.host)
        case.run(kernel, case.new_out())
    case.run(make_kernel(TRITON, mla_need("decode", **layer, device=architecture)), case.new_out())
    kernel = make_kernel(TRITON, mla_need("decode", "bfloat16", heads=1, device=architecture))
    case = AttentionCase(kernel.need, kernel.context, LatentCache, [(1, 5)])
    case.run(kernel, case.new_out())
