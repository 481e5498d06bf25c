"""The `trtllm_mha` backend. Each library call is checked against its real signature and then emulated."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from core.api import E4M3
from core.backends.storage.paged import PagedCache
from core.testing import AttentionCase, assert_close, check_attention
from core.testing.kernels import attention_need, make_kernel, offer_for, run_without_tokens
from core.testing.libraries import operand, stand_in
from core_attn_flashinfer import core_attention_backends

flashinfer = pytest.importorskip("flashinfer")

*_, TRTLLM = core_attention_backends()
LAYERS = [
    {"page_size": 64},
    {"page_size": 16, "group_size": 1, "window": 20, "dtype": "float16"},
    {"page_size": 32, "kv_heads": 1, "group_size": 6, "head_dim": 256, "kv_dtype": E4M3},
    {"page_size": 128, "head_dim": 128, "window": 33, "kv_dtype": E4M3},
    {"page_size": 64, "kv_heads": 1, "group_size": 1, "head_dim": 512},
    {"page_size": 64, "group_size": 8, "window": 33, "sinks": True, "kv_dtype": E4M3, "kv_scaled": True},
]
STEPS = {
    "prefill": [[(1, 1), (7, 7), (40, 150), (1, 65)], [(1, 9)]],
    "decode": [[(1, 1), (1, 64), (1, 65), (1, 150)], [(1, 9)]],
    "verify": [[(5, 5), (5, 66), (5, 130)], [(1, 9), (1, 70)]],
}


def check_strides(tensor):
    """A TMA descriptor takes strides in units of 16 bytes. An axis of size 1 keeps only a row-major stride."""
    *strides, last = tensor.stride()
    assert last == 1 and all(each * tensor.itemsize % 16 == 0 for each in strides)
    assert 1 not in tensor.shape or tensor.stride() == torch.empty(tensor.shape, device="meta").stride()


def attend(call, query_starts, most_queries, most_keys):
    """Compute what both kernels do, and check the operands as the launcher reads them."""
    keys, values = call.kv_cache
    sequences, (_, _, page_size, _) = len(query_starts) - 1, keys.shape
    assert call.kv_layout == "HND" and keys.stride() == values.stride()
    assert call.query.dtype == keys.dtype == values.dtype and call.out.dtype in (torch.bfloat16, torch.float16)
    assert not call.workspace_buffer[: 8 * 2**20].any()
    for each in (call.query, keys):
        check_strides(each)
    table = operand(call.block_tables, torch.int32, sequences, call.block_tables.shape[1])
    lengths = operand(call.seq_lens, torch.int32, sequences)
    out = operand(call.out, call.out.dtype, *call.query.shape)
    assert lengths.max() <= most_keys <= table.shape[1] * page_size and table.shape[1] * page_size % 128 == 0
    spans = pairwise(operand(query_starts, torch.int32, sequences + 1).tolist())
    for (start, end), pages, length in zip(spans, table, lengths.tolist(), strict=True):
        assert end - start <= most_queries
        q = call.query[start:end].float().transpose(0, 1)
        k, v = (each[pages].float().transpose(0, 1).flatten(1, 2)[:, :length] for each in (keys, values))
        behind = torch.arange(length - (end - start), length)[:, None] - torch.arange(length)
        seen = (behind >= 0) & (behind <= (length if call.window_left == -1 else call.window_left))
        result = scaled_dot_product_attention(q, k, v, seen, scale=call.bmm1_scale, enable_gqa=True)
        if call.sinks is not None:
            scores = q @ k.repeat_interleave(len(q) // len(k), 0).mT * call.bmm1_scale
            totals = scores.masked_fill(~seen, -torch.inf).exp().sum(-1, keepdim=True)
            result *= totals / (totals + operand(call.sinks, torch.float32, len(q)).exp()[:, None, None])
        out[start:end] = call.bmm2_scale * result.transpose(0, 1)


def trtllm_batch_context_with_kv_cache(call):
    assert call.causal
    assert torch.equal(operand(call.cum_seq_lens_kv, torch.int32, call.batch_size + 1).diff(), call.seq_lens)
    attend(call, call.cum_seq_lens_q, call.max_q_len, call.max_kv_len)


def trtllm_batch_decode_with_kv_cache(call):
    assert call.backend == "trtllm-gen"
    if call.q_len_per_req is None:
        attend(call, call.cum_seq_lens_q, call.max_q_len, call.max_seq_len)
    else:
        assert call.q_len_per_req == 1, "some kernels misplace sequences without cum_seq_lens_q"
        attend(call, torch.arange(len(call.query) + 1, dtype=torch.int32), 1, call.max_seq_len)


@pytest.fixture
def emulated(monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("the stand-ins are for hosts without a GPU")
    # `sinks` is annotated as a list, but goes straight to a launcher that takes one float32 tensor.
    stand_in(monkeypatch, flashinfer.prefill, trtllm_batch_context_with_kv_cache, misannotated=["sinks"])
    stand_in(monkeypatch, flashinfer.decode, trtllm_batch_decode_with_kv_cache, misannotated=["sinks"])


def need_for(phase, dtype="bfloat16", **changes):
    return attention_need(phase, dtype, **{"device": "sm100", "head_dim": 64} | changes)


@pytest.mark.parametrize("layer", LAYERS, ids=str)
@pytest.mark.parametrize("phase", STEPS)
def test_attention_matches_the_formula(emulated, phase, layer):
    kernel = make_kernel(TRTLLM, need_for(phase, **layer))
    for shapes in STEPS[phase]:
        check_attention(kernel, PagedCache, shapes, offer_for(TRTLLM, kernel.need).activation_quant)
    run_without_tokens(kernel, PagedCache)


@pytest.mark.parametrize("queries", [1, 4])
def test_verify_reads_the_lengths_on_the_device(emulated, queries):
    kernel = make_kernel(TRTLLM, need_for("verify", window=40))
    case = AttentionCase(kernel.need, kernel.context, PagedCache, [(queries, 4), (queries, 66), (queries, 130)])
    # A graph is captured on short sequences, and with the largest query count of the step.
    captured = {"lengths": np.full(3, 6, np.int32), "query_starts": 6 * np.arange(4, dtype=np.int32)}
    kernel.plan(replace(case.host, **captured, captured=True))
    case.run(kernel, out := case.new_out())
    assert_close(out, case.expected)
    assert offer_for(TRTLLM, kernel.need).graph == "device_lengths"


def test_queries_too_large_for_e4m3_saturate_in_a_copy(emulated):
    kernel = make_kernel(TRTLLM, need_for("decode", kv_dtype=E4M3))
    case = AttentionCase(kernel.need, kernel.context, PagedCache, [(1, 1)])
    case.queries *= 1000  # With only one key, the queries do not change the answer.
    case.run(kernel, out := case.new_out())
    assert_close(out, case.expected)
    assert case.queries.max() > 448


@pytest.mark.parametrize("kv_heads", [1, 2])
def test_the_cache_is_not_copied(monkeypatch, kv_heads):
    calls = []
    monkeypatch.setattr(flashinfer.decode, "trtllm_batch_decode_with_kv_cache", lambda **call: calls.append(call))
    kernel = make_kernel(TRTLLM, need_for("decode", kv_heads=kv_heads))
    case = AttentionCase(kernel.need, kernel.context, PagedCache, [(1, 40)])
    case.run(kernel, case.new_out())
    keys, values = calls[0]["kv_cache"]
    assert (keys.data_ptr(), values.data_ptr()) == (case.cache.keys.data_ptr(), case.cache.values.data_ptr())


@pytest.mark.parametrize(
    "change",
    [
        {"device": "sm90"},
        {"device": "sm120"},
        {"page_size": 8},
        {"page_size": 256},
        {"page_size": 128, "group_size": 1},
        {"page_size": 128, "head_dim": 512},
        {"phase": "prefill", "head_dim": 512, "window": 64},
        {"head_dim": 96},
        {"group_size": 192},
        {"soft_cap": 50.0},
        {"mask": "tree"},
        {"kv_dtype": "float16"},
    ],
    ids=str,
)
def test_what_has_no_correct_kernel_is_not_offered(change):
    assert all(offer.objections(need_for(**{"phase": "verify"} | change)) for offer in TRTLLM.offers)
