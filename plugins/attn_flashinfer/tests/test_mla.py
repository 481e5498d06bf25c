"""Both MLA backends. Without a GPU, each library call is checked against its real signature and then emulated."""

from dataclasses import replace
from itertools import pairwise
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from core.api import E4M3, HostBatch
from core.backends.storage.latent import LatentCache
from core.backends.triton import attention as built_in
from core.testing import AttentionCase, assert_close, check_attention
from core.testing.kernels import check_every_size, make_kernel, mla_need, offer_for, run_without_tokens
from core.testing.libraries import assert_call_fits, check_trtllm_mla_shapes
from core_attn_flashinfer import SCRATCH_BYTES, core_attention_backends, latent

flashinfer = pytest.importorskip("flashinfer")

FLASHINFER, TRTLLM, _ = core_attention_backends()
BLACKWELL = {"device": "sm100", "heads": 8, "page_size": 32}
LAYERS = {
    "flashinfer": (FLASHINFER, {"heads": 6}),
    "trtllm": (TRTLLM, BLACKWELL),
    "trtllm-e4m3": (TRTLLM, BLACKWELL | {"kv_dtype": E4M3, "page_size": 64}),
}


def attend(q, k, v, scale, causal):
    """Compute attention in float32. A causal mask is aligned so that the last query sees the last key."""
    k, v = (each.float().expand(-1, q.shape[1], -1) for each in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.float(), k) * scale
    if causal:
        scores += torch.full_like(scores[0], -torch.inf).triu(1 + len(k) - len(q))
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v)


def spans(indptr):
    assert indptr.dtype == torch.int32
    return [slice(*ends) for ends in pairwise(indptr.tolist())]


def attend_ragged(q, k, v, query_starts, key_starts, scale, causal, out):
    assert out.is_contiguous() and q.dtype == k.dtype == v.dtype
    for queries, keys in zip(spans(query_starts), spans(key_starts), strict=True):
        out[queries] = attend(q[queries], k[keys], v[keys], scale, causal)


def run_ragged_wrapper(plan, q, k, v, out):
    assert (plan["num_qo_heads"], plan["head_dim_qk"]) == q.shape[1:]
    assert (plan["num_kv_heads"], plan["head_dim_vo"]) == v.shape[1:]
    attend_ragged(q, k, v, plan["qo_indptr"], plan["kv_indptr"], plan["sm_scale"], plan["causal"], out)


def run_mla_wrapper(plan, q_nope, q_pe, ckv_cache, kpe_cache, out):
    assert (plan["num_heads"], plan["head_dim_ckv"]) == q_nope.shape[1:]
    assert (plan["page_size"], plan["head_dim_kpe"]) == kpe_cache.shape[1:]
    q, cache = torch.cat([q_nope, q_pe], -1), torch.cat([ckv_cache, kpe_cache], -1)
    for queries, pages, length in zip(
        *map(spans, [plan["qo_indptr"], plan["kv_indptr"]]), plan["kv_len_arr"], strict=True
    ):
        k = cache[plan["kv_indices"][pages]].flatten(0, 1)[:length, None]
        out[queries] = attend(q[queries], k, k[..., :512], plan["sm_scale"], plan["causal"])


def trtllm_ragged(query, key, value, out, seq_lens, cum_seq_lens_q, cum_seq_lens_kv, **rest):
    assert query.is_contiguous() and seq_lens.tolist() == cum_seq_lens_kv.diff().tolist()
    assert (rest["max_q_len"], rest["max_kv_len"]) == (cum_seq_lens_q.diff().max(), seq_lens.max())
    assert (rest["batch_size"], rest["window_left"], rest["bmm2_scale"]) == (len(seq_lens), -1, 1)
    attend_ragged(query, key, value, cum_seq_lens_q, cum_seq_lens_kv, rest["bmm1_scale"], rest["is_causal"], out)


def trtllm_decode(query, kv_cache, block_tables, seq_lens, kv_lora_rank, qk_rope_head_dim, out, **rest):
    check_trtllm_mla_shapes(flashinfer.mla, query, kv_cache, kv_lora_rank, qk_rope_head_dim, 0, block_tables)
    assert (query.dtype, out.dtype) == (kv_cache.dtype, torch.bfloat16)
    assert block_tables.dtype == seq_lens.dtype == torch.int32 and seq_lens.max() <= rest["max_seq_len"]
    assert all(each.is_contiguous() for each in (query, block_tables, seq_lens, out))
    assert not rest["workspace_buffer"][: 8 * 2**20].any()
    for q, pages, length, result in zip(query, block_tables, seq_lens, out, strict=True):
        k = kv_cache[pages].flatten(0, 1)[:length, None]
        result[:] = rest["bmm2_scale"] * attend(q, k, k[..., :kv_lora_rank], rest["bmm1_scale"], causal=True)


def emulated_function(real, emulation):
    def call(**arguments):
        assert_call_fits(real, **arguments)
        emulation(**arguments)

    return call


def emulated_wrapper(real, emulation):
    class Wrapper:
        def __init__(self, **arguments):
            assert_call_fits(real.__init__, self, **arguments)
            self.backend = arguments.get("backend", "auto")

        def plan(self, **arguments):
            assert_call_fits(real.plan, self, **arguments)
            self.planned = arguments

        def run(self, **arguments):
            assert_call_fits(real.run, self, **arguments)
            emulation(self.planned, **arguments)

    return Wrapper


@pytest.fixture
def emulated(monkeypatch):
    monkeypatch.setattr(torch.cuda, "Event", Mock)
    for module, name, wrap, emulation in [
        (flashinfer, "BatchMLAPagedAttentionWrapper", emulated_wrapper, run_mla_wrapper),
        (flashinfer, "BatchPrefillWithRaggedKVCacheWrapper", emulated_wrapper, run_ragged_wrapper),
        (flashinfer.mla, "trtllm_batch_decode_with_kv_cache_mla", emulated_function, trtllm_decode),
        (flashinfer.prefill, "trtllm_ragged_attention_deepseek", emulated_function, trtllm_ragged),
    ]:
        monkeypatch.setattr(module, name, wrap(getattr(module, name), emulation))


def kernel_for(layer, phase):
    backend, sizes = LAYERS[layer]
    return make_kernel(backend, mla_need(phase, "bfloat16", **sizes))


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize(
    ("shapes", "scratch_bytes", "heads_expanded"),
    [
        ([(1, 1), (7, 9), (70, 70)], 2**22, {6, 8}),
        ([(1, 1), (7, 9), (70, 70)], 200_000, {2}),
        ([(1, 1), (7, 90), (3, 130)], 2**22, {0}),
        ([(1, 1), (7, 90), (3, 130)], 80_000, {0}),
    ],
    ids=["expanded", "expanded-in-rounds", "absorbed", "absorbed-in-rounds"],
)
def test_prefill_matches_the_formula(emulated, monkeypatch, layer, shapes, scratch_bytes, heads_expanded):
    monkeypatch.setattr(latent, "SCRATCH_BYTES", scratch_bytes)
    monkeypatch.setattr(latent, "_BUSY_PAIRS", 1)
    kernel = kernel_for(layer, "prefill")
    check_attention(kernel, LatentCache, shapes, offer_for(LAYERS[layer][0], kernel.need).activation_quant)
    assert kernel._heads_expanded in heads_expanded


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("captured", [False, True])
def test_decode_matches_the_formula(emulated, layer, captured):
    kernel = kernel_for(layer, "decode")
    case = AttentionCase(kernel.need, kernel.context, LatentCache, [(1, 1), (1, 64), (1, 130)])
    out = case.new_out()
    kernel.plan(replace(case.host, captured=captured))
    case.run(kernel, out)
    assert_close(out, case.expected, offer_for(LAYERS[layer][0], kernel.need).activation_quant)


@pytest.mark.parametrize("layer", ["trtllm", "trtllm-e4m3"])
@pytest.mark.parametrize("queries", [1, 4])
def test_trtllm_mla_verifies_from_the_lengths_on_the_device(emulated, layer, queries):
    kernel = kernel_for(layer, "verify")
    offer = offer_for(TRTLLM, kernel.need)
    case = AttentionCase(kernel.need, kernel.context, LatentCache, [(queries, 4), (queries, 66), (queries, 130)])
    # Under speculation, the host knows only upper bounds of the lengths and of the queries.
    bounds = {"lengths": case.host.lengths + 9, "query_starts": 6 * np.arange(4, dtype=np.int32)}
    kernel.plan(replace(case.host, **bounds, captured=True))
    case.run(kernel, out := case.new_out())
    assert_close(out, case.expected, offer.activation_quant)
    assert offer.graph == "device_lengths"


@pytest.mark.parametrize(("device", "backend"), [("sm90", "auto"), ("sm100", "fa2"), ("sm120", "fa2")])
def test_only_on_sm90_does_the_library_choose_its_kernel(emulated, device, backend):
    prefill, decode = (
        make_kernel(FLASHINFER, mla_need(each, "bfloat16", device=device)) for each in ("prefill", "decode")
    )
    decode.plan(replace(AttentionCase(decode.need, decode.context, LatentCache, [(1, 5)]).host, captured=True))
    wrappers = [prefill._ragged, *(each._wrapper for each in (prefill._absorbed, decode._eager, decode._planned))]
    assert {each.backend for each in wrappers} == {backend}


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("phase", ["prefill", "decode", "verify"])
def test_no_tokens(emulated, layer, phase):
    run_without_tokens(kernel_for(layer, phase), LatentCache)


def test_queries_too_large_for_e4m3_saturate(emulated):
    kernel = kernel_for("trtllm-e4m3", "decode")
    case = AttentionCase(kernel.need, kernel.context, LatentCache, [(1, 1)])
    case.queries *= 1000  # With only one key, the queries do not change the answer.
    case.run(kernel, out := case.new_out())
    assert_close(out, case.expected)


@pytest.mark.parametrize(
    ("queries", "length", "heads"), [(8192, 8192, 64), (8192, 163840, 2), (64, 8192, 0), (8192, 2**20, 0)]
)
def test_heads_are_expanded_as_memory_allows_and_only_when_it_pays(queries, length, heads):
    batch = HostBatch(None, None, np.array([length], np.int32), np.array([0, queries], np.int32), captured=False)
    assert latent.heads_to_expand(mla_need("prefill", "bfloat16", 128), batch, SCRATCH_BYTES // 2) == heads


def test_trtllm_mla_is_the_first_choice_on_blackwell_and_no_choice_elsewhere():
    need = mla_need("decode", "bfloat16", **BLACKWELL)
    assert offer_for(TRTLLM, need).graph == "device_lengths" and not TRTLLM.has_run_on
    for other in (FLASHINFER, *built_in.core_attention_backends()):
        assert (offer_for(other, need).priority or other.priority) < TRTLLM.priority
    for change in ({"device": "sm90"}, {"device": "sm120"}, {"page_size": 16}, {"heads": 96}):
        assert all(offer.objections(mla_need("decode", "bfloat16", **BLACKWELL | change)) for offer in TRTLLM.offers)


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "heads_expanded"), [(16, 16), (16, 0), (128, 32), (128, 0)])
def test_prefill_on_the_gpu(monkeypatch, heads, heads_expanded):
    monkeypatch.setattr(latent, "heads_to_expand", lambda *arguments: heads_expanded)
    kernel = make_kernel(FLASHINFER, mla_need("prefill", "bfloat16", heads))
    if heads == 16:  # With all the heads, the formula's scores for the largest size take 9 GB.
        check_every_size(kernel, LatentCache)
    for shapes in ([(17, 317), (17, 17)], [(500, 600)] * 4):
        check_attention(kernel, LatentCache, shapes)


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "page_size"), [(16, 16), (128, 1)])
@pytest.mark.parametrize("replay", [False, True])
def test_decode_on_the_gpu(heads, page_size, replay):
    kernel = make_kernel(FLASHINFER, mla_need("decode", "bfloat16", heads, page_size=page_size))
    check_every_size(kernel, LatentCache, replay)
    check_attention(kernel, LatentCache, [(1, 1 + 37 * n) for n in range(67)], replay=replay)
