"""`fa3` against the formula: on a CPU through a stand-in with the real signature, and on a GPU as it is."""

import sys
from types import ModuleType

import pytest
import torch

from core.api import E4M3
from core.backends.storage.paged import PagedCache
from core.testing import check_attention
from core.testing.kernels import ON_GPU, attention_need, check_every_size, make_kernel, run_without_tokens
from core.testing.libraries import import_without_init, operand, stand_in
from core_attn_fa3 import core_attention_backends

(BACKEND,) = core_attention_backends()
SHAPES = {
    "prefill": [(5, 40), (33, 33), (1, 17)],
    "decode": [(1, 40), (1, 1), (1, 17)],
    "verify": [(3, 40), (3, 3), (3, 17)],
}


def flash_attn_with_kvcache(call):
    """Check what the library's `mha_fwd` checks, and attend as its docstring says, without reading on the host."""
    (tokens, heads, dim), (_, page_size, kv_heads, _) = call.q.shape, call.k_cache.shape
    starts = operand(call.cu_seqlens_q, torch.int32, len(call.cache_seqlens) + 1)
    lengths, rows = (operand(each, torch.int32, len(starts) - 1) for each in (call.cache_seqlens, call.cache_batch_idx))
    assert call.q.dtype == call.k_cache.dtype == call.v_cache.dtype and call.q.stride(0) % 8 == dim % 8 == 0
    assert call.page_table.dtype == torch.int32 and call.page_table.stride(1) == 1
    assert call.causal and call.window_size[1] <= 0 and not call.softcap and call.k is None and call.num_splits >= 0

    sequence = torch.bucketize(torch.arange(tokens), starts[1:], right=True)
    own = (lengths - starts[1:])[sequence] + torch.arange(tokens)  # Queries are their sequence's last positions.
    pages = call.page_table[rows][sequence]
    k, v = (
        each[pages].flatten(1, 2).float().repeat_interleave(heads // kv_heads, 2)
        for each in (call.k_cache, call.v_cache)
    )
    behind = own[:, None] - torch.arange(pages.shape[1] * page_size)
    hidden = (behind < 0) | ((behind > call.window_size[0]) & (call.window_size[0] >= 0))
    scores = torch.einsum("thd,tkhd->thk", call.q.float(), k) * call.softmax_scale
    total = (scores := scores.masked_fill(hidden[:, None], -torch.inf)).logsumexp(2)
    if call.sinks is not None:
        total = total.logaddexp(operand(call.sinks, torch.bfloat16, heads).float())
    result = torch.einsum("thk,tkhd->thd", (scores - total[..., None]).exp(), v)
    is_covered = (starts.diff() <= call.max_seqlen_q)[sequence]
    operand(call.out, call.q.dtype, tokens, heads, dim).copy_(result.where(is_covered[:, None, None], torch.nan))


@pytest.fixture
def library(monkeypatch):
    if ON_GPU:
        pytest.skip("the stand-in is for hosts without a GPU")
    import_without_init(monkeypatch, "sgl_kernel.debug_utils")
    sys.modules["sgl_kernel"].flash_ops = ModuleType("flash_ops")
    module = import_without_init(monkeypatch, "sgl_kernel.flash_attn")
    stand_in(monkeypatch, module, flash_attn_with_kvcache)
    monkeypatch.setattr("core_attn_fa3.kernel.flash_attn", module)


@pytest.mark.parametrize("phase", SHAPES)
@pytest.mark.parametrize(
    ("dtype", "changes"),
    [("float16", {"page_size": 1}), ("float16", {"window": 9, "page_size": 4}), ("bfloat16", {"sinks": True})],
    ids=["plain", "window", "sinks"],
)
def test_every_phase_matches_the_formula(library, phase, dtype, changes):
    kernel = make_kernel(BACKEND, attention_need(phase, dtype, **changes))
    check_attention(kernel, PagedCache, SHAPES[phase])
    check_attention(kernel, PagedCache, SHAPES[phase], replay=phase != "prefill")
    run_without_tokens(kernel, PagedCache)


@pytest.mark.parametrize(
    "changes", [{"kv_dtype": E4M3}, {"mask": "tree"}, {"head_dim": 512}, {"device": "sm100"}], ids=str
)
def test_what_the_library_would_get_wrong_is_not_offered(changes):
    need = attention_need("verify", "bfloat16", **{"device": "sm90"} | changes)
    assert all(offer.objections(need) for offer in BACKEND.offers)


@pytest.mark.gpu
@pytest.mark.parametrize("phase", SHAPES)
@pytest.mark.parametrize(
    "changes", [{}, {"page_size": 128}, {"window": 100}, {"head_dim": 256, "sinks": True}], ids=str
)
def test_the_real_kernels_at_every_size_and_in_a_graph(phase, changes):
    pytest.importorskip("sgl_kernel.flash_attn", exc_type=ImportError)
    kernel = make_kernel(BACKEND, attention_need(phase, "bfloat16", **{"group_size": 4, "head_dim": 128} | changes))
    check_every_size(kernel, PagedCache, replay=phase != "prefill")
    check_attention(kernel, PagedCache, SHAPES[phase], replay=phase != "prefill")
