"""The torch and Triton sparse attention kernels, against a float32 formula."""

from dataclasses import replace

import pytest
import torch
from torch.nn.functional import pad

from core.api import E4M3
from core.testing import SparseCase, assert_close, probe_sparse_attention
from core.testing.kernels import HALF, SHARED_MEMORY_KIB, assert_compiles
from core_attn_nsa import decode, gathered, passes, prefill, reference
from core_attn_nsa.cache import SparseCache

from .sparse import (
    GLM,
    SHARING,
    SMALL,
    cache_of_nans,
    check,
    check_every_size,
    run_without_tokens,
    sparse_kernel,
    sparse_need,
)

LAYERS = {
    "small": SMALL,
    "float32": SMALL | {"dtype": "float32", "latent_dim": 32, "heads": 3, "page_size": 3, "device": "sm89"},
    "e4m3": SMALL | {"kv_dtype": E4M3, "latent_dim": 256},
    "e4m3-as-bytes": SMALL | {"kv_dtype": E4M3, "device": "sm80"},
    "sharing": SMALL | SHARING | {"head_dim": 64},
}
KERNELS = ["torch", "triton"]


@pytest.fixture(params=["gathered", "masked"])
def form(request, monkeypatch):
    monkeypatch.setattr(passes, "_masking_saves", lambda need, piece: 1e20 if request.param == "masked" else -1e20)
    return request.param


def small(name, phase, layer="small", **changes):
    return sparse_kernel(name, sparse_need(phase, **LAYERS[layer] | changes))


@pytest.mark.parametrize("layer", LAYERS)
def test_triton_prefill_matches_the_formula(form, layer):
    kernel = small("triton", "prefill", layer)
    check(kernel, [(1, 1), (5, 27), (1, 150)])
    assert [each.tiles is not None for each in kernel._passes] == [form == "masked"]


@pytest.mark.parametrize("layer", LAYERS)
def test_torch_prefill_matches_the_formula_in_blocks(monkeypatch, layer):
    monkeypatch.setattr(reference, "_BLOCK_ELEMENTS", 20_000)
    check(small("torch", "prefill", layer), [(1, 1), (40, 40), (33, 900)])


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("layer", LAYERS)
def test_decode_matches_the_formula(name, layer):
    check(small(name, "decode", layer), [(1, 1), (1, 25), (1, 65), (1, 200)])


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize(("queries", "span"), [(5, 0), (3, 3), (2, 9)])
def test_verify_matches_the_formula_for_chains_and_trees(name, queries, span):
    kernel = small(name, "verify", "sharing" if span == 3 else "small", mask="tree")
    check(kernel, [(queries, length) for length in (9, 26, 140)], tree_span=span)


def test_several_masked_tiles_of_a_prompt_that_is_selected_whole(monkeypatch):
    monkeypatch.setattr(passes, "_masking_saves", lambda need, piece: 1e20)
    check(small("triton", "prefill", index_topk=256), [(131, 131), (135, 260)])


def test_deepseeks_sizes(form):
    check(sparse_kernel("triton", sparse_need("prefill", heads=2, kv_dtype=E4M3)), [(2, 2100)])


@pytest.mark.slow
@pytest.mark.parametrize("kv_dtype", [HALF, E4M3])
def test_glms_sizes(form, kv_dtype):
    check(sparse_kernel("triton", sparse_need("prefill", **GLM | {"heads": 2, "kv_dtype": kv_dtype})), [(2, 2100)])


def test_a_mask_that_the_kept_picks_cannot_hold_is_not_planned(monkeypatch):
    monkeypatch.setattr(passes, "_masking_saves", lambda need, piece: 1e20)
    kernel = small("triton", "prefill", "sharing")
    kernel.plan(SparseCase(kernel.need, kernel.context, SparseCache, [(1, 32 * 64), (1, 32 * 64 + 1)]).host)
    assert [each.tiles is not None for each in kernel._passes] == [True, False]


@pytest.mark.parametrize(("heads", "multiprocessors"), [(4, 40), (70, 8)])
def test_selected_tokens_are_split_and_merged(monkeypatch, heads, multiprocessors):
    monkeypatch.setattr(gathered, "multiprocessors", lambda device: multiprocessors)
    check(small("triton", "decode", heads=heads, index_topk=200), [(1, 300), (1, 3)][: 1 if heads > 4 else 2])


@pytest.mark.parametrize(("heads", "queries", "layer"), [(16, 4, "small"), (12, 5, "small"), (4, 3, "e4m3")])
def test_short_chains_share_their_latents_beside_long_ones(monkeypatch, heads, queries, layer):
    monkeypatch.setattr(gathered, "multiprocessors", lambda device: 17)  # With four heads, that makes two splits.
    kernel = small("triton", "verify", layer, heads=heads, index_topk=70)
    # At 66, only the last two queries reach into a second block of keys. At 71, only the last leaves a position out.
    check(kernel, [(queries, length) for length in (queries, 66, 71, 69, 70, 150)])


@pytest.mark.parametrize("changes", [{}, SHARING], ids=["own", "shared"])
def test_a_prefill_in_several_passes_of_both_forms(monkeypatch, changes):
    monkeypatch.setattr(prefill, "SCRATCH_BYTES", 62_000)
    monkeypatch.setattr(passes, "_masking_saves", lambda need, piece: 1e20)
    monkeypatch.setattr(gathered.Gathered, "most_tokens", 3)
    kernel = small("triton", "prefill", **changes)
    check(kernel, [(2, 30), (5, 200), (1, 60)])
    assert [(each.tiles is not None, each.tokens.stop) for each in kernel._passes] == [
        (True, 2),
        (False, 5),
        (False, 7),
        (True, 8),
    ]


@pytest.mark.parametrize("changes", [{}, SHARING], ids=["own", "shared"])
def test_a_verify_in_several_passes(monkeypatch, changes):
    monkeypatch.setattr(decode, "SCRATCH_BYTES", 16_000)
    check(small("triton", "verify", mask="tree", **changes), [(2, 30), (2, 50), (2, 5), (2, 41), (2, 33)], tree_span=4)


@pytest.mark.parametrize("phase", ["decode", "verify"])
def test_a_plan_for_a_graph_serves_any_lengths_and_touches_scores_only_up_to_them(phase):
    kernel = sparse_kernel("triton", sparse_need(phase, **SMALL), context_length=163840, max_sequences=2, max_tokens=4)
    each = 1 + (phase == "verify")
    case = SparseCase(kernel.need, kernel.context, cache_of_nans, [(each, 20), (each, 90)])
    case.batch = replace(case.batch, page_table=pad(case.batch.page_table, (0, 163840 // 16 - 6)))
    kernel._scratch._bytes.fill_(255)
    kernel.plan(replace(case.host, lengths=case.host.lengths * 0 + each, captured=True))
    case.run(kernel, out := case.new_out())
    assert_close(out, case.expected)
    assert (kernel._scratch._bytes != 255).sum() < 12_000


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("phase", ["prefill", "decode"])
def test_short_sequences_spare_the_indexers_projections(name, phase):
    kernel = small(name, phase)
    case = SparseCase(kernel.need, kernel.context, cache_of_nans, [(1, 24), (1, 3)])
    kernel.plan(case.host)
    kernel.run(case.queries, pytest.fail, case.cache, *case.matrices, case.batch, out := case.new_out())
    assert_close(out, case.expected)


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("phase", ["prefill", "decode", "verify"])
def test_no_tokens(name, phase):
    run_without_tokens(small(name, phase))
    run_without_tokens(small(name, phase, "sharing"))


@pytest.mark.parametrize("fault", ["forgets the picks", "rotates halves"])
def test_the_probe_fails_a_kernel_that_offers_glms_traits_without_having_them(monkeypatch, fault):
    kernel = small("torch", "decode", "sharing")
    probe_sparse_attention(kernel, SparseCache)
    run, rotate = kernel.run_sharing, reference.rotate_index
    if fault == "rotates halves":
        monkeypatch.setattr(reference, "rotate_index", lambda x, angles, style: rotate(x, angles, "neox"))
    else:
        monkeypatch.setattr(kernel, "run_sharing", lambda *arguments: run(*arguments[:-1], arguments[-1].clone()))
    with pytest.raises(AssertionError, match="differ from the reference"):
        probe_sparse_attention(kernel, SparseCache)


@pytest.mark.parametrize("phase", ["prefill", "decode", "verify"])
def test_the_probe_fails_a_kernel_that_ignores_the_indexer(monkeypatch, phase):
    kernel = small("torch", phase, mask="tree")
    probe_sparse_attention(kernel, SparseCache)
    monkeypatch.setattr(
        reference, "_pick", lambda index, keys, slots, *_: torch.arange(len(slots)).to(slots.device)[None]
    )
    with pytest.raises(AssertionError, match="differ from the reference"):
        probe_sparse_attention(kernel, SparseCache)


@pytest.mark.gpu
@pytest.mark.parametrize("kv_dtype", [HALF, E4M3])
def test_prefill_on_the_gpu(form, kv_dtype):
    check_every_size(sparse_kernel("triton", sparse_need("prefill", kv_dtype=kv_dtype)))
    check(sparse_kernel("triton", sparse_need("prefill", kv_dtype=kv_dtype, heads=128)), [(3, 9000), (300, 2200)])


@pytest.mark.gpu
@pytest.mark.parametrize("replay", [False, True])
@pytest.mark.parametrize("phase", ["decode", "verify"])
@pytest.mark.parametrize(("heads", "kv_dtype"), [(16, HALF), (16, E4M3), (128, HALF)])
def test_decode_and_verify_on_the_gpu(heads, kv_dtype, phase, replay):
    need = sparse_need(phase, heads=heads, kv_dtype=kv_dtype, mask="tree" if phase == "verify" else "chain")
    kernel, (each, span) = sparse_kernel("triton", need), (4, 6) if phase == "verify" else (1, 0)
    check_every_size(kernel, replay)
    check(kernel, [(each, 6 + 37 * n) for n in range(67)] + [(each, 40_000)], replay=replay, tree_span=span)
    check(kernel, [(each, 6 + 37 * n) for n in range(67)], replay=replay)


@pytest.mark.gpu
@pytest.mark.parametrize("kv_dtype", [HALF, E4M3])
def test_glm_on_the_gpu(form, kv_dtype):
    for phase in ("prefill", "decode", "verify"):
        check_every_size(sparse_kernel("triton", sparse_need(phase, kv_dtype=kv_dtype, **GLM)), phase != "prefill")


def launch_glms_variants(architecture):
    """Launch the kernels that GLM's heads and indexer change, in each dtype whose tiles differ."""
    passes._masking_saves = lambda need, piece: 1e20
    for dtype in ("bfloat16", "float32") if architecture in ("sm89", "sm90") else ("bfloat16",):
        need = sparse_need("prefill", dtype, **GLM, index_topk=32, device=architecture)
        kernel = sparse_kernel("triton", need, fused_ops=True)
        case = SparseCase(need, replace(kernel.context, fused_ops=False), SparseCache, [(1, 33)])
        kernel.plan(case.host)
        case.run(kernel, case.new_out())
        SparseCase(need, kernel.context, SparseCache, [(1, 1)])


@pytest.mark.slow
@pytest.mark.parametrize("architecture", SHARED_MEMORY_KIB)
def test_glms_kernels_compile_and_fit_in_shared_memory(architecture):
    assert_compiles(launch_glms_variants, architecture)


def launch_every_variant(architecture):
    """Launch some variants on each architecture, since compiling is slow. `index_topk` affects only top-k selection."""
    layer, phases = {
        "sm80": ({"kv_dtype": E4M3}, ["prefill", "decode"]),
        "sm89": ({"kv_dtype": E4M3}, ["prefill", "verify"]),
        "sm90": ({"heads": 16, "index_topk": 2048}, ["prefill", "verify"]),
        "sm100": ({}, ["prefill", "decode"]),
    }[architecture]
    layer = {"heads": 128, "index_topk": 32, "device": architecture, "mask": "tree"} | layer
    passes._masking_saves = lambda need, piece: 1e20
    for phase in phases:
        kernel = sparse_kernel("triton", sparse_need(phase, "bfloat16", **layer), fused_ops=True)
        eager, shapes = replace(kernel.context, fused_ops=False), [(1, layer["index_topk"] + 1)]
        case = SparseCase(kernel.need, eager, SparseCache, shapes, tree_span=int(phase == "verify"))
        kernel.plan(case.host)
        case.run(kernel, case.new_out())
    few_heads = sparse_kernel("triton", sparse_need("verify", "bfloat16", **layer | {"heads": 16}), fused_ops=True)
    chains = SparseCase(few_heads.need, eager, SparseCache, [(4, 4)] * 3)
    few_heads.plan(chains.host)
    chains.run(few_heads, chains.new_out())
    SparseCase(kernel.need, kernel.context, SparseCache, [(1, 1)])


# sm89 has the least shared memory, and sm90 is the most used.
@pytest.mark.parametrize(
    "architecture",
    [each if each in ("sm89", "sm90") else pytest.param(each, marks=pytest.mark.slow) for each in SHARED_MEMORY_KIB],
)
def test_kernels_compile_and_fit_in_shared_memory(architecture):
    assert_compiles(launch_every_variant, architecture)
